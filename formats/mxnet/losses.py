"""MXNet's losses. Each predicts, and in training starts a gradient that is not that prediction's."""

from typing import Literal

from treadle.graph import Expression, apply
from treadle.ops import functions as f

from ..expressions import Slot, Unary
from .table import deferred, operator


@operator("MakeLoss")
@operator("make_loss", output="loss")
def make_loss(
    x: Expression,
    *,
    grad_scale: float = 1.0,
    valid_thresh: float = 0.0,
    normalization: Literal["null", "batch", "valid"] = "null",
) -> Expression:
    return apply("mx_make_loss", x, scale=grad_scale, normalization=normalization, threshold=valid_thresh)


def _prediction(y: Expression, of: str, needs: str = "label") -> Expression:
    """Mark a result through which training is refused, since a loaded model has no labels."""
    return apply("mx_prediction_only", y, operator=of, needs=needs)


@operator(
    "SoftmaxOutput Softmax", unused="grad_scale ignore_label use_ignore normalization out_grad smooth_alpha"
)
def softmax_output(
    x: Expression, label: Slot = None, *, multi_output: bool = False, preserve_shape: bool = False
) -> Expression:
    if multi_output or preserve_shape:
        y = f.softmax(x, 1 if multi_output else -1)
    else:
        y = deferred("mx_reshape_like", f.softmax(f.flatten(x)), x)
    return _prediction(y, "SoftmaxOutput")


def _define_output(name: str, unused: str, predict: Unary = lambda x: x, needs: str = "label") -> None:
    @operator(name, unused)
    def output(x: Expression, label: Slot = None) -> Expression:
        return _prediction(predict(x), name, needs)


_define_output("LogisticRegressionOutput", "grad_scale", f.sigmoid)
_define_output("LinearRegressionOutput", "grad_scale")
_define_output("MAERegressionOutput", "grad_scale")
_define_output("SVMOutput", "margin regularization_coefficient use_linear")
# Its second input is, like a label, read only in training.
_define_output("IdentityAttachKLSparseReg", "sparseness_target penalty momentum", needs="moving average")
