"""Streams: a model's runs with state carried from each to the next."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from treadle.executor.arguments import Named, by_name, check_names
from treadle.executor.array.checks import checked, converted
from treadle.executor.stream.carrying import Zeros, check_types, pair
from treadle.graph import about


class Stream:
    """A model with a state, which each step reads and renews. Make one with `Model.stream`."""

    def __init__(
        self, model: Any, carry: Mapping[str, str] | None, initial: Mapping[str, ArrayLike] | None
    ) -> None:
        self._model, self._types, outputs = model, model.input_types, model.output_names
        self._sources = pair(carry, outputs, model.input_names)
        self._inputs = [name for name in self._types if name not in self._sources]
        self._returned = [index for index in range(len(outputs)) if index not in self._sources.values()]
        given, results = by_name(initial, list(self._sources), {}, "carried input"), model.output_types
        check_names(given, self._sources, "carried input")
        self._initial: dict[str, Any] = {}
        for name, index in self._sources.items():
            taken, result = self._types[name], results[outputs[index]]
            check_types(name, taken, outputs[index], result)
            if name in given:
                with about(f"input {name!r}"):
                    self._initial[name] = np.array(converted(checked(given[name]), taken.dtype), order="C")
            else:
                self._initial[name] = Zeros(model.symbol, name, taken, result)
        self._state: dict[str, np.ndarray] | None = None

    @property
    def state(self) -> dict[str, np.ndarray]:
        """Copies of the carried inputs, by name."""
        return {name: array.copy() for name, array in self._current({}).items()}

    def run(self, inputs: Named[ArrayLike] | ArrayLike = None, /, **named: ArrayLike) -> list[np.ndarray]:
        """Take a step, and return the outputs that are not carried. If it fails, the state is as it was."""
        return self._keep(self._model.run(self._fed(inputs, named)))

    async def run_async(
        self, inputs: Named[ArrayLike] | ArrayLike = None, /, **named: ArrayLike
    ) -> list[np.ndarray]:
        """As `run`, under trio or asyncio. A step that is cancelled leaves the state as it was."""
        return self._keep(await self._model.run_async(self._fed(inputs, named)))

    def reset(self) -> None:
        """Go back to the initial state."""
        self._state = None

    def copy(self) -> "Stream":
        """Return a stream that goes on from the present state, independently of this one."""
        return copy.copy(self)

    def _current(self, given: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if self._state is not None:
            return self._state
        shapes = {name: np.shape(x) for name, x in given.items() if name in self._types}
        return {n: x.array(self._types, shapes) if type(x) is Zeros else x for n, x in self._initial.items()}

    def _fed(self, inputs: Any, named: Mapping[str, ArrayLike]) -> dict[str, Any]:
        if len(self._inputs) == 1 and hasattr(inputs, "__array__"):
            inputs = [inputs]
        given = by_name(inputs, self._inputs, named, "input")
        check_names(given, self._inputs, "input")
        return given | self._current(given)

    def _keep(self, outputs: list[np.ndarray]) -> list[np.ndarray]:
        self._state = {name: outputs[index] for name, index in self._sources.items()}
        return [outputs[index] for index in self._returned]
