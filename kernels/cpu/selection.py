"""Making indices: ranges, and those of the elements that their values pick."""

from collections.abc import Callable

from ..arguments.selection import Bounded, Nonzero, Progression, Suppress
from ..dsl.trace import helper, pointer_to, words
from ..jit.target import Target

_bytes, _floats, _bits = pointer_to("uint8"), pointer_to("float32"), pointer_to("int32")
_LOW = 2**31 - 1
_RUN = 64  # elements of a mask that are ruled out together
_GROUP = 32  # survivors that a box is compared with together


def progression(unit: Target, dtype: str) -> Callable[..., int]:
    """Return the kernel that counts."""
    elements, is_real = pointer_to(dtype), dtype == "float64"

    def kernel(args: Progression, tile: int, scratch: int) -> int:
        y = elements(args.y)
        for i in range(args.count):
            if is_real:
                y[i] = args.real_start + i * args.real_step
            else:
                y[i] = args.start + i * args.step
        return 0

    return kernel


def bounded(unit: Target) -> Callable[..., int]:
    """Return the kernel that copies integers. It returns 1 if one is out of bounds."""

    def kernel(args: Bounded, tile: int, scratch: int) -> int:
        for i in range(args.count):
            number = words(args.x)[i]
            if number < args.low or number > args.high:
                return 1
            words(args.y)[i] = number
        return 0

    return kernel


def nonzero(unit: Target) -> Callable[..., int]:
    """Return the kernel that lists a mask's true elements in C order. It returns 1 if the count is wrong."""

    def kernel(args: Nonzero, tile: int, scratch: int) -> int:
        mask, y, count, found = _bytes(args.mask), words(args.y), args.count, 0
        for start in range(0, args.size, _RUN):
            end, total = min(start + _RUN, args.size), 0
            for position in range(start, end):
                total += mask[position] != 0
            if found + total > count:
                return 1
            stop, position = found + total, start
            while found < stop and position < end:
                y[found] = position
                found, position = found + (mask[position] != 0), position + 1
        if found != count:
            return 1
        for axis in range(len(args.sizes) - 1, 0, -1):  # the first row holds what is left of each position
            size, row, base = args.sizes[axis], 0, 0
            for index in range(count):
                if y[index] >= base + size:
                    row = y[index] // size
                    base = row * size
                y[axis * count + index], y[index] = y[index] - base, row
        return 0

    return kernel


@helper
def _sift(heap: list[int], size: int, place: int, key: int) -> None:
    """Put a key at `place` of a heap with the largest on top, or as far below as it belongs."""
    child = 2 * place + 1
    while child < size:
        child += heap[min(child + 1, size - 1)] > heap[child]
        if heap[child] <= key:
            break
        heap[place], place, child = heap[child], child, 2 * child + 1
    heap[place] = key


@helper
def _candidates(args: Suppress, tile: int, heap: list[int]) -> int:
    """Heap the boxes that score enough, and return how many. Ties go to the first, and NaN is last."""
    address, size, floor = args.scores + 4 * tile * args.count, 0, _floats(args.floor)[0]
    scores, bits = _floats(address), _bits(address)
    for box in range(args.count):
        if scores[box] > floor or not args.has_floor:
            rank = bits[box] & _LOW
            rank = rank if scores[box] >= 0 else -rank if scores[box] < 0 else -_LOW
            heap[size], size = rank * 2**31 + _LOW - box, size + 1
    for place in range(size // 2 - 1, -1, -1):
        _sift(heap, size, place, heap[place])
    return size


def suppress(unit: Target) -> Callable[..., int]:
    """Return the kernel that keeps the best boxes which no better survivor overlaps too much."""

    def kernel(args: Suppress, tile: int, scratch: int) -> int:
        heap, kept, most, limit = (
            words(scratch),
            _floats(scratch + 8 * args.count),
            args.most,
            _floats(args.overlap)[0],
        )
        corners, y = (
            _floats(args.corners + 16 * (tile // args.classes) * args.count),
            words(args.y + 8 * tile * most),
        )
        size, found = _candidates(args, tile, heap), 0
        while size and found < most:
            box, size = _LOW - (heap[0] & _LOW), size - 1
            _sift(heap, size, 0, heap[size])
            top, left, bottom, right = (
                corners[4 * box],
                corners[4 * box + 1],
                corners[4 * box + 2],
                corners[4 * box + 3],
            )
            area, start, clashes = (bottom - top) * (right - left), 0, 0
            while start < found and not clashes:
                for other in range(start, min(start + _GROUP, found)):
                    down = min(bottom, kept[2 * most + other]) - max(top, kept[other])
                    across = min(right, kept[3 * most + other]) - max(left, kept[most + other])
                    meets, shared = (down > 0) & (across > 0), down * across
                    share = shared / (area + kept[4 * most + other] - shared)
                    clashes += meets & (share > limit) | (limit < 0)
                start += _GROUP
            if not clashes:
                kept[found], kept[most + found], kept[2 * most + found] = top, left, bottom
                kept[3 * most + found], kept[4 * most + found] = right, area
                y[found], found = box, found + 1
        for place in range(found, most):
            y[place] = -1
        return 0

    return kernel
