"""Reading JSON that nobody has vouched for."""

import json
from collections.abc import Iterable
from typing import Any

# What translating a malformed graph can raise, all of which a reader reports as a fault of the file.
FAULTS = (ValueError, TypeError, IndexError, ArithmeticError)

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


def brief(value: Any) -> str:
    """Return enough of a value's `repr` for a message."""
    text = repr(value) if not isinstance(value, list | dict) else _KINDS[type(value)]
    return text if len(text) <= 100 else f"{text[:97]}..."


def listing(names: Iterable[str], most: int = 8) -> str:
    """Return some names, quoted, and a count of the others."""
    given = list(names)
    return ", ".join(map(brief, given[:most])) + (f" and {len(given) - most} more" if given[most:] else "")


def expect(value: Any, kind: type, what: str) -> Any:
    """Return `value` if it is of exactly this JSON type."""
    if type(value) is not kind:
        raise ValueError(f"expected {_KINDS[kind]} for {what}, got {brief(value)}")
    return value


def field(record: Any, key: str, kind: type, default: Any = None) -> Any:
    """Return a member of a JSON object. Without a default it is required."""
    if key not in expect(record, dict, f"the record that holds {key!r}") and default is None:
        raise ValueError(f"{key!r} is missing")
    return expect(record.get(key, default), kind, repr(key))


def position(value: Any, count: int, what: str) -> int:
    """Return an index into a list of `count` items."""
    if not 0 <= expect(value, int, what) < count:
        raise ValueError(f"{what} {brief(value)} is out of range: there are {count}")
    return value


def check_results(count: int, nodes: int) -> None:
    """Refuse a short file whose splits would make millions of values."""
    if count > _MOST_RESULTS + 16 * nodes:
        raise ValueError(f"expected at most {_MOST_RESULTS + 16 * nodes:,} results from {nodes:,} nodes")
