"""The default backend. Each property sees what the ones before it left."""

from ._fuse_elementwise import FuseElementwise
from ._fuse_products import FuseProducts
from ._fuse_reductions import FuseReductions
from ._patterns import RecogniseGelu, RecogniseLayerNorm, RecogniseSoftmax

CPU = (
    # These go first, or a product would take the `exp` that starts a softmax.
    RecogniseSoftmax(),
    RecogniseLayerNorm(),
    # A region cannot join a later one. So a GELU is left written out for a product or a reduction to absorb.
    FuseProducts(),
    FuseReductions(),
    RecogniseGelu(),
    FuseElementwise(),
)
