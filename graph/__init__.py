"""The typed IR: values, nodes, graphs and the passes that need no particular op. Not public."""

from ._cached import cached_property
from ._evaluate import evaluate, run_reference
from ._gradients import LossGradient, differentiate, flatten, for_training, no_gradient
from ._graph import Graph, nodes_between
from ._infer import copy_node, freeze, infer, make_node
from ._ir import FromInput, Node, Origin, Value, constant, variable
from ._op import Op
from ._printer import describe_attrs, describe_constant, quote
from ._rules import about, as_scalar, blame, result_types, scalar_dtypes
from ._simplify import simplify
from ._types import UNKNOWN, NotKnown, Shape, TensorType, as_dtype, as_shape, merge_shapes
from ._verify import verify

__all__ = [
    "UNKNOWN",
    "FromInput",
    "Graph",
    "LossGradient",
    "Node",
    "NotKnown",
    "Op",
    "Origin",
    "Shape",
    "TensorType",
    "Value",
    "about",
    "as_dtype",
    "as_scalar",
    "as_shape",
    "blame",
    "cached_property",
    "constant",
    "copy_node",
    "describe_attrs",
    "describe_constant",
    "differentiate",
    "evaluate",
    "flatten",
    "for_training",
    "freeze",
    "infer",
    "make_node",
    "merge_shapes",
    "no_gradient",
    "nodes_between",
    "quote",
    "result_types",
    "run_reference",
    "scalar_dtypes",
    "simplify",
    "variable",
    "verify",
]
