"""What is known of an elementwise op before it meets any arrays: who computes it, and in which dtypes."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle.graph import Op, TensorType, get, result_types, scalar_dtypes
from treadle.kernels.arguments import eager as at
from treadle.lowering import expression

from ..checks import ARRAY_DTYPES
from ..eager import KEPT, REFUSED

Function = Callable[..., Any]

# These give the same results in NumPy and in the kernels, so which of them runs never shows. Each is listed
# with the operator that is quicker on NumPy's scalars.
_EXACT: dict[np.ufunc, Function | None] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.divide: operator.truediv,
    np.floor_divide: operator.floordiv, np.remainder: operator.mod, np.negative: operator.neg,
    np.absolute: operator.abs, np.bitwise_and: operator.and_, np.bitwise_or: operator.or_,
    np.bitwise_xor: operator.xor, np.invert: operator.invert, np.left_shift: operator.lshift,
    np.right_shift: operator.rshift, np.equal: operator.eq, np.not_equal: operator.ne, np.less: operator.lt,
    np.less_equal: operator.le, np.greater: operator.gt, np.greater_equal: operator.ge,
    **dict.fromkeys([np.sqrt, np.square, np.maximum, np.minimum, np.floor, np.ceil, np.trunc, np.rint]),
    **dict.fromkeys([np.logical_and, np.logical_or, np.logical_xor, np.logical_not]),
    **dict.fromkeys([np.isnan, np.isinf, np.isfinite]),
}  # fmt: skip
# The operands of ops that are no ufuncs. Others are tried with one.
_OPERANDS = {"clip": 3, "dot": 2, "matmul": 2, "where": 3}


class Typing(NamedTuple):
    """An op on some dtypes: its scalar expression, the dtypes that it takes operands in, and its result's."""

    text: str
    operands: tuple[np.dtype, ...]
    dtype: np.dtype


class Method:
    """An elementwise op with its attributes, or `copy`, or a product.

    Attributes:
        ufunc: NumPy's, if the op is one.
        is_exact: Whether NumPy may compute it in the kernels' place.
        forms: As `forms.form_of` has made them, by their operands' keys.
        replays: For a product, its table of `array.replays`.
        address: Of what the compiled methods know of it.
    """

    def __init__(self, op: Op, attrs: Mapping[str, Any]) -> None:
        self.op, self.attrs, self.is_copy = op, attrs, op is get("copy")
        self.ufunc = op.reference if isinstance(op.reference, np.ufunc) and op is get(op.name) else None
        self.is_exact = self.is_copy or self.ufunc in _EXACT
        self.forms: dict[tuple[object, ...], Any] = {}
        self.replays: dict[bytes, Any] = {}
        self.typing = functools.lru_cache(KEPT, typed=True)(self._typing)  # a dtype equals its Python type
        function: Function | None = np.ndarray.copy if self.is_copy else self.ufunc if self.is_exact else None
        functions: tuple[object, ...] = function, self.ufunc, _EXACT.get(self.ufunc)  # type: ignore[arg-type]
        if is_product := op.scalar is None and not self.is_copy:
            functions = np.ndarray.dot, np.ndarray.dot, None
        function_at, on_complex, on_numbers = (0 if each is None else id(each) for each in functions)
        block = at.Method(
            forms=id(self.forms),
            function=function_at,
            on_complex=on_complex,
            on_numbers=on_numbers,
            replays=id(self.replays) if is_product else 0,
            operands=self.ufunc.nin if self.ufunc else _OPERANDS.get(op.name, 1),
        )
        self._block = np.array([*block], np.int64)
        self.address: int = self._block.ctypes.data

    def _typing(self, *kinds: Any) -> Typing | None:
        """Return the typing for some dtypes or Python's types of number, if there is a kernel for them."""
        try:
            if any(np.dtype(x).kind == "c" for x in (*kinds, self.attrs.get("dtype"))):
                return self._complex_typing(kinds)
            taken = scalar_dtypes(self.op, [x(1) if isinstance(x, type) else x for x in kinds])
            dtypes = [dtype if isinstance(x, type) else x for x, dtype in zip(kinds, taken, strict=True)]
            if any(dtype.kind not in "biuf" for dtype in dtypes):
                return None
            found = ("a", dtypes) if self.is_copy else expression(self.op, dtypes, self.attrs)
            (result,) = result_types(self.op, [TensorType(dtype, (2,)) for dtype in dtypes], self.attrs)
        except REFUSED:
            return None
        if found is None or result.dtype is None:
            return None
        # A number is converted once, to the dtype that it is computed in.
        if any(isinstance(x, type) and a != b for x, a, b in zip(kinds, dtypes, found[1], strict=True)):
            return None
        return Typing(found[0], tuple(found[1]), result.dtype)

    def _complex_typing(self, kinds: Sequence[Any]) -> Typing | None:
        """The text names one of the ways that `lowering.strips` has for them."""
        if self.ufunc is not None:
            text, dtypes = self.op.name, self.ufunc.resolve_dtypes((*kinds, None))
        elif self.op is get("where") and np.dtype(kinds[0]).kind != "c":
            chosen = np.result_type(*[x(1) if isinstance(x, type) else x for x in kinds[1:]])
            text, dtypes = "where", (np.dtype(bool), chosen, chosen, chosen)
        elif self.is_copy or (self.op is get("astype") and np.dtype(self.attrs["dtype"]).kind == "c"):
            text, dtypes = "a", (np.dtype(self.attrs.get("dtype", kinds[0])),) * 2
        else:
            return None
        is_loop = any(dtype.kind == "c" for dtype in dtypes) and ARRAY_DTYPES.issuperset(dtypes)
        return Typing(text, dtypes[:-1], dtypes[-1]) if is_loop else None

    def is_for_numpy(self, typing: Typing) -> bool:
        """Return whether NumPy computes small results."""
        return self.is_exact or (self.ufunc is not None and typing.operands[0].kind == "c")

    def call_numpy(self, out: np.ndarray, *operands: Any) -> None:
        """Have NumPy write a result that is for NumPy."""
        if self.ufunc is None:
            np.copyto(out, operands[0], "unsafe")
        else:
            self.ufunc(*operands, out=out)


def method_of(op: Op, attrs: Mapping[str, Any] | None = None) -> Method:
    """Return the method of an op with some frozen attributes. Raise TypeError if those have no hash."""
    return _method_of(op, *[(key, x, repr(x)) for key, x in attrs.items()]) if attrs else _plain_method(op)


@functools.lru_cache(KEPT)
def _method_of(op: Op, *attrs: tuple[str, Any, str]) -> Method:  # the repr tells 1 from 1.0
    return Method(op, {key: x for key, x, _ in attrs})


_plain_method = functools.lru_cache(KEPT)(lambda op: Method(op, {}))
