"""The ops that only model readers make. Saved files hold their names and attributes, so those must stay."""

from . import (  # noqa: F401 (importing them defines the ops)
    assumptions,
    mxnet_boxes,
    mxnet_composites,
    mxnet_recurrent,
    mxnet_regions,
    mxnet_training,
    onnx_attention,
    onnx_dropout,
    onnx_features,
    onnx_positions,
    onnx_reductions,
    onnx_runtime_attention,
    onnx_sequences,
    onnx_tensors,
    onnx_windows,
    resampling,
    retired,
    rounding,
    scatter,
    spectra,
)
