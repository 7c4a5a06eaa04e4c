"""Sharing out a loop that lasts microseconds, which is less than it takes to wake a worker.

Workers stay at the board for as long as offers follow each other closely. `arguments.eager` has its layout.
"""

from collections.abc import Callable

from ...arguments import eager as at
from ...arguments.elementwise import Rows
from ...arguments.replay import LINE
from ...dsl.threads import atomic_add, atomic_read, atomic_write, back_off, now, pause
from ...dsl.trace import helper, invoke, words
from ...jit.target import Target
from .objects import address, room

# Nanoseconds
PATIENCE = 500_000  # without an offer, after which a worker leaves
SHARED = 6_000  # of a loop that is worth sharing with a worker who waits at the board
UNEVEN = 500_000  # of a loop in which threads may fall far behind each other
_LEAD = 300_000  # of loops in close succession that pay for inviting a worker

ALONE, SHARE, INVITE = range(3)
_PAUSES = 64  # between looks at the clock, which would slow a thread that shares the core

scratch_room = room(Rows.nbytes(at.MOST_LEAVES + 2) // 8)


@helper
def choose_way(board: int, cost: int) -> int:
    """Note a loop, and return whether to run it alone, to share it, or first to invite workers.

    A worker at the board slows a thread that shares its core, so loops must take most of the time. The lead
    is by how much recent ones have outlasted the gaps between them.
    """
    offer = words(board)
    if cost <= SHARED or not offer[at.MOST_HELPERS]:
        return ALONE
    time = now()
    lead = offer[at.LEAD] = cost + max(0, min(offer[at.LEAD], _LEAD) - max(0, time - offer[at.LAST_END]))
    offer[at.LAST_END], wanted = time + cost, min(offer[at.MOST_HELPERS], 1 + cost // at.PER_HELPER)
    if lead > _LEAD and atomic_read(board + 8 * at.WAITING) < wanted and time > offer[at.NEXT_INVITATION]:
        return INVITE
    return SHARE if lead > _LEAD // 4 else ALONE


@helper
def note_end(board: int) -> None:
    """Note that a loop has ended. If it took longer than its estimate, the rest was no gap."""
    words(board)[at.LAST_END] = max(words(board)[at.LAST_END], now())


@helper
def _take_tiles(board: int, thread: int, scratch: int) -> None:
    """Run unclaimed tiles: this thread's own range first, so that it mostly reads what it wrote last time."""
    offer = words(board)
    first, count, ranges = offer[at.FIRST_TILE], offer[at.END_TILE] - offer[at.FIRST_TILE], offer[at.RANGES]
    for turn in range(ranges):
        part = (thread + turn) % ranges
        start, end = first + count * part // ranges, first + count * (part + 1) // ranges
        counter = board + 8 * at.COUNTERS + LINE * part
        if turn and not offer[at.STEALS] and atomic_read(counter):
            continue
        while start + atomic_read(counter) < end:
            tile = start + atomic_add(counter, 1)
            if tile < end:
                invoke(offer[at.WALK], offer[at.WALK_ARGS], tile, scratch)


@helper
def share(board: int, walk: int, args: int, tiles: int, scratch: int, steals: bool) -> None:
    """Run the tiles of a walk, with the help of whoever waits at the board once that is free.

    Unless it `steals`, a thread leaves alone a range that another has begun. Moving its memory between their
    caches, and back in the next loop, would cost a brief walk more than the wait.
    """
    offer, first = words(board), 0
    while atomic_add(board + 8 * at.OWNERS, 1):
        atomic_add(board + 8 * at.OWNERS, -1)
        invoke(walk, args, first, scratch)
        first += 1
        if first == tiles:
            return
    helpers = max(atomic_read(board + 8 * at.WAITING), offer[at.INVITED])
    offer[at.WALK], offer[at.WALK_ARGS], offer[at.FIRST_TILE], offer[at.END_TILE] = walk, args, first, tiles
    offer[at.RANGES], offer[at.NUMBERS] = min(min(1 + helpers, at.MOST_RANGES), tiles - first), 0
    offer[at.STEALS] = steals
    for part in range(offer[at.RANGES]):
        offer[at.COUNTERS + LINE // 8 * part] = 0
    atomic_add(board + 8 * at.EPOCH, 1)
    _take_tiles(board, 0, scratch)
    # A worker counts itself inside before it compares epochs, so either it sees this or this sees it.
    atomic_add(board + 8 * at.EPOCH, 1)
    idle = 0
    while atomic_read(board + 8 * at.INSIDE):
        idle += 1
        back_off(idle)
    atomic_add(board + 8 * at.OWNERS, -1)


def attend(unit: Target) -> Callable[..., int]:
    """Return the kernel by which a worker waits for offers, until none comes or it is recalled.

    Its scratch memory has `SCRATCH_BYTES`.
    """

    def kernel(offer: list[int], recalls: int, scratch: int) -> int:
        board = address(offer)
        atomic_add(board + 8 * at.WAITING, 1)
        seen, last = 0, now()
        while True:
            epoch = atomic_read(board + 8 * at.EPOCH)
            if epoch != seen:
                seen = epoch
                if epoch & 1:
                    atomic_add(board + 8 * at.INSIDE, 1)
                    if atomic_read(board + 8 * at.EPOCH) == epoch:
                        _take_tiles(board, 1 + atomic_add(board + 8 * at.NUMBERS, 1), scratch)
                    atomic_add(board + 8 * at.INSIDE, -1)
                last = now()
            if atomic_read(offer[at.RECALLS]) != recalls or now() - last > PATIENCE:
                break
            for _ in range(_PAUSES):
                pause()
                if atomic_read(board + 8 * at.EPOCH) != seen:
                    break
        atomic_add(board + 8 * at.WAITING, -1)
        atomic_write(board + 8 * at.INVITED, 0)
        return 0

    return kernel


def await_helper(unit: Target) -> Callable[..., int]:
    """Return the kernel that waits a moment for a worker, which needs the GIL on its way to the board."""

    def kernel(offer: list[int], unused: int, also_unused: int) -> int:
        start, idle = now(), 0
        while not atomic_read(address(offer) + 8 * at.WAITING) and now() - start < PATIENCE:
            idle += 1
            back_off(idle)
        return 0

    return kernel
