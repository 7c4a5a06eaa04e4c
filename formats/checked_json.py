"""Reading JSON from an untrusted file, checking each part as it is taken."""

import json
from collections.abc import Iterable
from typing import Any, TypeVar

Kind = TypeVar("Kind")

_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", bool: "true or false"}
_MOST_RESULTS = 2**18  # values that a graph may have beyond what its length accounts for


def parse(text: bytes | str) -> Any:
    """Return a JSON document's value."""
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"the JSON is damaged or cut short ({error})") from None


def brief(value: object) -> str:
    """Return enough of a value's `repr` for a message."""
    text = repr(value) if not isinstance(value, list | dict) else _KINDS[type(value)]
    return text if len(text) <= 100 else f"{text[:97]}..."


def listing(names: Iterable[str], most: int = 8) -> str:
    """Return some names, quoted, and a count of the others."""
    given = list(names)
    return ", ".join(map(brief, given[:most])) + (f" and {len(given) - most} more" if given[most:] else "")


def expect(value: object, kind: type[Kind], what: str) -> Kind:
    """Return `value` if it is of exactly this JSON type."""
    if type(value) is not kind:
        raise ValueError(f"expected {_KINDS[kind]} for {what}, got {brief(value)}")
    return value


def field(record: object, key: str, kind: type[Kind], default: Kind | None = None) -> Kind:
    """Return a member of a JSON object. Without a default it is required."""
    members = expect(record, dict, f"the record that holds {key!r}")
    if key not in members and default is None:
        raise ValueError(f"{key!r} is missing")
    return expect(members.get(key, default), kind, repr(key))


def position(value: object, count: int, what: str) -> int:
    """Return an index into a list of `count` items."""
    if not 0 <= (index := expect(value, int, what)) < count:
        raise ValueError(f"{what} {brief(value)} is out of range: there are {count}")
    return index


def check_results(count: int, nodes: int) -> None:
    """Refuse a short file whose splits would make millions of values."""
    if count > _MOST_RESULTS + 16 * nodes:
        raise ValueError(f"expected at most {_MOST_RESULTS + 16 * nodes:,} results from {nodes:,} nodes")
