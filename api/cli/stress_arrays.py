"""The part of the stress test that goes through arrays, executors and models, as a user's program does.

Each scenario returns what it found wrong, or None. The numbers are small integers, so results are exact.
"""

import contextlib
import copy
import pickle
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import trio

import treadle as td
from treadle.engine import Engine, NaiveEngine, ThreadedEngine

_WIDTH = 32
_STEPS = ("add", "reverse", "swap", "scale weight", "run", "forward")


class Scenarios:
    """One pusher's arrays and scenarios. Its ops go to the default engine, whichever that is at the time."""

    def __init__(self, engine: Engine, seed: str) -> None:
        self._engine, self._random = engine, random.Random(seed)
        self._rng = np.random.default_rng(self._random.getrandbits(64))
        self._weight = td.array(self._draw(_WIDTH))
        graph = td.sym.relu(td.sym.Variable("x") @ td.sym.Variable("weight"))
        self._executor = graph.bind({"x": self._draw(8), "weight": self._weight})
        blanks = {name: np.zeros(20_000, np.float32) for name in "ab"}
        self._model = td.Model(td.sym.Variable("a") + td.sym.Variable("b"), blanks)

    def _draw(self, rows: int) -> np.ndarray:
        return self._rng.integers(-1, 2, (rows, _WIDTH)).astype(np.float32)

    # Ops and runs inside a task or a coroutine

    def in_task(self) -> str | None:
        """A task works on arrays that it holds, with later ops already queued behind it."""
        x, steps, check = self._new_program()
        self._engine.push_async(lambda done: threading.Timer(0.002, done).start(), writes=[x], name="hold")
        task = self._engine.push(partial(self._perform, steps, x), writes=[x, self._weight])
        later = self._queue_behind(x)
        return check("a task", task.result(), later)

    def in_coroutine(self) -> str | None:
        """The same for a coroutine, which also awaits a run."""
        x, steps, check = self._new_program(last="run")

        async def perform() -> np.ndarray:
            self._perform(steps[:-1], x)
            (x[...],) = await self._executor.run_async(x=x)
            return np.array(await x)

        async def main() -> tuple[Any, td.NDArray]:
            async with td.aio.open_scope(engine=self._engine) as scope:
                return scope.push(perform, writes=[x, self._weight]), self._queue_behind(x)

        task, later = trio.run(main)
        return check("a coroutine", task.result(), later)

    def _new_program(self, last: str = "add") -> tuple[td.NDArray, list[str], Callable[..., str | None]]:
        values, weight = self._draw(8), self._draw(_WIDTH)
        x, steps = td.array(values), [*self._random.sample(_STEPS, 3), last]
        self._weight[...] = weight
        for step in steps:
            _step(step, values, weight, lambda data: np.maximum(data @ weight, 0))

        def check(who: str, seen: np.ndarray, later: td.NDArray) -> str | None:
            if not np.array_equal(seen, values):
                return f"{who} did not see its own writes ({', '.join(steps)})"
            if not np.array_equal(later.numpy(), values * 2) or not np.array_equal(x.numpy(), values - 1):
                return (
                    f"the ops of {who} ({', '.join(steps)}) did not take effect where a serial run has them"
                )
            return None

        return x, steps, check

    def _perform(self, steps: Sequence[str], x: td.NDArray) -> np.ndarray:
        for step in steps:
            run = self._executor.forward if step == "forward" else self._executor.run
            _step(step, x, self._weight, lambda data, run=run: run(x=data)[0])  # type: ignore[misc]
        return np.array(x)

    @staticmethod
    def _queue_behind(x: td.NDArray) -> td.NDArray:
        doubled = x * 2
        x -= 1
        return doubled

    # Saving while another thread writes

    def save(self) -> str | None:
        """Save, pickle or copy a model whose parameters are all equal between any two writes."""
        arrays = list(self._model.params.values())

        def increment() -> None:
            for array in arrays:
                for half in np.array_split(array.numpy(), 2):
                    half[...] = (half + 1) % 1000
                    time.sleep(0)

        how = self._random.choice(["saved", "pickled", "copied"])
        with _meanwhile(lambda: self._engine.push(increment, writes=arrays).result()):
            if how == "saved":
                with tempfile.TemporaryDirectory() as folder:
                    self._model.save(path := Path(folder, "model.safetensors"))
                    restored = td.load(path)
            elif how == "pickled":
                restored = pickle.loads(pickle.dumps(self._model))
            else:
                restored = copy.deepcopy(self._model)
        values = np.concatenate([array.numpy() for array in restored.params.values()])
        return None if values.min() == values.max() else f"a model that was {how} during writes is torn"

    # Another thread's engines

    def other_engines(self) -> str | None:
        """Use the default engine while another thread opens and closes blocks, which lend it theirs."""
        is_naive = self._random.random() < 0.5

        def block() -> None:
            with NaiveEngine() if is_naive else ThreadedEngine(1):
                time.sleep(1e-4)

        x = td.array(np.zeros(4))
        with _meanwhile(block):
            for _ in range(5):
                engine = td.engine.get()
                time.sleep(1e-4)
                engine.push(partial(_increment, x), writes=[x])
                x *= 2
        return None if x.tolist() == [62] * 4 else f"ops beside another thread's engines gave {x.tolist()}"


def _increment(x: td.NDArray) -> None:
    x.numpy()[...] += 1


def _step(step: str, x: Any, weight: Any, run: Callable[[Any], Any]) -> None:
    """Do one step of a program, on NumPy's arrays or on Treadle's."""
    if step == "add":
        x += 1
    elif step == "reverse":
        x[...] = x[::-1]
    elif step == "swap":
        x[0, 0], x[1, 1] = x[1, 1], x[0, 0] + 1
    elif step == "scale weight":
        weight *= -1
    else:
        x[...] = run(x)


@contextlib.contextmanager
def _meanwhile(act: Callable[[], object]) -> Iterator[None]:
    """Have another thread do something again and again during the block, and raise its error afterwards."""
    stop, errors = threading.Event(), []

    def repeat() -> None:
        try:
            while not stop.is_set():
                act()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    if errors:
        raise errors[0]
