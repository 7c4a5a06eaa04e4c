"""The search for the best way to cut a product into tasks.

It is written once, for two uses: Python calls it while lowering, and the tape's kernel compiles it for new
shapes. So it keeps to what both can run, and needs no compiler.
"""

CLAIM = 250.0  # nanoseconds to claim and set up a task
PACKING = 128  # more than the panels of any task
_LONGEST = 2e6  # nanoseconds: longer tasks would hold up Ctrl-C
_STRAGGLING = 0.1  # the share of a task that the last thread is expected to lag by
_BROKEN_BANDS = 1.03  # what a cut through a band counts as, over its time


def best_cut(
    groups: int,
    strips: int,
    panels: int,
    most_strips: int,
    band: int,
    cores: int,
    block: float,
    strip: float,
    panel: float,
) -> int:
    """Return `PACKING * strips + panels` of the task with which the product should end soonest.

    A task should take whole bands of `band` panels, if that costs little, since only those can skip zeros.
    The last three are nanoseconds within a task: for each strip and panel, each strip, and each panel.
    """
    best, soonest, previous_downs = PACKING + 1, 1e300, 0
    for down in range(1, min(most_strips, strips) + 1):
        downs = (strips + down - 1) // down
        if downs == previous_downs:
            continue
        previous_downs, previous_acrosses = downs, 0
        for choice in range(1, min(panels, 19) + 1):
            most_panels = choice if choice <= 16 else 24 if choice == 17 else 32 if choice == 18 else 64
            acrosses = (panels + most_panels - 1) // most_panels
            if acrosses == previous_acrosses:
                continue
            previous_acrosses, across = acrosses, (panels + acrosses - 1) // acrosses
            largest = down * across * block + down * strip + across * panel + CLAIM
            total = strips * (panels * block + acrosses * strip) + downs * (panels * panel + acrosses * CLAIM)
            share = groups * total / cores
            end = min((groups * downs * acrosses + cores - 1) // cores * largest, share + largest / 2)
            end = (max(end, share) + _STRAGGLING * largest) * (1.2 if largest > _LONGEST else 1.0)
            end *= _BROKEN_BANDS if acrosses > 1 and across % band else 1.0
            if end < soonest:
                best, soonest = PACKING * down + across, end
    return best
