"""Optimisers: each step is one engine task that updates all the parameters in place."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import byte_bounds

from treadle import engine as engines
from treadle.engine.lowlevel import Recovery, submit
from treadle.graph import Expression, Graph, TensorType, placeholder, value_of
from treadle.graph.sizes import Regime
from treadle.lowering import Formula, Lowering
from treadle.ops import functions

from .executor import Executor
from .layouts import Layout
from .program.frame import Frames, run_on_any
from .program.program import Program, Sizing


class _Optimizer:
    """Updates the arguments that have gradients, except those given to the forward that they come from."""

    _states = 0  # arrays kept for each parameter

    def __init__(self, executor: Executor) -> None:
        if not isinstance(executor, Executor):
            raise TypeError(f"expected an executor, from bind or simple_bind, got {type(executor).__name__}")
        if not executor.grad_dict:
            raise ValueError("no argument has a gradient: bind with grad_req='write'")
        self._executor = executor
        self._var = engines.Var()  # stands for all the states
        self._steps = 0  # those that have run: one that a bad batch skips does not count
        self._kept: dict[str, list[np.ndarray]] = {}
        self._programs: dict[tuple[str, ...], Sizing] = {}
        self._frames = Frames()

    def _settings(self) -> Mapping[str, float]:
        """Return the numbers for a step that is pushed now."""
        raise NotImplementedError

    @staticmethod
    def _at_step(settings: Mapping[str, float], step: int) -> Mapping[str, float]:
        """Return what `_update` takes, from the settings and the step's number, counted from 1."""
        return settings

    @staticmethod
    def _update(values: Sequence[Expression], settings: Mapping[str, Expression]) -> Sequence[Expression]:
        """Given the weight, its gradient and its states, return the new weight and states, elementwise."""
        raise NotImplementedError

    def step(self) -> None:
        """Push the update and return at once."""
        executor = self._executor
        weights, gradients = executor._arrays, executor.grad_dict
        names = tuple(name for name in gradients if name not in executor._trainer.fed)
        settings = self._settings()
        if names not in self._programs:
            self._programs[names] = self._lower(names, list(self._at_step(settings, 1)))
        sizing = self._programs[names]
        given: dict[Hashable, np.ndarray] = {}
        for name in names:
            arrays = [weights[name]._data, gradients[name]._data, *self._kept.get(name, ())]
            given.update(zip(_keys(name), arrays, strict=False))
        engine = executor._engine or engines.get()

        def update() -> None:
            numbers = self._at_step(settings, self._steps + 1)
            given.update({key: np.array(number, np.float64) for key, number in numbers.items()})
            run_on_any(
                self._frames.run, engine, sizing, tuple(given[slot.origin] for slot in sizing.program.slots)
            )
            self._steps += 1

        writes = (self._var, *{weights[name]._var for name in names})
        reads = tuple(gradients[name]._var for name in names)
        # The states' variable only orders steps: a user could not mend it, so no failure may stay on it.
        submit(
            engine, update, reads, writes, type(self).__name__, writes[:1], Recovery(writes, contains=True)
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an optimiser cannot be copied or pickled; make a new one for the copy of its executor"
        )

    def _lower(self, names: Sequence[str], settings: Sequence[str]) -> Sizing:
        lowering = Lowering()
        weights, gradients = self._executor._arrays, self._executor.grad_dict
        for name, *others in _tied({name: weights[name]._data for name in names}):
            data, gradient = weights[name]._data, gradients[name]._data
            if not data.flags.writeable:
                raise ValueError(f"argument {name!r} has a gradient, but its array is read-only")
            wide = np.promote_types(data.dtype, np.float32)
            kept = self._kept.setdefault(name, [np.zeros(data.shape, wide) for _ in range(self._states)])
            views = [
                lowering.input(key, *Layout.of(a))
                for key, a in zip(_keys(name), [data, gradient, *kept], strict=False)
            ]
            views += [lowering.input(_keys(other)[1], *Layout.of(gradients[other]._data)) for other in others]
            views += [lowering.input(key, TensorType(np.dtype(np.float64), ()), ()) for key in settings]
            symbols = [placeholder(str(i), view.shape, view.dtype) for i, view in enumerate(views)]
            operands = [symbol.astype(wide) for symbol in symbols]
            named = dict(zip(settings, operands[-len(settings) :], strict=True))
            weight, total, *states = operands[: 2 + self._states]
            total = sum(operands[2 + self._states : -len(settings)], total)
            results = [value_of(result) for result in self._update([weight, total, *states], named)]
            known = {value_of(symbol): view for symbol, view in zip(symbols, views, strict=True)}
            formula, numbers = Formula.of_nodes(lowering, Graph(results).nodes, known)  # type: ignore[misc]
            goals = [views[0], *views[2 : 2 + self._states]]
            formula.run(
                lowering, [(numbers[value], goal) for value, goal in zip(results, goals, strict=True)]
            )
        return Program(lowering.steps, [], Regime([])).sized_within()


