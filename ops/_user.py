"""Users' own ops."""

from collections.abc import Callable, Sequence
from typing import Any

from treadle.graph import Op, as_shape

from . import _functions
from ._checks import broadcast, integer, promoted
from ._registry import add_op, apply, registry

registered: dict[str, Callable[..., Any]] = {}


def register(
    name: str | Callable[..., Any] | None = None,
    function: Callable[..., Any] | None = None,
    *,
    shape: Any = None,
    dtype: Any = None,
    outputs: int | None = None,
    gradient: Callable[..., Any] | None = None,
    mutates: Sequence[int] = (),
    pure: bool = False,
) -> Any:
    """Make an op from a NumPy or numba function. Return a function that applies it to symbols or arrays.

    It also works as a decorator, with or without arguments. The op appears in `td.sym` and `td.nd`.

    Args:
        name: The op's name; by default, the function's.
        function: `function(*arrays, **attrs)` returns the result. The arrays are read-only, and valid only
            during the call.
        shape: The result's shape, or `shape(*shapes, **attrs)`. By default the operands broadcast.
        dtype: A dtype, or `dtype(*dtypes, **attrs)`. By default the operands are promoted.
        outputs: The number of results, if `function` and the rules return sequences.
        gradient: `gradient(g, y, *operands, **attrs)` gets symbols for the result `y`, its gradient `g` and
            the operands. It returns a symbol or None for each operand, and may use any op, a user's too.
        mutates: The positions of operands that `function` updates in place. In a graph they must be
            variables, and count as auxiliary states.
        pure: Equal operands always give equal results, so calls may be merged or folded.
    """
    if callable(name):
        name, function = None, name
    if function is None:
        options: Any = {"shape": shape, "dtype": dtype, "outputs": outputs, "mutates": mutates, "pure": pure}
        return lambda decorated: register(name, decorated, gradient=gradient, **options)
    op = name or getattr(function, "__name__", None)
    if not callable(function) or not isinstance(op, str) or not op.isidentifier():
        raise TypeError(f"expected an identifier and a function for an op, got {op!r} and {function!r}")
    if op not in registered and (op in registry or hasattr(_functions, op)):
        raise ValueError(f"{op!r} is a built-in op; choose another name")
    if gradient is not None and not callable(gradient):
        raise TypeError(f"{op}: expected a function for gradient, got {gradient!r}")
    if not isinstance(mutates, Sequence):
        raise TypeError(f"{op}: expected a list of positions for mutates, got {mutates!r}")
    fixed = None if shape is None or callable(shape) else as_shape(shape)
    count = None if outputs is None else integer(outputs, "outputs", 1)

    def each(rule: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given, **attrs: rule(*given) if count is None else [rule(*given)] * count

    def public(*operands: Any, name: str | None = None, **attrs: Any) -> Any:
        if "subgraph" in attrs:
            raise TypeError(f"{op}: the attribute name 'subgraph' is kept for regions; choose another")
        return apply(op, *operands, name=name, **attrs)

    public.__name__ = public.__qualname__ = op
    public.__doc__ = function.__doc__
    is_rule = callable(dtype) and not isinstance(dtype, type)
    record = Op(
        op,
        shape=shape if callable(shape) else each(broadcast if fixed is None else lambda *shapes: fixed),
        dtype=dtype if is_rule else each(promoted if dtype is None else lambda *dtypes: dtype),
        reference=function,
        gradient=gradient,
        outputs=None if count is None else lambda **attrs: count,
        mutates=tuple(integer(index, "each position in mutates", 0) for index in mutates),
        pure=pure,
        function=public,
    )
    add_op(record, replace=op in registered)  # a notebook cell may run twice
    registered[op] = public
    return public
