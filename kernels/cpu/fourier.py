"""The fast Fourier transform of short signals, with one signal in each lane of a vector.

It is Stockham's form, which needs no reordering: each pass reads one buffer and writes the other. Lanes never
meet, so a signal's result does not depend on those beside it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..arguments.elementwise import Operand, Rows
from ..arguments.fourier import Samples, Transform
from ..dsl.memory import Memory
from ..dsl.simd import Vec, constant, fma
from ..dsl.trace import helper, invoke, traced
from ..jit.target import Target


class _Complex(NamedTuple):
    real: Vec
    imag: Vec

    def plus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real + other.real, self.imag + other.imag)

    def minus(self, other: "_Complex") -> "_Complex":
        return _Complex(self.real - other.real, self.imag - other.imag)

    def turned(self) -> "_Complex":
        """Return this times -i."""
        return _Complex(self.imag, -self.real)

    def times(self, other: "_Complex") -> "_Complex":
        real = fma(self.real, other.real, -(self.imag * other.imag))
        return _Complex(real, fma(self.real, other.imag, self.imag * other.real))

    def scaled(self, factor: float, addend: "_Complex | None" = None) -> "_Complex":
        if addend is None:
            return _Complex(self.real * factor, self.imag * factor)
        return _Complex(fma(self.real, factor, addend.real), fma(self.imag, factor, addend.imag))


def _butterfly(x: Sequence[_Complex]) -> list[_Complex]:
    """Return the transform of 2, 4 or an odd number of points."""
    count = len(x)
    if count == 2:
        return [x[0].plus(x[1]), x[0].minus(x[1])]
    if count == 4:
        (a, b), (c, d) = _butterfly(x[::2]), _butterfly(x[1::2])
        return [a.plus(c), b.plus(d.turned()), a.minus(c), b.minus(d.turned())]
    # Points j and -j share their cosines, and so do bins k and -k.
    half = range(1, count // 2 + 1)
    sums, differences = {j: x[j].plus(x[-j]) for j in half}, {j: x[j].minus(x[-j]).turned() for j in half}
    y = [x[0]] * count
    for k in half:
        even, odd = x[0], differences[1].scaled(math.sin(math.tau * k / count))
        for j in half:
            angle = math.tau * (j * k % count) / count
            even = sums[j].scaled(math.cos(angle), even)
            odd = odd if j == 1 else differences[j].scaled(math.sin(angle), odd)
        y[0], y[k], y[-k] = y[0].plus(sums[k]), even.plus(odd), even.minus(odd)
    return y


def transform(unit: Target, dtype_name: str) -> Callable[..., int]:
    """Return the kernel. Its scratch memory is two buffers of `points + 1` pairs of vectors."""
    dtype = np.dtype(dtype_name)
    item, lanes, width = dtype.itemsize, unit.lanes(dtype), unit.width

    # A buffer is the addresses of its first real and imaginary parts. Exchanging them inverts the transform.
    def load(buffer: Sequence[Vec], point: Vec) -> _Complex:
        return _Complex(*(Memory(part, dtype).load(point * (2 * lanes), lanes) for part in buffer))

    def store(buffer: Sequence[Vec], point: Vec, value: Sequence[Vec]) -> None:
        for part, number in zip(buffer, value, strict=True):
            Memory(part, dtype).store(point * (2 * lanes), number)

    def root(roots: Vec, number: Vec) -> _Complex:
        return _Complex(*(Memory(roots, dtype)[2 * number + part].splat(lanes) for part in (0, 1)))

    def unrolled(radix: int) -> Callable[..., None]:
        """Return a pass over `groups * run * radix` points, where `run` is the product of earlier radices."""

        @traced
        def twiddles(roots: Vec, step: Vec) -> list[_Complex]:
            return [root(roots, step * k) for k in range(1, radix)]

        @traced
        def combine(
            x: Sequence[Vec], first: Vec, apart: Vec, y: Sequence[Vec], goal: Vec, run: Vec,
            factors: Sequence[Sequence[Vec]],
        ) -> None:  # fmt: skip
            for k, value in enumerate(_butterfly([load(x, first + apart * j) for j in range(radix)])):
                store(y, goal + run * k, value.times(_Complex(*factors[k - 1])) if k and factors else value)

        @helper
        def one_pass(
            x: tuple[int, int], y: tuple[int, int], groups: int, run: int, roots: int, step: int
        ) -> None:
            for i in range(run):  # the first group's factors are all 1
                combine(x, i, groups * run, y, i, run, ())
            for group in range(1, groups):
                factors = twiddles(roots, group * run * step)
                for i in range(run):
                    combine(x, group * run + i, groups * run, y, group * run * radix + i, run, factors)

        return one_pass

    by_2, by_3, by_4, by_5 = map(unrolled, (2, 3, 4, 5))

    @traced
    def begin(x: Sequence[Vec], point: Vec) -> tuple[_Complex, _Complex]:
        zero = constant(0, dtype, lanes)
        return load(x, point), _Complex(zero, zero)

    @traced
    def add_pair(
        sums: Sequence[Sequence[Vec]], x: Sequence[Vec], point: Vec, mirror: Vec, roots: Vec, number: Vec
    ) -> list[list[Vec]]:
        a, b, factor = load(x, point), load(x, mirror), root(roots, number)
        triples = zip((a.plus(b), b.minus(a).turned()), factor, sums, strict=True)
        return [
            [fma(v, scale, s) for v, s in zip(term, total, strict=True)] for term, scale, total in triples
        ]

    @traced
    def finish(
        sums: Sequence[Sequence[Vec]], sign: Vec, y: Sequence[Vec], at: Vec, roots: Vec, number: Vec
    ) -> None:
        total = _Complex(*(fma(odd, sign, even) for even, odd in zip(*sums, strict=True)))
        store(y, at, total.times(root(roots, number)))

    @helper
    def by_any(
        x: tuple[int, int], y: tuple[int, int], groups: int, run: int, roots: int, step: int, radix: int
    ) -> None:
        """A pass of any odd radix: `_butterfly` as loops."""
        apart = groups * run
        for group in range(groups):
            for i in range(run):
                first, goal = group * run + i, group * run * radix + i
                for k in range(radix // 2 + 1):
                    sums, turn = begin(x, first), 0
                    for j in range(1, radix // 2 + 1):
                        turn += k if turn + k < radix else k - radix
                        mirror = first + (radix - j) * apart
                        sums = add_pair(sums, x, first + j * apart, mirror, roots, turn * apart * step)
                    finish(sums, 1, y, goal + k * run, roots, group * run * step * k)
                    if k:
                        finish(sums, -1, y, goal + (radix - k) * run, roots, group * run * step * (radix - k))

    @traced
    def separate(x: Sequence[Vec], point: Vec, mirror: Vec, other: Vec, roots: Vec) -> None:
        """Make two bins of a real signal, whose even and odd samples were transformed as one signal."""
        a, b = load(x, point), load(x, mirror)
        b = _Complex(b.real, -b.imag)
        even, odd = a.plus(b).scaled(0.5), a.minus(b).turned().times(root(roots, point))
        high = odd.scaled(-0.5, even)
        store(x, other, (high.real, -high.imag))
        store(x, point, odd.scaled(0.5, even))

    @traced
    def clear(address: Vec) -> None:
        Memory(address, dtype).store(0, constant(0, dtype, lanes))

    @helper
    def copy(
        move: int, samples: Samples, inner: int, first: int, count: int, buffer: int, inward: bool
    ) -> None:
        lane = 0
        while lane < count:  # a stretch of the inner axis at a time
            outer, place = divmod(first + lane, inner)
            run = min(count - lane, inner - place)
            there = samples.address + (outer * samples.outer_step + place * samples.inner_step) * item
            here, pitch = buffer + samples.slot * width + lane * item, samples.slot_step
            # `move` turns whole squares at once if its rows lie along the goal. Short rows are slow.
            if run < lanes // 2 or (samples.step == 1 and not inward):
                length, rows = samples.count, run
                outside = Operand(address=there, step=samples.step, row_step=samples.inner_step * item)
                inside = Operand(address=here, step=pitch * lanes, row_step=item)
            else:
                length, rows = run, samples.count
                outside = Operand(address=there, step=samples.inner_step, row_step=samples.step * item)
                inside = Operand(address=here, step=1, row_step=pitch * width)
            operands = (outside, inside) if inward else (inside, outside)
            invoke(move, Rows(length=length, count=rows, operands=operands), 0, 0)
            lane += run

    def kernel(args: Transform, tile: int, scratch: int) -> int:
        points, roots, step = args.points, args.roots, 1 + args.halved
        real, imag, filled = args.inverse * width, (1 - args.inverse) * width, 0
        for i in range(len(args.sources)):
            filled += args.sources[i].count
        for first in range(
            tile * args.tile_signals, min((tile + 1) * args.tile_signals, args.signals), lanes
        ):
            count, now, spare = min(lanes, args.signals - first), scratch, scratch + 2 * (points + 1) * width
            if count < lanes or filled < 2 * points:
                for slot in range(2 * points):
                    clear(now + slot * width)
            for i in range(len(args.sources)):
                copy(args.move, args.sources[i], args.inner, first, count, now, True)
            groups, run = points, 1
            for i in range(len(args.radices)):
                radix, x, y = args.radices[i], (now + real, now + imag), (spare + real, spare + imag)
                groups //= radix
                if radix == 4:
                    by_4(x, y, groups, run, roots, step)
                elif radix == 2:
                    by_2(x, y, groups, run, roots, step)
                elif radix == 3:
                    by_3(x, y, groups, run, roots, step)
                elif radix == 5:
                    by_5(x, y, groups, run, roots, step)
                else:
                    by_any(x, y, groups, run, roots, step, radix)
                now, spare, run = spare, now, run * radix
            if args.halved:
                for k in range(points // 2 + 1):
                    separate((now, now + width), k, points - k if k else 0, points - k, roots)
            for i in range(len(args.goals)):
                copy(args.move, args.goals[i], args.inner, first, count, now, False)
        return 0

    return kernel
