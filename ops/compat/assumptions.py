"""The op that holds a traced model to what its tracer assumed."""

from treadle.graph import T

from ..composite import partial_composite


@partial_composite()
def assuming(x: T, holds: bool, message: str) -> T:
    """Return `x`, or raise ValueError with the message. `holds` normally comes from sizes, at bind."""
    if not holds:
        raise ValueError(message)
    return x
