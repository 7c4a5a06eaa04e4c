"""The operators of the domain `com.microsoft`, which ONNX Runtime's tools write.

Each module declares its operators with `declaring.operator`, and is imported here to fill the table.
"""

from . import activations, attention, blocks, fused, integer_products, norms, qlinear  # noqa: F401
