"""Optimisers: each step is one engine task that updates all the parameters in place."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from treadle import engine as engines
from treadle.engine.lowlevel import Recovery, Vars, call, submit
from treadle.graph import Expression, about
from treadle.ops import functions

from .arguments import check_names
from .executor import Executor
from .program.frame import Frames, run_on_any
from .program.program import Sizing
from .train.update import Parameter, lower_update, state_dtype, tied

Groups = Iterable[Mapping[str, Any]]
_Settings = Mapping[str, Any]  # by the names of the optimiser's attributes


class _Step(NamedTuple):
    """What steps have in common, for as long as the groups and the gradients' arrays stay."""

    key: object
    gradients: Sequence[object]  # which keeps their ids from being reused
    run: Callable[..., None]
    sizing: Sizing
    slots: Sequence[np.ndarray | None]  # None stands for the settings
    reads: Vars
    writes: Vars
    weights: Mapping[str, np.ndarray]


class _Optimizer:
    """Updates the arguments that have gradients, except those given to the forward that they come from."""

    _states: tuple[str, ...] = ()  # the arrays kept for each parameter
    _options: tuple[str, ...] = ()  # the attributes that a group may override

    def __init__(self, executor: Executor, clip_norm: float | None, groups: Groups) -> None:
        if not isinstance(executor, Executor):
            raise TypeError(f"expected an executor, from bind or simple_bind, got {type(executor).__name__}")
        if not executor.grad_dict:
            raise ValueError("no argument has a gradient: bind with grad_req='write'")
        self._executor = executor
        self.clip_norm, self.groups = clip_norm, [_copied(group) for group in groups]
        self._var = engines.Var()  # stands for all the states
        self._steps = 0  # those that have run: one that a bad batch skips does not count
        self._kept: dict[str, list[np.ndarray]] = {}
        self._programs: dict[object, Sizing] = {}
        self._last: _Step | None = None
        self._frames = Frames()
        self._settings()
        self._group_numbers()

    @staticmethod
    def _numbers(settings: _Settings, step: int) -> Mapping[str, float]:
        """Return what `_update` takes, from the settings and the step's number, counted from 1."""
        return settings

    @staticmethod
    def _update(values: Sequence[Expression], numbers: Mapping[str, Expression]) -> Sequence[Expression]:
        """Given the weight, its gradient and its states, return the new weight and states, elementwise."""
        raise NotImplementedError

    def _settings(self) -> tuple[float | None, list[_Settings]]:
        """Return `clip_norm` as it is now, and the settings: the optimiser's own, then each group's."""
        own = {name: _checked(name, getattr(self, name)) for name in self._options}
        settings: list[_Settings] = [own]
        for number, group in enumerate(self.groups):
            with about(f"group {number}"):
                check_names(group, ("params", *self._options), "setting")
                settings.append(own | {name: _checked(name, group[name]) for name in own if name in group})
        return _checked("clip_norm", self.clip_norm), settings

    def _group_numbers(self) -> dict[str, int]:
        """Return the place in the settings of each parameter that a group names."""
        numbers: dict[str, int] = {}
        for number, group in enumerate(self.groups, 1):
            for name in group["params"]:
                if name not in self._executor._trainer.gradients:
                    raise ValueError(f"group {number - 1} has {name!r}, which is no argument with a gradient")
                if numbers.setdefault(name, number) != number:
                    raise ValueError(f"argument {name!r} is in groups {numbers[name] - 1} and {number - 1}")
        return numbers

    def step(self) -> None:
        """Push the update and return at once."""
        trainer, (clip_norm, settings) = self._executor._trainer, self._settings()
        key = clip_norm is None, self._group_numbers(), trainer.fed, [*map(id, trainer.gradients.values())]
        if (last := self._last) is None or last.key != key:
            self._last = last = self._prepared(key, settings[0])
        _check_writable(last.weights)
        engine = self._executor._engine or engines.get()

        def update() -> None:
            numbers = [n for each in settings for n in self._numbers(each, self._steps + 1).values()]
            given = np.array([clip_norm or 0.0, *numbers])
            last.run(engine, last.sizing, tuple([given if x is None else x for x in last.slots]))
            self._steps += 1

        # The states' variable only orders steps: a user could not mend it, so no failure may stay on it.
        writes, name = last.writes, type(self).__name__
        submit(engine, update, last.reads, writes, name, writes[:1], Recovery(writes, contains=True))

    def _prepared(self, key: tuple[Any, ...], settings: _Settings) -> _Step:
        (never_clips, group_of, fed, _), weights = key, self._executor._arrays
        gradients = self._executor._trainer.gradients
        groups = {name: group_of.get(name, 0) for name in gradients if name not in fed}
        data = {name: weights[name]._data for name in groups}
        shared = tied(data)
        parameters = [self._parameter(names, groups) for names in shared]
        if (kind := (never_clips, *groups.items())) not in self._programs:
            wanted = list(self._numbers(settings, 1))
            self._programs[kind] = lower_update(parameters, self._update, wanted, not never_clips)
        sizing, arrays = self._programs[kind], [array for each in parameters for array in each.arrays]
        run = self._frames.run
        return _Step(
            key=key,
            gradients=[*gradients.values()],
            run=run if all(x.flags.aligned for x in arrays) else functools.partial(run_on_any, run),
            sizing=sizing,
            slots=[arrays[slot.origin - 1] if slot.origin else None for slot in sizing.program.slots],
            reads=tuple([gradients[name]._var for name in groups]),
            writes=(self._var, *{weights[name]._var for name in groups}),
            weights={names[0]: data[names[0]] for names in shared},
        )

    def _parameter(self, names: Sequence[str], groups: Mapping[str, int]) -> Parameter:
        """Return the array that is bound to these names. Its states go by the first."""
        name, gradients = names[0], self._executor._trainer.gradients
        data = self._executor._arrays[name]._data
        _check_writable({name: data})
        for other in names[1:]:
            if groups[other] != groups[name]:
                raise ValueError(f"arguments {name!r} and {other!r} are one array, but not in one group")
        if name not in self._kept:
            self._kept[name] = [np.zeros(data.shape, state_dtype(data)) for _ in self._states]
        return Parameter(data, [gradients[each]._data for each in names], self._kept[name], groups[name])

    # Saving

    def _holders(self) -> dict[str, dict[str, Any]]:
        """Return the dicts that hold settings, by the prefix of their keys in a state."""
        return {"": vars(self)} | {f"groups.{number}.": group for number, group in enumerate(self.groups)}

    def state_dict(self) -> dict[str, np.ndarray]:
        """Wait for the steps pushed so far, and return copies of their count, the settings and the states."""
        self._settings()
        state = {
            prefix + name: np.array(holder[name], np.float64)
            for prefix, holder in self._holders().items()
            for name in (*self._options, "clip_norm")
            if holder.get(name) is not None
        }

        def read() -> None:
            state["step"] = np.array(self._steps, np.int64)
            for name, arrays in self._kept.items():
                state.update({f"{k}.{name}": a.copy() for k, a in zip(self._states, arrays, strict=True)})

        call(self._executor._engine or engines.get(), read, (self._var,), (), "state_dict")
        return state

    def load_state_dict(self, state: Mapping[str, ArrayLike]) -> None:
        """Go on from a `state_dict` of an optimiser of this kind. If any part is refused, nothing changes."""
        rest = {key: np.asarray(state[key]) for key in state}
        weights = {name: self._executor._arrays[name]._data for name in self._executor.grad_dict}
        names = [name for name in weights if any(f"{kind}.{name}" in rest for kind in self._states)]
        kept = {name: [_taken(rest, f"{k}.{name}", weights[name]) for k in self._states] for name in names}
        if missing := [key for key in ("step", *self._options) if key not in rest]:
            raise ValueError(f"expected the state of {type(self).__name__}, but it lacks {missing[0]!r}")
        if (steps := rest.pop("step")).shape or steps.dtype.kind not in "iu" or steps < 0:
            raise ValueError(f"expected a count for 'step', got {steps!r}")
        settings = {
            prefix: {
                n: _checked(n, rest.pop(prefix + n).tolist()) for n in self._options if prefix + n in rest
            }
            for prefix in self._holders()
        }
        settings[""]["clip_norm"] = _checked("clip_norm", rest.pop("clip_norm", np.array(None)).tolist())
        if rest:
            raise ValueError(f"the state has {next(iter(rest))!r}, but this optimiser has no place for it")

        def replace() -> None:
            self._kept, self._steps, self._last = kept, int(steps), None

        call(self._executor._engine or engines.get(), replace, (), (self._var,), "load_state_dict")
        for prefix, holder in self._holders().items():
            for name in self._options:
                holder.pop(name, None)
            holder.update(settings[prefix])

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an optimiser cannot be copied or pickled; make a new one for the copy of its executor, and give "
            "that this one's state_dict()"
        )