def _tied(weights: Mapping[str, np.ndarray]) -> list[list[str]]:
    """Group the names that are bound to one array: it gets one update, from the sum of their gradients."""
    groups: dict[tuple[Any, ...], list[str]] = {}
    for name, data in weights.items():
        groups.setdefault((byte_bounds(data), data.shape, data.strides, data.dtype), []).append(name)
    reaching: list[tuple[int, str]] = []  # the arrays that end after the current one starts
    for (start, end), name in sorted((key[0], names[0]) for key, names in groups.items()):
        reaching = [(stop, other) for stop, other in reaching if stop > start]
        for _, other in reaching:
            if np.shares_memory(weights[name], weights[other]):
                raise ValueError(
                    f"arguments {other!r} and {name!r} are different views of the same memory, so their "
                    "updates would collide: bind one variable, and take the view in the graph"
                )
        reaching.append((end, name))
    return list(groups.values())


def _keys(name: str) -> list[tuple[str, int]]:
    return [(name, position) for position in range(4)]


def _checked(what: str, number: float, below: float = np.inf) -> float:
    if not hasattr(number, "__float__"):
        raise TypeError(f"expected a number for {what}, got {number!r}")
    if not 0 <= float(number) < below:
        raise ValueError(f"expected {what} to be at least 0 and below {below}, got {number}")
    return float(number)


class SGD(_Optimizer):
    """Gradient descent: `v = momentum * v + gradient + weight_decay * w`, then `w -= lr * v`.

    `lr`, `momentum` and `weight_decay` are attributes that may be changed between steps.
    """

    _states = 1

    def __init__(
        self, executor: Executor, lr: float = 0.1, momentum: float = 0.0, weight_decay: float = 0.0
    ) -> None:
        super().__init__(executor)
        self.lr, self.momentum, self.weight_decay = lr, momentum, weight_decay
        self._settings()

    def _settings(self) -> Mapping[str, float]:
        return {name: _checked(name, getattr(self, name)) for name in ("lr", "momentum", "weight_decay")}

    @staticmethod
    def _update(values: Sequence[Expression], settings: Mapping[str, Expression]) -> Sequence[Expression]:
        weight, gradient, velocity = values
        velocity = _flushed(settings["momentum"] * velocity + (gradient + settings["weight_decay"] * weight))
        return weight - settings["lr"] * velocity, velocity


def _flushed(state: Expression) -> Expression:
    """Make a state that has decayed to almost nothing zero, before it turns subnormal and slow."""
    return functions.where(abs(state) < 1e4 * float(np.finfo(state.dtype).tiny), 0, state)


class Adam(_Optimizer):
    """Adam, with `weight_decay * w` added to the gradient. Its settings are attributes, as SGD's are."""

    _states = 2

    def __init__(
        self,
        executor: Executor,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(executor)
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        self._settings()

    def _settings(self) -> Mapping[str, float]:
        if np.shape(self.betas) != (2,):
            raise TypeError(f"expected a pair of numbers for betas, got {self.betas!r}")
        first, second = (_checked("each of betas", beta, 1) for beta in self.betas)
        return {
            "lr": _checked("lr", self.lr),
            "first": first,
            "second": second,
            "eps": _checked("eps", self.eps),
            "weight_decay": _checked("weight_decay", self.weight_decay),
        }

    @staticmethod
    def _at_step(settings: Mapping[str, float], step: int) -> Mapping[str, float]:
        first, second = settings["first"], settings["second"]
        return {
            "rate": settings["lr"] / (1 - first**step),
            "unbias": 1 / (1 - second**step),
            "first": 1 - first,
            "second": 1 - second,
            "eps": settings["eps"],
            "weight_decay": settings["weight_decay"],
        }

    @staticmethod
    def _update(values: Sequence[Expression], settings: Mapping[str, Expression]) -> Sequence[Expression]:
        weight, gradient, mean, square = values
        gradient = gradient + settings["weight_decay"] * weight
        mean = _flushed(mean + settings["first"] * (gradient - mean))
        square = _flushed(square + settings["second"] * (gradient * gradient - square))
        spread = functions.sqrt(square * settings["unbias"]) + settings["eps"]
        return weight - settings["rate"] * mean / spread, mean, square
