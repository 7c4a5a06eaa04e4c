"""Every op as a function of symbols, arrays or views. `td.sym` and `td.nd` are made of these."""

# Type checkers count a name as exported only if it comes by a star or as itself.
# ruff: noqa: F403, I001

from . import _for_readers  # noqa: F401
from ._conv_transpose import conv_transpose as conv_transpose
from ._convolution import conv1d as conv1d, conv2d as conv2d, conv3d as conv3d
from ._elementwise import (
    absolute as absolute,
    add as add,
    arccos as arccos,
    arccosh as arccosh,
    arcsin as arcsin,
    arcsinh as arcsinh,
    arctan as arctan,
    arctan2 as arctan2,
    arctanh as arctanh,
    astype as astype,
    bitwise_and as bitwise_and,
    bitwise_or as bitwise_or,
    bitwise_xor as bitwise_xor,
    cbrt as cbrt,
    ceil as ceil,
    clip as clip,
    copysign as copysign,
    cos as cos,
    cosh as cosh,
    divide as divide,
    equal as equal,
    erf as erf,
    exp as exp,
    exp2 as exp2,
    expm1 as expm1,
    floor as floor,
    floor_divide as floor_divide,
    fmod as fmod,
    gelu as gelu,
    greater as greater,
    greater_equal as greater_equal,
    hypot as hypot,
    invert as invert,
    isfinite as isfinite,
    isinf as isinf,
    isnan as isnan,
    leaky_relu as leaky_relu,
    left_shift as left_shift,
    less as less,
    less_equal as less_equal,
    log as log,
    log1p as log1p,
    log2 as log2,
    log10 as log10,
    logaddexp as logaddexp,
    logical_and as logical_and,
    logical_not as logical_not,
    logical_or as logical_or,
    logical_xor as logical_xor,
    maximum as maximum,
    minimum as minimum,
    multiply as multiply,
    negative as negative,
    not_equal as not_equal,
    positive as positive,
    power as power,
    reciprocal as reciprocal,
    relu as relu,
    remainder as remainder,
    right_shift as right_shift,
    rint as rint,
    sigmoid as sigmoid,
    sign as sign,
    sin as sin,
    sinh as sinh,
    softplus as softplus,
    sqrt as sqrt,
    square as square,
    subtract as subtract,
    tan as tan,
    tanh as tanh,
    trunc as trunc,
    where as where,
)
from ._einsum import einsum as einsum
from ._indexing import getitem as getitem, pad as pad, take as take, take_along_axis as take_along_axis
from ._late import tril as tril, triu as triu
from ._layers import (
    batch_norm as batch_norm,
    cross_entropy as cross_entropy,
    dropout as dropout,
    stop_gradient as stop_gradient,
)
from ._linalg import dot as dot, linear as linear, matmul as matmul
from ._pooling import (
    avg_pool1d as avg_pool1d,
    avg_pool2d as avg_pool2d,
    avg_pool3d as avg_pool3d,
    max_pool1d as max_pool1d,
    max_pool2d as max_pool2d,
    max_pool3d as max_pool3d,
)
from ._rare import cumprod as cumprod, det as det
from ._reductions import *
from ._sampling import *
from ._shapes import (
    broadcast_to as broadcast_to,
    concatenate as concatenate,
    copy as copy,
    expand_dims as expand_dims,
    flatten as flatten,
    flip as flip,
    full_like as full_like,
    moveaxis as moveaxis,
    ones_like as ones_like,
    ravel as ravel,
    repeat as repeat,
    reshape as reshape,
    shape as shape,
    split as split,
    squeeze as squeeze,
    stack as stack,
    swapaxes as swapaxes,
    tile as tile,
    transpose as transpose,
    zeros_like as zeros_like,
)
from ._vision import *

abs = absolute
concat = concatenate
mod = remainder
pow = power
true_divide = divide
