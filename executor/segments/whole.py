"""An executor's runs of a graph that is cut."""

from collections.abc import Mapping

import numpy as np

from treadle.engine import Engine

from ..plan import Cut
from ..random import next_key
from ..train.trainer import Gradients
from .parts import Parts
from .run import Run, TrainingRun


class CutRun:
    """A run that has been asked for. Its random numbers are settled now, and the rest in its task."""

    def __init__(self, parts: Parts, plan: Cut, fed: Mapping[str, np.ndarray]) -> None:
        self._parts, self._plan, self._key = parts, plan, next_key()
        self._order, arrays = parts.whole.order(plan), parts.binding.arrays
        self._fed = {**{name: arrays[name]._data for name in parts.binding.data}, **fed}

    def _inputs(self) -> dict[str, np.ndarray]:
        """Return the arrays to feed. Each is an object of its own, since a gradient belongs to the object."""
        bound = {
            n: x for n, x in self._parts.stable.items() if not x.flags.aligned and n not in self._plan.mutated
        }
        return {name: x.view() if x.flags.aligned else x.copy() for name, x in (bound | self._fed).items()}

    def outputs(self, engine: Engine) -> list[np.ndarray]:
        """Run for inference."""
        outputs = self._order.run(Run(engine, self._key, fed := self._inputs()), fed)
        return [x if is_new else x.copy() for x, is_new in zip(outputs, self._order.is_new, strict=True)]

    def forward(self, engine: Engine) -> tuple[list[np.ndarray], Gradients]:
        """Run for training, and also return the backward pass. An error changes no state."""
        fed = self._inputs()
        arrays = self._parts.stable | fed
        states = [(arrays[name], arrays[name].copy()) for name in self._plan.mutated]
        run = TrainingRun(
            engine, self._key, fed, {name: arrays[name] for name in self._parts.binding.requests}
        )
        try:
            run.outputs = self._order.run(run, fed)
        except Exception:
            for state, before in states:
                if state.flags.writeable:
                    np.copyto(state, before)
            raise
        return [x.copy() for x in run.outputs], run.backward
