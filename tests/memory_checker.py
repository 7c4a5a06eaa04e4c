"""An independent check of a memory plan."""

import itertools


def clashes(executor):
    """Return the pairs of buffers that share bytes though some legal order of steps has both live.

    This trusts nothing of the planner but the offsets and the waits that the replay really obeys.
    """
    program = (executor._planner.bound_training or executor._planner.bound).program
    tables, before = program.tables, []
    unit_of = {step: unit for unit in tables.units.tolist() for step in range(unit[0], unit[1])}
    for stage in tables.stages:
        for step in stage.steps:
            direct = set(range(stage.steps.start))
            if unit := unit_of.get(step):
                direct.update(range(unit[0], step))
                for needed in tables.needs[unit[5] : unit[6]]:
                    direct.update(range(*tables.units[needed, :2]))
            before.append(direct.union(*[before[earlier] for earlier in direct]))
    uses = {
        b: [i for i, s in enumerate(program.steps) if b in s.reads or b in s.writes] for b in program.offsets
    }

    def ends_before(first, second):
        return all(
            i in before[j] or (i == j and (second, first) in program.steps[i].overwrites)
            for i, j in itertools.product(uses[first], uses[second])
        )

    found = []
    for (a, low), (b, other) in itertools.combinations(program.offsets.items(), 2):
        assert max(low + a.high, other + b.high) <= executor.memory.arena_bytes
        if low < other + b.high and other < low + a.high and not (ends_before(a, b) or ends_before(b, a)):
            found.append((a.origin, b.origin))
    return found
