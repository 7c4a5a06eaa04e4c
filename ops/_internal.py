"""What the layers above use of the ops: the registry, symbolic tensors and lowering. None of it is public."""

from treadle.graph import Op

from . import _functions as functions
from . import _training  # noqa: F401 (it adds the gradient rules)
from ._constants import Constants
from ._convolution import convolve, is_depthwise
from ._expression import Expression
from ._layout import dense_strides
from ._linalg import product
from ._loops import Formula, expression
from ._lowering import Lowering
from ._names import stored_name, stored_op
from ._partial_states import PARTIAL_MOMENTS, PARTIAL_TOTAL
from ._products import Epilogue
from ._region import REGION, Lowered, OnDevice
from ._registry import apply, define, get, registry, run_plain_operands_as
from ._shortcuts import ShortcutFailed, Shortcuts, scaled_weight
from ._steps import ALIGNMENT, Buffer, Place, Recipe, Source, Step, aligned_empty
from ._tensor import Tensor, has_own_ufuncs, op_of_ufunc
from ._user import UserOp, offer_user_ops
from ._view import View

__all__ = [
    "ALIGNMENT",
    "PARTIAL_MOMENTS",
    "PARTIAL_TOTAL",
    "REGION",
    "Buffer",
    "Constants",
    "Epilogue",
    "Expression",
    "Formula",
    "Lowered",
    "Lowering",
    "OnDevice",
    "Op",
    "Place",
    "Recipe",
    "ShortcutFailed",
    "Shortcuts",
    "Source",
    "Step",
    "Tensor",
    "UserOp",
    "View",
    "aligned_empty",
    "apply",
    "convolve",
    "define",
    "dense_strides",
    "expression",
    "functions",
    "get",
    "has_own_ufuncs",
    "is_depthwise",
    "offer_user_ops",
    "op_of_ufunc",
    "product",
    "registry",
    "run_plain_operands_as",
    "scaled_weight",
    "stored_name",
    "stored_op",
]
