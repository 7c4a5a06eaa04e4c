"""The default backend. Each property sees what the ones before it left."""

from ._fuse_elementwise import FuseElementwise
from ._fuse_products import FuseProducts

CPU = (FuseProducts(), FuseElementwise())
