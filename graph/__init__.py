"""The typed IR: values, nodes, graphs and the passes that need no particular op. Not public."""

# ruff: noqa: F401
from .cached import cached_property
from .evaluation import evaluate, run_reference
from .expression import Expression, group, is_group, placeholder, value_of
from .gradients import LossGradient, Part, differentiate, for_training, no_gradient
from .inference import freeze, infer, make_node
from .ir import (
    FromInput,
    Graph,
    Node,
    Value,
    bodies_of,
    constant,
    declared_types,
    follows_from_shape,
    in_program_order,
    is_deferred,
    is_number,
    is_pinned,
    nodes_between,
    op_of,
    settings_of,
    state_names,
    variable,
)
from .names import quote
from .op import Op
from .printer import describe_attrs, describe_constant
from .registry import (
    add_op,
    apply,
    define,
    get,
    into,
    run_plain_operands_as,
    shown_as,
    user_ops,
)
from .rewriting import Rewriter, flatten, in_bodies, inline, rewrite, with_plain_sizes
from .rules import about, as_scalar, blame, result_types, scalar_dtypes
from .simplification import simplify
from .stored_names import BARE_NAMES, stored_name, stored_op
from .tensor import Axes, Plain, T, Tensor, apply_like, constant_like, has_own_ufuncs, op_of_ufunc
from .types import UNKNOWN, NotKnown, Shape, TensorType, as_dtype, as_shape, merge_shapes
from .verification import verify
