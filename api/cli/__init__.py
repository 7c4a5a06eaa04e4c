"""The `treadle` command. `main` declares the options, and imports a subcommand's module only to run it."""

from typing import Any, NamedTuple


class Result(NamedTuple):
    """What a subcommand has to say: as text, as data for `--json`, and as an exit status."""

    text: str
    data: dict[str, Any]
    status: int = 0
