"""The op set, and how a function call becomes a node, a task or kernel steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from treadle.host.imports import import_module

from .op import Op

F = TypeVar("F", bound=Callable[..., Any])


class Registry(Mapping[str, Op]):
    """Ops by name. The module that defines one is imported when it is first asked for.

    Attributes:
        homes: Each op's module.
        ready: The ops whose modules have run to their end. Until then their rules may lack helpers.
    """

    def __init__(self) -> None:
        self.homes: dict[str, str] = {}
        self.ready: dict[str, Op] = {}
        self._defined: dict[str, Op] = {}

    def add(self, op: Op) -> Op:
        """Add an op. It replaces one of its name, since an import that Ctrl-C cut short runs again."""
        self._defined[op.name] = op
        self.ready.pop(op.name, None)
        return op

    def __getitem__(self, name: str) -> Op:
        if op := self.ready.get(name):
            return op
        if name in self.homes:
            module = import_module(self.homes[name])  # which waits for any other thread
            if not getattr(module.__spec__, "_initializing", False):
                self.ready[name] = self._defined[name]
        return self._defined[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.homes | self._defined)

    def __len__(self) -> int:
        return len(self.homes | self._defined)


registry = Registry()  # the built-in ops
retired_ops = Registry()  # that only old files and pickles hold; `expand` replaces each as it is read
user_ops: dict[str, Op] = {}  # the latest registration of each name

_default: list[Any] = []  # what runs an op whose operands are all NumPy arrays or numbers


def add_op(op: Op) -> Op:
    """Add a built-in op."""
    return registry.add(op)


def define(**rules: Any) -> Callable[[F], F]:
    """Make the decorated function the public face of a new op of its name. `rules` are Op's fields."""

    def decorate(function: F) -> F:
        add_op(Op(function.__name__, function=function, **rules))
        return function

    return decorate


def shown_as(signature: F, name: str, function: Callable[..., Any]) -> F:
    """Name a function that a factory made, and give it the docstring of `signature`.

    Editors and type checkers run no factory, so they show `signature`, a function with the same
    parameters, in its place.
    """
    function.__name__ = function.__qualname__ = name
    function.__doc__ = signature.__doc__
    return cast(F, function)


def get(name: str) -> Op:
    """Return the record of the built-in op called `name`."""
    if (op := registry.ready.get(name) or registry.get(name)) is None:
        import difflib

        close = difflib.get_close_matches(str(name), registry, n=1)
        raise ValueError(
            f"there is no op named {name!r}" + (f"; did you mean {close[0]!r}?" if close else "")
        )
    return op


def run_plain_operands_as(kind: type) -> None:
    """Name the tensor class that takes calls in which no operand is a tensor."""
    _default[:] = [kind]


def apply(op: str | Op, /, *operands: object, name: str | None = None, **attrs: object) -> Any:
    """Apply an op, by name or by record, to tensors, NumPy arrays and numbers.

    Trailing operands that are None are left out. Among symbols, an attribute may be a symbol too.
    """
    while operands and operands[-1] is None:
        operands = operands[:-1]
    leader: Any = None
    highest = 0
    for candidate in (*operands, *attrs.values()):
        precedence = getattr(candidate, "_precedence", 0)
        if precedence > highest:
            leader, highest = candidate, precedence
    if leader is None:  # as in broadcast_to(array, (batch, 3)), where a symbol's size is in an attribute
        inside = (item for attr in attrs.values() if isinstance(attr, tuple | list) for item in _flat(attr))
        leader = next((item for item in inside if getattr(item, "_is_size", False)), None)
    record = op if isinstance(op, Op) else get(op)
    return (_default[0] if leader is None else leader)._apply(record, operands, attrs, name)


def _flat(items: Sequence[object]) -> Iterator[object]:
    for item in items:
        yield from _flat(item) if isinstance(item, tuple | list) else (item,)


def into(out: Any, result: Any, broadcast: bool = True) -> Any:
    """Implement NumPy's `out=`: return `result`, or store it in `out` and return that.

    Storing in a NumPy array waits for the result.
    """
    if out is None:
        return result
    if not hasattr(result, "_receive") or not (hasattr(out, "_receive") or isinstance(out, np.ndarray)):
        kinds = f"{type(out).__name__} for a {type(result).__name__}"
        raise TypeError(f"out= takes an NDArray or a NumPy array, and only for ops on arrays; got {kinds}")
    if not broadcast and out.shape != result.shape:
        raise ValueError(f"expected out to have the result's shape {result.shape}, got {out.shape}")
    if isinstance(out, np.ndarray):
        np.copyto(out, np.asarray(result))
    else:
        out._receive(result)
    return out
