"""Every public name and signature is a promise, so `public_api.txt` pins them.

After adding to the API, run `python tests/renew.py`. That cannot hide a broken promise, since
`test_released_api.py` compares the renewed file with the released one.
"""

import inspect
from pathlib import Path

from public_surface import exported, public_api

import treadle as td

PINNED = Path(__file__).with_name("public_api.txt")


def test_the_public_api_is_the_pinned_one():
    pinned, now = set(PINNED.read_text(encoding="utf-8").splitlines()), set(public_api())
    assert not sorted(pinned - now), "these are gone or changed: undo that, or run `python tests/renew.py`"
    assert not sorted(now - pinned), "these are new: make them private, or run `python tests/renew.py`"


def test_every_public_function_and_class_has_a_docstring():
    for module in (td, *filter(inspect.ismodule, (getattr(td, name) for name in td.__all__))):
        assert not [name for name in exported(module) if not inspect.getdoc(getattr(module, name))]
