"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and the kernel that fills an array from it.

An element's value follows from the run's key, the op's stream and the element's position, and from nothing
else, so it does not depend on tiles, threads or the vector width.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from ..arguments.random import Fill
from ..dsl.math import at_least, at_most, cos, log, sin, sqrt
from ..dsl.memory import Memory
from ..dsl.record import Record
from ..dsl.simd import Vec, constant, shuffle
from ..dsl.trace import traced
from ..jit.target import Target

Word = TypeVar("Word", Vec, int)

_LOW = 2**32 - 1
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def philox(counter: Sequence[Word], key: Sequence[Word]) -> list[Word]:
    """Return the four words of a block. A word is the low half of a uint64, whose high half is ignored."""
    a, b, c, d = counter
    for _ in range(10):
        first, second = (a & _LOW) * _MULTIPLIERS[0], (c & _LOW) * _MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ key[0], second, (first >> 32) ^ d ^ key[1], first
        key = [word + step for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [word & _LOW for word in (a, b, c, d)]


@traced
def _stream_state(key: Vec, stream: Vec) -> list[Vec]:
    """Hash the seed, the run and the stream into a key and the upper half of a counter."""
    seed, run, number = Memory(key, "uint64")[0], Memory(key, "uint64")[1], stream.astype("uint64")
    return philox([run, run >> 32, number, number >> 32], [seed, seed >> 32])


def fractions(block: Sequence[Vec], double: bool) -> list[Vec]:
    """Return a block as float64 in [0, 1): two of 53 bits, or four of 32."""
    if double:
        pairs = block[:2], block[2:]
        return [
            ((high << 21) | (low >> 11)).view("int64").astype("float64") * 2.0**-53 for low, high in pairs
        ]
    return [word.view("int64").astype("float64") * 2.0**-32 for word in block]


def _box_muller(first: Vec, second: Vec, dtype: str) -> list[Vec]:
    radius = sqrt(log((1 - first).astype(dtype)) * -2)
    angle = ((second - 0.5) * (2 * math.pi)).astype(dtype)
    return [radius * cos(angle), radius * sin(angle)]


def _interleaved(vectors: Sequence[Vec]) -> Vec:
    """Return lane 0 of each vector, then lane 1 of each, and so on."""
    if len(vectors) == 1:
        return vectors[0]
    even, odd = _interleaved(vectors[::2]), _interleaved(vectors[1::2])
    return shuffle(even, odd, [i // 2 + i % 2 * even.lanes for i in range(2 * even.lanes)])


def fill(unit: Target, distribution: str, dtype: str) -> Callable[..., int]:
    """Return the kernel that fills an array from the "uniform" or the "normal" distribution."""
    double = dtype == "float64"
    working = "float64" if double else "float32"
    blocks, per_block = unit.width // 4, 2 if double else 4
    lanes = blocks * per_block

    @traced
    def write(args: Record, start: Vec, left: Vec, state: Sequence[Vec]) -> None:
        counter = constant(range(blocks), "uint64") + start // per_block
        upper = [word.splat(blocks) for word in state[2:]]
        numbers = fractions(philox([counter, counter >> 32, *upper], state[:2]), double)
        if distribution == "normal":
            pairs = zip(numbers[::2], numbers[1::2], strict=True)
            numbers = [x.astype(np.float64) for pair in pairs for x in _box_muller(*pair, working)]
        numbers = [x * args.factor + args.offset for x in numbers]
        if distribution == "uniform":
            numbers = [at_most(at_least(x, args.lowest), args.highest) for x in numbers]
        Memory(args.out, dtype).store(start, _interleaved([x.astype(working) for x in numbers]), left)

    def kernel(args: Fill, tile: int, scratch: int) -> int:
        state = _stream_state(args.key, args.stream)
        end = min((tile + 1) * args.tile_size, args.size)
        for start in range(tile * args.tile_size, end, lanes):
            write(args, start, end - start, state)
        return 0

    return kernel
