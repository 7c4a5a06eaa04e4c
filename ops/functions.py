"""Every op as a function of symbols, arrays or views. `td.sym` and `td.nd` are made of these."""

# ruff: noqa: F401, F403

from ._conv_transpose import conv_transpose
from ._convolution import conv1d, conv2d, conv3d
from ._elementwise import (
    absolute,
    add,
    arccos,
    arccosh,
    arcsin,
    arcsinh,
    arctan,
    arctan2,
    arctanh,
    astype,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    cbrt,
    ceil,
    clip,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    floor_divide,
    fmod,
    gelu,
    greater,
    greater_equal,
    hypot,
    invert,
    isfinite,
    isinf,
    isnan,
    leaky_relu,
    left_shift,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    power,
    reciprocal,
    relu,
    remainder,
    right_shift,
    rint,
    sigmoid,
    sign,
    sin,
    sinh,
    softplus,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
    where,
)
from ._general import *
from ._indexing import getitem, pad, take, take_along_axis
from ._layers import batch_norm, cross_entropy, dropout
from ._linalg import dot, linear, matmul
from ._pooling import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from ._reductions import *
from ._sampling import *
from ._shapes import (
    broadcast_to,
    concatenate,
    copy,
    expand_dims,
    flatten,
    flip,
    full_like,
    moveaxis,
    ones_like,
    ravel,
    repeat,
    reshape,
    shape,
    split,
    squeeze,
    stack,
    swapaxes,
    tile,
    transpose,
    zeros_like,
)
from ._vision import *

abs = absolute
concat = concatenate
mod = remainder
pow = power
true_divide = divide
