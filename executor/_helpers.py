"""Python functions side by side, from inside a task."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from treadle.engine import Engine

T = TypeVar("T")


def side_by_side(engine: Engine, functions: Sequence[Callable[[], T]]) -> list[T]:
    """Call the functions here and on whichever workers are idle. Raise the first one's error that has any."""
    if len(functions) == 1:
        return [functions[0]()]
    outcomes: list[Future[T]] = [Future() for _ in functions]
    unclaimed = iter(list(zip(functions, outcomes, strict=True)))

    def work() -> None:
        for function, outcome in unclaimed:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(function())
                except BaseException as error:
                    outcome.set_exception(error)
                    for other in outcomes[outcomes.index(outcome) :]:
                        other.cancel()

    engine._invite(work, len(functions) - 1)
    work()
    # Wait for all that started before raising, since they use the run's memory.
    for error in [outcome.exception() for outcome in outcomes if not outcome.cancelled()]:
        if error is not None:
            raise error
    return [outcome.result() for outcome in outcomes]
