"""The typed IR: values, nodes, graphs and the passes that need no particular op. Not public."""

from .cached import cached_property
from .evaluation import evaluate, run_reference
from .expression import Expression, placeholder, value_of
from .gradients import LossGradient, differentiate, for_training, no_gradient
from .graph import Graph
from .inference import freeze, infer, make_node
from .ir import (
    FromInput,
    Node,
    Value,
    constant,
    declared_types,
    in_program_order,
    is_deferred,
    is_number,
    is_pinned,
    nodes_between,
    op_of,
    state_names,
    variable,
    with_outputs,
)
from .op import Op
from .printer import describe_attrs, describe_constant, quote
from .registry import (
    add_op,
    apply,
    define,
    get,
    into,
    run_plain_operands_as,
    set_gradient,
    shown_as,
    user_ops,
)
from .rewriting import Rewriter, flatten, inline, rewrite
from .rules import about, as_scalar, blame, result_types, scalar_dtypes
from .simplification import simplify
from .stored_names import BARE_NAMES, stored_name, stored_op
from .tensor import Axes, Plain, T, Tensor, apply_like, constant_like, has_own_ufuncs, op_of_ufunc
from .types import UNKNOWN, NotKnown, Shape, TensorType, as_dtype, as_shape, merge_shapes
from .verification import verify

__all__ = [
    "BARE_NAMES", "UNKNOWN", "Axes", "Expression", "FromInput", "Graph", "LossGradient", "Node", "NotKnown",
    "Op", "Plain", "Rewriter", "Shape", "T", "Tensor", "TensorType", "Value", "about", "add_op", "apply",
    "apply_like", "as_dtype", "as_scalar", "as_shape", "blame", "cached_property", "constant",
    "constant_like", "declared_types", "define", "describe_attrs", "describe_constant", "differentiate",
    "evaluate", "flatten", "for_training", "freeze", "get", "has_own_ufuncs", "in_program_order", "infer",
    "inline", "into", "is_deferred", "is_number", "is_pinned", "make_node", "merge_shapes", "no_gradient",
    "nodes_between", "op_of", "op_of_ufunc", "placeholder", "quote", "result_types", "rewrite",
    "run_plain_operands_as", "run_reference", "scalar_dtypes", "set_gradient", "shown_as", "simplify",
    "state_names", "stored_name", "stored_op", "user_ops", "value_of", "variable", "verify", "with_outputs",
]  # fmt: skip