def _check_writable(weights: Mapping[str, np.ndarray]) -> None:
    for name, data in weights.items():
        if not data.flags.writeable:
            raise ValueError(f"argument {name!r} has a gradient, but its array is read-only")


def _copied(group: Mapping[str, Any]) -> dict[str, Any]:
    names = group.get("params") if isinstance(group, Mapping) else None
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise TypeError(f"expected each group to be a dict with a list of names for 'params', got {group!r}")
    return {**group, "params": list(names)}


def _taken(state: dict[str, np.ndarray], key: str, weight: np.ndarray) -> np.ndarray:
    """Remove one of a weight's states from a saved state, and return a copy of it."""
    if key not in state:
        raise ValueError(f"the state lacks {key!r}")
    if (array := state.pop(key)).shape != weight.shape or array.dtype.kind != "f":
        raise ValueError(
            f"expected floats of shape {weight.shape} for {key!r}, got {array.dtype} {array.shape}"
        )
    return array.astype(state_dtype(weight), order="C")


def _checked(name: str, value: Any) -> Any:
    """Return a setting as Python floats."""
    if name == "betas":
        if np.shape(value) != (2,):
            raise TypeError(f"expected a pair of numbers for betas, got {value!r}")
        return tuple([_number("each of betas", beta, 1) for beta in value])
    return None if name == "clip_norm" and value is None else _number(name, value)


