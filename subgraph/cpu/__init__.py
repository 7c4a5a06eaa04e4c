"""The default backend. Each property sees what the ones before it left."""

from .elementwise import FuseElementwise
from .layers import RecogniseGelu, RecogniseLayerNorm, RecogniseSoftmax
from .products import FuseProducts
from .reductions import FuseReductions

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
