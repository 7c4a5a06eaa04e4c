"""The default backend. Each property sees what the ones before it left."""

from .elementwise import FuseElementwise
from .layers import RecogniseGelu, RecogniseLayerNorm, RecogniseSoftmax
from .products import FuseProducts
from .reductions import FuseReductions

CPU = (
    # Layers are recognised before anything is fused, or a product would take the `exp` that starts a softmax.
    RecogniseSoftmax(),
    RecogniseLayerNorm(),
    RecogniseGelu(),
    FuseProducts(),
    FuseReductions(),
    FuseElementwise(),
)
