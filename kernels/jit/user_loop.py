"""Compiling a user's loop. It gets numba's whole pipeline, and stays out of the cache of kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .exclusive import once


class Loop(NamedTuple):
    """A function of `reads` operands and then its results. An operand with no axes comes as a number."""

    function: Callable[..., None]
    reads: int
    check_bounds: bool

    def address(self, arrays: Sequence[tuple[np.dtype, int]]) -> int | None:
        """Return the code for dense arrays of these dtypes and ranks, or None if numba is turned off.

        Its C type is `int64 (int64 *addresses, int64 *sizes, int64)`. It fills the results with zeros, runs
        the loop, and returns 1 if that raised.
        """
        entry = _entry(self, tuple(arrays))
        return entry and entry.address

    def run(self, arrays: Sequence[np.ndarray]) -> None:
        """Call the same code from Python, which raises what the loop does."""
        operands = [np.require(x, requirements=["C", "A"]).view() for x in arrays[: self.reads]]
        for x in operands:
            x.flags.writeable = False
        self.address([(x.dtype, x.ndim) for x in arrays])
        _jitted(self)(*[x if x.ndim else x[()] for x in operands], *arrays[self.reads :])


@once
def _jitted(loop: Loop) -> Any:
    import numba

    return numba.njit(loop.function, nogil=True, boundscheck=loop.check_bounds, error_model="numpy")


@once
def _entry(loop: Loop, arrays: tuple[tuple[np.dtype, int], ...]) -> Any:
    import numba
    from numba import types
    from numba.core import cgutils
    from numba.extending import intrinsic, is_jitted
    from numba.np.arrayobj import populate_array

    if not is_jitted(jitted := _jitted(loop)):
        return None
    dense = [types.Array(numba.from_dtype(d), n, "C", i < loop.reads) for i, (d, n) in enumerate(arrays)]
    kinds = tuple(kind if kind.ndim or kind.mutable else kind.dtype for kind in dense)
    try:
        jitted.compile(kinds)
    except numba.core.errors.NumbaError as error:
        raise TypeError(f"numba cannot compile the loop, whose operands are read-only: {error}") from None
    compiled = jitted.overloads[kinds]
    if compiled.signature.return_type != types.none:
        raise TypeError("expected the loop to write its results into its last arguments, and return nothing")

    def emit(context: Any, builder: Any, signature: object, tables: Sequence[Any]) -> Any:
        def word(table: int, index: int) -> Any:
            return builder.load(cgutils.gep(builder, tables[table], index))

        values, axes = [], 0
        for index, kind in enumerate(dense):
            array = context.make_array(kind)(context, builder)
            data = builder.inttoptr(word(0, index), array.data.type)
            shape, axes = [word(1, axes + axis) for axis in range(kind.ndim)], axes + kind.ndim
            steps = [context.get_constant(types.intp, arrays[index][0].itemsize)]
            for size in reversed(shape):
                steps.insert(0, builder.mul(steps[0], size))
            populate_array(array, data, shape, steps[1:], steps[-1], None)
            if kind.mutable:
                cgutils.memset(builder, data, steps[0], 0)
            is_array = kinds[index] is kind
            values.append(array._getvalue() if is_array else context.unpack_value(builder, kind.dtype, data))
        context.add_linking_libs([compiled.library])
        status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
        return builder.zext(status.is_error, context.get_value_type(types.int64))

    words = types.CPointer(types.int64)
    call = intrinsic(lambda typing, addresses, sizes: (types.int64(words, words), emit))
    return numba.cfunc(types.int64(words, words, types.int64))(lambda first, second, _: call(first, second))
