"""Pushing training passes: the gradients' arrays, and what a backward pass may rely on."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from treadle.engine import Engine, Var
from treadle.engine.lowlevel import Recovery, Vars, call, last_write, submit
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


@dataclass
class _Tape:
    """What the last training forward has left for a backward pass.

    Attributes:
        backward: Runs it, from the outputs' gradients, into the arguments', told whether it has run before.
        sources: Each input's variable, and its last write at the time.
        needed: The inputs that it reads.
    """

    backward: Callable[[Engine, Sequence[np.ndarray], Mapping[str, np.ndarray], bool], None]
    outputs: Sequence[tuple[Shape, np.dtype]]
    gradient_shapes: Mapping[str, Shape]
    sources: Mapping[str, tuple[Var, int]]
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

        shapes = sizing.values.of(plan.gradient_shapes)
        tape = _Tape(backward, sizing.outputs, shapes, sources, plan.needed, plan.repeatable, frozenset(fed))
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
            backward, types, shapes, sources, sources, not binding.graph.mutated, frozenset(fed)
        )
        return outputs

    def _sources(self, fed: Mapping[str, object], mutated: Collection[str]) -> dict[str, tuple[Var, int]]:
        inputs = {**self._binding.arrays, **fed}
        shared = {
            name: x._var for name, x in inputs.items() if isinstance(x, NDArray) and name not in mutated
        }
        return {name: (var, last_write(var)) for name, var in shared.items()}

    def backward(self, engine: Engine, out_grads: OutputGradients) -> None:
        """Push a backward pass."""
        tape, requests = self._tape, self._binding.requests
        if not requests:
            raise RuntimeError("no argument has a gradient: bind with grad_req='write' or 'add'")
        if tape is None:
            raise RuntimeError("backward needs a training forward first: call forward(is_train=True)")
        reads, heads = self._unchanged(tape), self._heads(tape.outputs, out_grads)
        reads.update(head._var for head in heads)
        self.fed = tape.fed
        for name, shape in tape.gradient_shapes.items():
            if self.gradients[name].shape != shape:  # the forward was given another shape for it
                self.gradients[name] = zeros(shape, self.gradients[name].dtype)
        given = [head._data for head in heads]
        goals = {name: gradient._data for name, gradient in self.gradients.items()}
        work = functools.partial(tape.backward, engine, given, goals, tape.used)
        writes = (self._activations, *[gradient._var for gradient in self.gradients.values()])
        replaced = tuple(self.gradients[name]._var for name in requests if requests[name] == "write")
        totals = tuple(self.gradients[name]._var for name in requests if requests[name] == "add")
        submit(engine, work, tuple(reads), writes, "backward", replaced, Recovery(totals, contains=True))
        tape.used = True

    def _unchanged(self, tape: _Tape) -> set[Var]:
        """Return the inputs' variables that the pass reads, which must be as the forward pass saw them."""
        if tape.used and not tape.repeatable:
            raise RuntimeError("this graph updates a state, so each backward needs its own training forward")
        needed = {name: seen for name, seen in tape.sources.items() if tape.used or name in tape.needed}
        for name, (var, seen) in needed.items():
            if last_write(var) != seen:
                raise RuntimeError(
                    f"argument {name!r} was changed after the training forward, and backward needs the "
                    "values that it had; call forward(is_train=True) again"
                )
        return {var for var, _ in needed.values()}

    def _heads(self, outputs: Sequence[tuple[Shape, np.dtype]], out_grads: Any) -> list[NDArray]:
        """Return a new, C-ordered array with the gradient of each output."""
        names = self._binding.graph.list_outputs()
        if isinstance(out_grads, Mapping):
            check_names(out_grads, names, "output")
            out_grads = [out_grads.get(name, 0) for name in names]
        elif not isinstance(out_grads, list | tuple):
            out_grads = [None] * len(names) if out_grads is None else [out_grads]
        by_name(out_grads, names, {}, "head gradient")
        heads = []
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
