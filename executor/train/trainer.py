"""Pushing training passes: the gradients' arrays, and what a backward pass may rely on."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from treadle.engine import Engine, Var
from treadle.engine.lowlevel import Recovery, Vars, call, last_writes, submit
from treadle.graph import Shape, about, as_dtype

from ..arguments import by_name, check_names
from ..array.checks import checked, converted
from ..array.ndarray import NDArray, zeros
from ..plan import Binding, Cut
from ..program.frame import Frame
from ..program.program import Sizing
from .plan import TrainingPlan

# The gradient of each output, by name or in order, or one alone. None stands for ones.
OutputGradients = Mapping[str, ArrayLike | None] | Sequence[ArrayLike | None] | ArrayLike | None
Gradients = Callable[[Sequence[np.ndarray], bool], Mapping[str, np.ndarray]]  # of the arguments, from those


class _Sources(NamedTuple):
    """Some inputs' variables by name, and the last write to each at the time of a forward."""

    variables: Mapping[str, Var]
    writes: Sequence[int]


@dataclass
class _Tape:
    """What the last training forward has left for a backward pass.

    Attributes:
        backward: Runs it, from the outputs' gradients, into the arguments', told whether it has run before.
        sources: The inputs that are NDArrays.
        needed: The inputs that it reads.
    """

    backward: Callable[[Engine, Sequence[np.ndarray], Mapping[str, np.ndarray], bool], None]
    outputs: Sequence[tuple[Shape, np.dtype]]
    gradient_shapes: Mapping[str, Shape]
    sources: _Sources
    needed: Collection[str]
    repeatable: bool
    fed: frozenset[str]
    used: bool = False


