"""The ops that only model readers make. Saved files hold their names and attributes, so those must stay."""

from .. import composite_dtypes  # noqa: F401
from . import (  # noqa: F401 (importing them defines the ops)
    mxnet_boxes,
    mxnet_gradients,
    mxnet_regions,
    mxnet_shapes,
    onnx_shapes,
    onnx_windows,
    recurrent,
    resampling,
    scatter,
    selecting,
    signal,
)
