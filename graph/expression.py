"""Symbolic tensors: graphs that ops apply to."""

import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from .inference import freeze, make_node
from .ir import FromInput, Graph, Node, Origin, Value, constant, variable
from .op import Op
from .printer import render
from .rules import about
from .sizes import SizedArray, Symbolic, pin
from .tensor import Tensor
from .types import TensorType, as_dtype, as_named_shape

E = TypeVar("E", bound="Expression")

_counters: dict[str, Iterator[int]] = {}


@functools.lru_cache(maxsize=512)
def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "treadle"


def _origin() -> Origin:
    """Return the innermost line of the call stack that is not Treadle's."""
    frame: Any = sys._getframe(2)
    while frame and _is_ours(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame and (frame.f_code.co_filename, frame.f_lineno)


def new_node(op: Op, inputs: Sequence[Value], attrs: Mapping[str, object], name: str | None) -> Node:
    """Make a node that knows the user's line which led to it. With no name, it is numbered."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"{op.name}: expected a string for name, got {name!r}")
    name = name or f"{op.name}{next(_counters.setdefault(op.name, itertools.count()))}"
    return make_node(op, inputs, attrs, name, _origin())


class Expression(Tensor, Graph):
    """A graph as an operand. The public Symbol adds binding, which the layers below it do not know.

    A group (of several outputs, or made as one) is indexed by position or by output name. Anything else
    is indexed as a tensor.
    """

    _precedence = 2
    _grouped = False

    @classmethod
    def _constant(cls, data: np.ndarray) -> Self:
        return cls([constant(data)])

    @property
    def _value(self) -> Value:
        """The only output."""
        if len(self.outputs) != 1:
            raise TypeError(f"expected a symbol with one output, got {len(self.outputs)}: pick one by index")
        return self.outputs[0]

    @property
    def name(self) -> str:
        """The name of the variable, or of the node behind the first output."""
        first = self.outputs[0]
        return first.name if first.node is None else first.node.name

    @property
    def shape(self) -> Any:  # type: ignore[override]
        """The sizes as far as they are known so far, or None."""
        return self._value.shape

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        """The dtype, or None if it is not known yet."""
        return self._value.dtype

    def _apply(self, op: Op, operands: Sequence[Any], attrs: Mapping[str, Any], name: str | None) -> Any:
        with about(op.name):
            inputs = [_as_value(operand) for operand in operands]
            frozen = {}
            for key, attr in attrs.items():
                if isinstance(attr, Expression):
                    frozen[key] = FromInput(len(inputs))
                    inputs.append(attr._value)
                else:
                    frozen[key] = freeze(attr)
        result = type(self)(new_node(op, inputs, frozen, name).outputs)
        result._grouped = op.outputs is not None
        return result

    def get_internals(self) -> Self:
        """Return a group of every variable and every node's results."""
        values = [*self.inputs, *(value for node in self.nodes for value in node.outputs)]
        return group(type(self), [type(self)([value]) for value in values])

    def __len__(self) -> int:
        return len(self.outputs)

    def __iter__(self) -> Iterator[Self]:
        return (self._output(index) for index in range(len(self.outputs)))

    def _output(self, index: int) -> Self:
        return type(self)([self.outputs[index]], names=self._names and [self._names[index]])

    def __getitem__(self, index: object) -> Self:
        if isinstance(index, str):
            names = self.list_outputs()
            for candidate in (index, f"{index}_output"):
                if candidate in names:
                    return self._output(names.index(candidate))
            raise KeyError(f"no output is named {index!r}; there are {', '.join(names[:20])}")
        if not is_group(self):
            return super().__getitem__(index)
        if isinstance(index, slice):
            return group(type(self), list(self)[index])
        if not isinstance(index, int | np.integer):
            raise TypeError(f"expected an output's position or name, or a slice, got {index!r}")
        if not -len(self) <= index < len(self):
            raise IndexError(f"output {index} is out of range for a group of {len(self)}")
        return self._output(int(index))

    def __bool__(self) -> bool:
        raise TypeError(
            "a symbol has no truth value before it runs; "
            "use where(), cond() or while_loop() to choose, and &, | and ~ for logic"
        )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        raise TypeError("a symbol has no values: bind it and run it")

    def __getstate__(self) -> dict[str, bool]:
        """Return what a pickle holds besides the graph's tables."""
        return {"_grouped": self._grouped}

    def __str__(self) -> str:
        return render(self)

    def __repr__(self) -> str:
        outputs = [
            f"{name}: {value.type}" for name, value in zip(self.list_outputs(), self.outputs, strict=True)
        ]
        return f"<{type(self).__name__} {', '.join(outputs[:8])}{', ...' * (len(outputs) > 8)}>"


def placeholder(
    name: str, shape: Sequence[int | str | None] | int | None = None, dtype: DTypeLike | None = None
) -> Expression:
    """Make a named input. In `shape`, None is a size to be inferred, and a string one with a name."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"expected a variable's name as a string that is not empty, got {name!r}")
    with about(f"variable {name!r}"):
        declared = TensorType(
            None if dtype is None else as_dtype(dtype), None if shape is None else as_named_shape(shape)
        )
    return Expression([variable(name, declared)])


def group(kind: type[E], members: Iterable[Expression], names: Sequence[str] | None = None) -> E:
    """Join the outputs of several symbols into one of class `kind`."""
    members = list(members)
    if not members or not all(isinstance(member, Graph) for member in members):
        raise TypeError(f"expected one or more symbols to group, got {members!r}")
    outputs = [value for member in members for value in member.outputs]
    result = kind(outputs, names=names or [name for member in members for name in member.list_outputs()])
    result._grouped = True
    return result


def is_group(symbol: Expression) -> bool:
    """Return whether indexing a symbol picks an output, and not elements."""
    return symbol._grouped or len(symbol.outputs) != 1


def value_of(symbol: Expression) -> Value:
    """Return a symbol's only output."""
    return symbol._value


def _as_value(operand: object) -> Value:
    if isinstance(operand, Expression):
        return operand._value
    if operand is None or isinstance(operand, str):
        raise TypeError(f"expected a symbol, an array or a number as an operand, got {operand!r}")
    if type(operand) is SizedArray:
        return constant(operand)
    operand = pin(operand) if isinstance(operand, Symbolic) else operand
    return constant(operand if type(operand) in (int, float) else np.array(operand))