def _number(what: str, number: float, below: float = np.inf) -> float:
    if not hasattr(number, "__float__"):
        raise TypeError(f"expected a number for {what}, got {number!r}")
    if not 0 <= float(number) < below:
        raise ValueError(f"expected {what} to be at least 0 and below {below}, got {number}")
    return float(number)


def _flushed(state: Expression) -> Expression:
    """Make a state that has decayed to almost nothing zero, before it turns subnormal and slow."""
    return functions.where(abs(state) < 1e4 * float(np.finfo(state.dtype).tiny), 0, state)


class SGD(_Optimizer):
    """Gradient descent: `v = momentum * v + gradient + weight_decay * w`, then `w -= lr * v`.

    Each setting is an attribute, which may be changed between steps.

    Attributes:
        lr: The learning rate.
        momentum: The share of the velocity that a step keeps.
        weight_decay: The share of the weights that is added to the gradient.
        clip_norm: If set, the gradients are first scaled down so that their joint norm is at most this.
        groups: Dicts, each with the names of some arguments under "params", and settings for those alone.
    """

    _states, _options = ("velocity",), ("lr", "momentum", "weight_decay")

    def __init__(
        self,
        executor: Executor,
        lr: float = 0.1,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        *,
        clip_norm: float | None = None,
        groups: Groups = (),
    ) -> None:
        self.lr, self.momentum, self.weight_decay = lr, momentum, weight_decay
        super().__init__(executor, clip_norm, groups)

    @staticmethod
    def _update(values: Sequence[Expression], numbers: Mapping[str, Expression]) -> Sequence[Expression]:
        weight, gradient, velocity = values
        velocity = _flushed(numbers["momentum"] * velocity + (gradient + numbers["weight_decay"] * weight))
        return weight - numbers["lr"] * velocity, velocity


class Adam(_Optimizer):
    """Adam, with `weight_decay * w` added to the gradient.

    Each setting is an attribute, which may be changed between steps.

    Attributes:
        lr: The learning rate.
        betas: The shares of the gradient's running mean and mean square that a step keeps.
        eps: What is added to the root of the mean square, before dividing by it.
        weight_decay: How strongly the weights are pulled towards 0.
        clip_norm: As in `SGD`.
        groups: As in `SGD`.
    """

    _states, _options = ("mean", "square"), ("lr", "betas", "eps", "weight_decay")

    def __init__(
        self,
        executor: Executor,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        clip_norm: float | None = None,
        groups: Groups = (),
    ) -> None:
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        super().__init__(executor, clip_norm, groups)

    @staticmethod
    def _numbers(settings: _Settings, step: int) -> Mapping[str, float]:
        first, second = settings["betas"]
        return {
            "rate": settings["lr"] / (1 - first**step),
            "unbias": 1 / (1 - second**step),
            "first": 1 - first,
            "second": 1 - second,
            "eps": settings["eps"],
            "weight_decay": settings["weight_decay"],
            "shrink": 1 - settings["lr"] * settings["weight_decay"],
        }

    @staticmethod
    def _update(values: Sequence[Expression], numbers: Mapping[str, Expression]) -> Sequence[Expression]:
        weight, gradient, *moments = values
        return _adam([weight, gradient + numbers["weight_decay"] * weight, *moments], numbers)


class AdamW(Adam):
    """Adam in which the decay bypasses the moments: each step first does `w *= 1 - lr * weight_decay`."""

    def __init__(
        self,
        executor: Executor,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        clip_norm: float | None = None,
        groups: Groups = (),
    ) -> None:
        super().__init__(executor, lr, betas, eps, weight_decay, clip_norm=clip_norm, groups=groups)

    @staticmethod
    def _update(values: Sequence[Expression], numbers: Mapping[str, Expression]) -> Sequence[Expression]:
        return _adam([values[0] * numbers["shrink"], *values[1:]], numbers)


def _adam(values: Sequence[Expression], numbers: Mapping[str, Expression]) -> Sequence[Expression]:
    weight, gradient, mean, square = values
    mean = _flushed(mean + numbers["first"] * (gradient - mean))
    square = _flushed(square + numbers["second"] * (gradient * gradient - square))
    spread = functions.sqrt(square * numbers["unbias"]) + numbers["eps"]
    return weight - numbers["rate"] * mean / spread, mean, square
