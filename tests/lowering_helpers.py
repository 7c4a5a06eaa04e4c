"""Checks on what lowering emits."""

import contextlib

import pytest

from treadle.lowering import Source, Step, lowering


@contextlib.contextmanager
def steps_made():
    """Collect every Step that is constructed inside the block."""
    made = []

    def recorded(*args, **fields):
        made.append(Step(*args, **fields))
        return made[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lowering, "Step", recorded)
        yield made


def assert_all_run_and_are_needed(made, executor):
    """The steps are exactly those of the executor's programs, and each has an effect or a reader."""
    plans = executor._planner.bound, executor._planner.bound_training
    programs = [plan.program for plan in plans if plan]
    assert made
    assert set(made) == {step for program in programs for step in program.steps}
    for program in programs:
        for index, step in enumerate(program.steps):
            used = {buffer for later in program.steps[index + 1 :] for buffer in later.reads}
            used.update(buffer for buffer in step.writes if buffer.source is Source.INPUT)
            assert not step.writes or not used.union(program.slots).isdisjoint(step.writes), step.name
