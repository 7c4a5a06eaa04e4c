"""The ops that model readers emit and saved models name. They have no public functions."""

from . import (  # noqa: F401 (importing them defines the ops)
    _control,
    _late,
    _late_windows,
    _mxnet_boxes,
    _mxnet_regions,
    _mxnet_shapes,
    _recurrent,
    _resampling,
    _scatter,
    _selecting,
)
