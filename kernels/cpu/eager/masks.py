"""Moving the elements that a mask picks between an array and a packed one. All are in C order."""

from collections.abc import Callable

from ...arguments.eager import Masked
from ...dsl.memory import Memory
from ...dsl.simd import Vec
from ...dsl.trace import bit_count, helper, invoke, lowest_bit, subroutine, traced, words
from ...jit.target import Target
from . import objects as py
from .board import share

_TILES = 16
_SHARED = 2**17  # bytes of an array that are worth sharing out
_starts_room = py.room(_TILES + 1)


@traced
def _bits(mask: Vec, count: Vec) -> Vec:
    """Return up to 64 elements of a mask, the first as the lowest bit."""
    return (Memory(mask, "uint8").load(0, 64, count) != 0).bits()


@subroutine
def count(mask: int, size: int) -> int:
    """Return how many of the elements at an address are true."""
    total = 0
    for start in range(0, size, 64):
        total += bit_count(_bits(mask + start, size - start))
    return total


def _mover(item: int) -> Callable[..., None]:
    def copying(size: int) -> Callable[[int, int, int], None]:
        @traced
        def copy(whole: Vec, packed: Vec, unpacks: Vec) -> None:
            swap = (whole ^ packed) & -unpacks
            Memory(packed ^ swap, "uint8").store(0, Memory(whole ^ swap, "uint8").load(0, size))

        return copy

    copy_one, copy_run = copying(item), copying(16 * item)

    @helper
    def move(args: Masked, start: int, end: int, place: int, last: int) -> None:
        for first in range(start, end, 64):
            bits, whole = _bits(args.mask + first, end - first), args.whole + first * item
            if place + bit_count(bits) > last:  # memory that is shared has changed since it was counted
                return
            if bits == -1:
                for i in range(0, 64, 16):
                    copy_run(whole + i * item, args.packed + (place + i) * item, args.unpacks)
                bits, place = 0, place + 64
            while bits:
                copy_one(whole + lowest_bit(bits) * item, args.packed + place * item, args.unpacks)
                bits, place = bits & (bits - 1), place + 1

    return move


def move(unit: Target) -> Callable[..., int]:
    """Return the kernel for one tile."""
    move1, move2, move4, move8, move16 = map(_mover, [1, 2, 4, 8, 16])

    def kernel(args: Masked, tile: int, scratch: int) -> int:
        start, end = tile * args.tile, min((tile + 1) * args.tile, args.size)
        place, last = words(args.starts)[tile], words(args.starts)[tile + 1]
        if args.item == 16:
            move16(args, start, end, place, last)
        elif args.item == 8:
            move8(args, start, end, place, last)
        elif args.item == 4:
            move4(args, start, end, place, last)
        elif args.item == 2:
            move2(args, start, end, place, last)
        else:
            move1(args, start, end, place, last)
        return 0

    return kernel


@subroutine
def move_all(board: int, kernel: int, whole: int, mask: int, packed: int, unpacks: int) -> bool:
    """Run `move` on some NumPy arrays, if `packed` has the size that the mask picks. Return whether."""
    size, item, starts = py.size_of(whole), py.item_size(py.dtype_of(whole)), _starts_room()
    tile = (size // (_TILES if size * item > _SHARED else 1) // 64 + 1) * 64
    tiles, starts[0] = (size + tile - 1) // tile, 0
    for i in range(tiles):
        starts[i + 1] = starts[i] + count(py.data(mask) + i * tile, min(tile, size - i * tile))
    if starts[tiles] != py.size_of(packed):
        return False
    job = Masked(
        whole=py.data(whole), mask=py.data(mask), packed=py.data(packed), item=item, size=size, tile=tile,
        starts=py.address(starts), unpacks=unpacks,
    )  # fmt: skip
    if tiles > 1:
        share(board, kernel, py.address_of_block(job), tiles, 0, False)
    elif tiles:
        invoke(kernel, job, 0, 0)
    return True


def pack(unit: Target) -> Callable[..., int]:
    """Return the kernel that takes the board, `move`, and a tuple of an array, a mask and a packed array."""

    def kernel(board: list[int], mover: int, arrays: int) -> int:
        given = py.items(arrays)
        return 0 if move_all(py.address(board), mover, given[0], given[1], given[2], 0) else 1

    return kernel
