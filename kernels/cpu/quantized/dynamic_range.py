"""Finding a tensor's range in one pass, and the scale and zero point for it.

Floats are compared as integers. Signed, the greatest is the highest positive float, and unsigned it is the
lowest negative one. A NaN wins on the side of its sign.
"""

from collections.abc import Callable

from ...arguments.byte_products import Extremes, Spread
from ...dsl.blocks import loop
from ...dsl.memory import Memory
from ...dsl.record import Record
from ...dsl.simd import Vec, constant, intrinsic, smaller, where
from ...dsl.trace import traced_kernel
from ...jit.target import Target


def _extremes(unit: Target, x: Memory, count: Vec) -> list[Vec]:
    lanes, ways = (
        unit.width // 2,
        (lambda a, b: intrinsic("umax", a, b), lambda a, b: intrinsic("smax", a, b)),
    )

    def include(start: Vec, *so_far: Vec) -> list[Vec]:
        bits = x.load(start, lanes, count - start).view("int32")
        return [way(each, bits) for way, each in zip(ways, so_far, strict=True)]

    found = loop(
        count, lanes, include, [constant(zero, "float32", lanes).view("int32") for zero in (-0.0, 0.0)]
    )
    return [each.fold(way).view("float32") for way, each in zip(ways, found, strict=True)]


def extremes(unit: Target) -> Callable[..., int]:
    """Return the kernel that gives each tile's extremes."""

    def body(args: Record, tile: Vec, scratch: Vec) -> None:
        first, y = tile * args.tile_count, Memory(args.y, "float32")
        count = smaller(args.tile_count, args.count - first)
        y[2 * tile], y[2 * tile + 1] = _extremes(unit, Memory(args.x, "float32").skip(first), count)

    return traced_kernel(Extremes, body)


def spread(unit: Target) -> Callable[..., int]:
    """Return the kernel that gives the scale and the zero point."""

    def body(args: Record, tile: Vec, scratch: Vec) -> None:
        low, high = _extremes(unit, Memory(args.x, "float32"), args.count)
        Memory(args.scale, "float32")[0] = scale = where(high == low, 1, (high - low) / 255)
        zero = -low / scale
        Memory(args.zero, "uint8")[0] = intrinsic("rint", where(zero > 0, where(zero < 255, zero, 255), 0))

    return traced_kernel(Spread, body)