class Trainer:
    """An executor's side of training."""

    def __init__(self, binding: Binding) -> None:
        self._binding = binding
        self.gradients = {
            name: zeros(binding.arrays[name].shape, binding.arrays[name].dtype) for name in binding.requests
        }
        # The inputs that were given to the forward behind the gradients. Theirs may have other shapes.
        self.fed: frozenset[str] = frozenset()
        self.frame, self._activations = Frame(), Var()  # the variable stands for the frame
        self._tape: _Tape | None = None

    def forward(
        self,
        engine: Engine,
        plan: TrainingPlan,
        sizing: Sizing,
        arrays: list[Any],
        outputs: Sequence[NDArray],
        reads: Vars,
        states: Vars,
        fed: Mapping[str, NDArray | np.ndarray],
    ) -> None:
        """Push a training forward."""
        sources, frame = self._sources(fed, plan.mutated), self.frame

        def backward(engine: Engine, *gradients: Any) -> None:
            plan.backward(engine, frame, sizing, arrays, *gradients)

        shapes = plan.gradient_shapes | sizing.values.of(plan.open_gradient_shapes)
        types = sizing.outputs[: len(outputs)]
        tape = _Tape(backward, types, shapes, sources, plan.needed, plan.repeatable, frozenset(fed))
        own = (self._activations,)
        work = functools.partial(
            plan.forward, engine, self.frame, sizing, arrays, [output._data for output in outputs]
        )
        writes = (*states, *[output._var for output in outputs], *own)
        submit(engine, work, reads, writes, "forward", own, Recovery(states, contains=True, rolls_back=True))
        self._tape = tape

    def forward_cut(
        self,
        engine: Engine,
        plan: Cut,
        work: Callable[[Engine], tuple[list[np.ndarray], Gradients]],
        reads: Vars,
        states: Vars,
        fed: Mapping[str, NDArray | np.ndarray],
    ) -> list[np.ndarray]:
        """Run the training forward of a graph that is cut, and return its outputs."""
        binding, sources = self._binding, self._sources(fed, plan.mutated)
        self._tape = None

        def attempt() -> tuple[list[np.ndarray], Gradients] | Exception:
            try:
                return work(engine)
            except Exception as error:  # the states are as they were, so they must not fail with the task
                return error

        if isinstance(outcome := call(engine, attempt, reads, states, "forward"), Exception):
            raise outcome
        outputs, gradients = outcome

        def backward(
            _: Engine, heads: Sequence[np.ndarray], goals: Mapping[str, np.ndarray], again: bool
        ) -> None:
            for name, gradient in gradients(heads, again).items():
                np.copyto(
                    goals[name], goals[name] + gradient if binding.requests[name] == "add" else gradient
                )

        types = [(x.shape, x.dtype) for x in outputs]
        shapes = {name: fed.get(name, binding.arrays[name]).shape for name in binding.requests}
        self._tape = _Tape(
            backward, types, shapes, sources, sources.variables, not binding.graph.mutated, frozenset(fed)
        )
        return outputs

    def _sources(self, fed: Mapping[str, object], mutated: Collection[str]) -> _Sources:
        inputs = {**self._binding.arrays, **fed}
        shared = {
            name: x._var for name, x in inputs.items() if isinstance(x, NDArray) and name not in mutated
        }
        return _Sources(shared, last_writes(shared.values()))

    def backward(self, engine: Engine, out_grads: OutputGradients) -> None:
        """Push a backward pass."""
        tape, requests = self._tape, self._binding.requests
        if not requests:
            raise RuntimeError("no argument has a gradient: bind with grad_req='write' or 'add'")
        if tape is None:
            raise RuntimeError("backward needs a training forward first: call forward(is_train=True)")
        reads, heads = self._unchanged(tape), self._heads(tape.outputs, out_grads)
        reads.update(head._var for head in heads if type(head) is NDArray)
        self.fed = tape.fed
        goals, replaced, totals = {}, list[Var](), list[Var]()
        for name, shape in tape.gradient_shapes.items():
            if (goal := self.gradients[name]._data).shape != shape:  # the forward was given another shape
                self.gradients[name] = zeros(shape, goal.dtype)
                goal = self.gradients[name]._data
            goals[name] = goal
            (replaced if requests[name] == "write" else totals).append(self.gradients[name]._var)
        given = [head._data if isinstance(head, NDArray) else head for head in heads]
        work = functools.partial(tape.backward, engine, given, goals, tape.used)
        writes, recovery = (self._activations, *replaced, *totals), Recovery(tuple(totals), contains=True)
        submit(engine, work, tuple(reads), writes, "backward", tuple(replaced), recovery)
        tape.used = True

    def _unchanged(self, tape: _Tape) -> set[Var]:
        """Return the inputs' variables that the pass reads, which must be as the forward pass saw them."""
        if tape.used and not tape.repeatable:
            raise RuntimeError("this graph updates a state, so each backward needs its own training forward")
        variables, writes = tape.sources
        needed = {name: var for name, var in variables.items() if tape.used or name in tape.needed}
        for name, seen, now in zip(variables, writes, last_writes(variables.values()), strict=True):
            if now != seen and name in needed:
                raise RuntimeError(
                    f"argument {name!r} was changed after the training forward, and backward needs the "
                    "values that it had; call forward(is_train=True) again"
                )
        return set(needed.values())

    def _heads(self, outputs: Sequence[tuple[Shape, np.dtype]], out_grads: Any) -> list[NDArray | np.ndarray]:
        """Return a new, C-ordered array with the gradient of each output."""
        if out_grads is None:
            return [np.ones(*output) for output in outputs]
        names = self._binding.graph.list_outputs()
        if isinstance(out_grads, Mapping):
            check_names(out_grads, names, "output")
            out_grads = [out_grads.get(name, 0) for name in names]
        elif not isinstance(out_grads, list | tuple):
            out_grads = [out_grads]
        by_name(out_grads, names, {}, "head gradient")
        heads: list[NDArray | np.ndarray] = []
        for name, given, (shape, dtype) in zip(names, out_grads, outputs, strict=False):
            with about(f"the gradient of output {name!r}"):
                if given is None or isinstance(given, int | float | np.number):
                    given = np.full(shape, 1 if given is None else given, dtype)
                if isinstance(given, NDArray):
                    as_dtype(given.dtype)  # refuses complex numbers
                    head = (given if given.dtype == dtype else given.astype(dtype)).copy()
                else:
                    head = NDArray(np.array(converted(checked(given), dtype), order="C"))
                if head.shape != shape:
                    raise ValueError(f"expected shape {shape}, got {head.shape}")
            heads.append(head)
        return heads
