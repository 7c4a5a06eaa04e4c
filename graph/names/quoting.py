"""Users' names as text."""

import json
import re

_PLAIN = re.compile(r"[^\W\d][\w.]*")


def quote(name: str) -> str:
    """Return a user's name as it is if it is plain, otherwise quoted, with what cannot be seen escaped."""
    if _PLAIN.fullmatch(name):
        return name
    return "".join(
        c if c.isprintable() else json.dumps(c)[1:-1] for c in json.dumps(name, ensure_ascii=False)
    )
