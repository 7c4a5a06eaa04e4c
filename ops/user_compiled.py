"""Users' ops that run as machine code: formulas of built-in ops, and numba loops."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import Expression, Tensor, TensorType, apply, constant_like, op_of, result_types
from treadle.graph.expression import placeholder
from treadle.kernels import Kernel
from treadle.kernels.arguments.user_loop import CallLoop, Shapes, Start, Starts
from treadle.kernels.jit.user_loop import Loop
from treadle.lowering import Lowering, View

from .user import UserOp, offer, user_record

_LEAST_COST = 1e5  # nanoseconds. A loop may be long however small its arrays are, so it never counts as brief


def _check_formula(formula: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> None:
    """Raise unless a formula, tried on symbols in the place of its tensors, has only elementwise ops."""

    def stand_in(x: Any) -> Any:
        return placeholder("x", dtype=x.dtype) if isinstance(x, Tensor) else x

    name = getattr(formula, "__name__", "formula")
    answer = formula(*map(stand_in, args), **{key: stand_in(x) for key, x in options.items()})
    for result in answer if isinstance(answer, tuple) else [answer]:
        if not isinstance(result, Expression):
            raise TypeError(f"{name}: expected the formula to compute from its operands, got {result!r}")
        for op in map(op_of, result.nodes):
            if op.scalar is None and op.name not in ("copy", "full_like"):
                raise TypeError(f"{name}: expected only elementwise ops in the formula, got {op.name}")


def elementwise(formula: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of symbols or arrays from a formula for one element.

    The formula uses operators and the elementwise functions of `td.sym`, with `where` in the place of `if`.
    It returns a result or a tuple of them. A call becomes those built-in ops, so it fuses, has a gradient,
    and is saved without the function. Python numbers and other options reach the formula as they are.
    """
    if not callable(formula):
        raise TypeError(f"expected a function for a formula, got {formula!r}")
    checked: set[tuple[object, ...]] = set()

    @functools.wraps(formula)
    def public(*args: Any, **options: Any) -> Any:
        given = [*args, *options.values()]
        symbol = next((x for x in given if isinstance(x, Expression)), None)
        has_arrays = any(isinstance(x, Tensor | np.ndarray | np.generic | list) for x in given)

        def as_tensor(x: Any) -> Any:
            if isinstance(x, np.ndarray | np.generic | list) or (type(x) in (int, float) and not has_arrays):
                return apply("copy", x) if symbol is None else constant_like(symbol, np.array(x))
            return x

        args, options = tuple(map(as_tensor, args)), {key: as_tensor(x) for key, x in options.items()}
        given = [*args, *options.values()]
        if (kinds := (*options, *map(type, given))) not in checked:
            _check_formula(formula, args, options)
            checked.add(kinds)
        answer = formula(*args, **options)
        results = answer if isinstance(answer, tuple) else (answer,)
        fresh = tuple(apply("copy", y) if any(y is x for x in given) else y for y in results)
        return fresh if isinstance(answer, tuple) else fresh[0]

    return public


def _loop(record: UserOp, reads: int, writes: int) -> Loop:
    function, check_bounds = record.definition[-2:]
    try:
        inspect.signature(function).bind(*range(reads + writes))
    except TypeError:
        parameters = inspect.signature(function)
        raise TypeError(f"the loop takes {parameters}, not {reads} operands and {writes} results") from None
    return Loop(function, reads, check_bounds)


def _run_again(loop: Loop, *arrays: np.ndarray) -> None:
    """Machine code tells only that the loop raised. A second run, from Python, raises the error itself."""
    loop.run([*arrays[: loop.reads], *[np.zeros(y.shape, y.dtype) for y in arrays[loop.reads :]]])


def _reference(record: UserOp, *given: np.ndarray, **attrs: object) -> Any:
    operands = [np.asarray(x) for x in given]
    types = result_types(record, [TensorType(x.dtype, x.shape) for x in operands], attrs)
    results = [np.zeros(cast(Any, type.shape), type.dtype) for type in types]
    _loop(record, len(operands), len(results)).run([*operands, *results])
    return results if record.outputs else results[0]


def _lower(record: UserOp, lowering: Lowering, *operands: View, **attrs: object) -> Any:
    results = [lowering.output(index) for index in range(len(lowering.types))]
    views, loop = [*map(lowering.dense, operands), *results], _loop(record, len(operands), len(results))
    if any(view.dtype == np.float16 for view in views):
        raise TypeError("numba has no float16: convert to float32 first")
    if (code := loop.address([(view.dtype, view.ndim) for view in views])) is None:
        return None
    args = CallLoop(
        code=code,
        starts=Starts(arrays=[Start(address=view) for view in views]),
        shapes=Shapes(sizes=[size for view in views for size in view.shape]),
    )
    lowering.step(
        Kernel("replay", "user_loop"), args, results, cost=_LEAST_COST + sum(view.size for view in views),
        explain=functools.partial(_run_again, loop), about=views,
    )  # fmt: skip
    return results if record.outputs else results[0]


def kernel(
    function: Callable[..., None] | None = None,
    *,
    name: str | None = None,
    shape: Sequence[int] | int | Callable[..., Any] | None = None,
    dtype: DTypeLike | Callable[..., Any] | None = None,
    outputs: int | None = None,
    gradient: Callable[..., Any] | None = None,
    pure: bool = False,
    check_bounds: bool = True,
) -> Any:
    """Make an op from a loop that numba compiles. It runs as a native step, without the GIL.

    Use it as a decorator, with or without arguments. Those not described here are as for `register`.

    Args:
        function: `function(*operands, *results)` fills the results, which start as zeros. All are arrays in
            C order, and the operands are read-only. An operand with no axes comes as a number.
        shape: By default, the first operand's. Keywords of a call go to the rules, and not to the loop.
        dtype: By default, the first operand's.
        check_bounds: An index out of range raises IndexError. Without the check it may crash the process.
    """
    options: Any = {"outputs": outputs, "gradient": gradient, "pure": pure}
    if function is None:
        return functools.partial(
            kernel, name=name, shape=shape, dtype=dtype, check_bounds=check_bounds, **options
        )
    loop = getattr(function, "py_func", function)  # of one that numba has wrapped already
    if not inspect.isfunction(loop):
        raise TypeError(f"expected a Python function for a loop, got {function!r}")

    def first(*given: object, **attrs: object) -> object:
        if not given:
            raise TypeError("expected an operand, or else both shape= and dtype=")
        return given[0] if outputs is None else [given[0]] * outputs

    def public(*operands: Any, name: str | None = None, **attrs: object) -> Any:
        if attrs and not any(callable(rule) and not isinstance(rule, type) for rule in (shape, dtype)):
            raise TypeError(f"{record.name}: no rule takes the keywords {list(attrs)}; pass them by position")
        # A Python number keeps its own type. It may be a count, which must not become a float.
        typed = [np.asarray(x) if type(x) in (int, float) else x for x in operands]
        return plain(*typed, name=name, **attrs)

    record = user_record(
        name, loop, first if shape is None else shape, first if dtype is None else dtype, **options
    )
    plain = cast(Callable[..., Any], record.function)
    public.__name__, public.__qualname__, public.__doc__ = record.name, record.name, loop.__doc__
    record.function, record.definition = public, (*record.definition, loop, bool(check_bounds))
    record.reference, record.lower = functools.partial(_reference, record), functools.partial(_lower, record)
    return offer(record)
