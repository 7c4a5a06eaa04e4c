"""Elementwise ops with no shapes and no values, and the choice of the kernels that compute them."""

from collections.abc import Sequence

import numpy as np

from treadle.kernels import Kernel, Target, target
from treadle.kernels.arguments.eager import Loop
from treadle.lowering.formula import Instruction, dtype_name, element_cost
from treadle.lowering.strips import STRIP_COST, Inputs, Strips, complex_cost, is_complex

from .board import BOARD
from .leaves import Rolled

# Elements times steps for which a formula of a few steps runs by strips. They have then lost about a third
# of the time that it takes to compile.
_HOT = 6 * 10**7
_NEVER = 2**62
_WORK, _MOST_WORK, _IS_COSTLY = map(Loop.position, ["work", "most_work", "is_costly"])


class Routine:
    """What a statement's form and a window's have in common.

    Attributes:
        loop: The words of a `Loop`. They are replaced, never changed, since another thread may be using them.
        leaves: Each one's dtype, and whether it is a scalar.
        instructions: The ops in order. Values are numbered: the inputs, then each op's result.
        cost: Rough nanoseconds for each element.
        integers: The Python ints that the last op may be given.
        is_copy: Whether it only copies an array.
        is_kept: Whether a statement of this form has been needed again after a window had computed it.
    """

    __slots__ = (
        "_reduced", "_tables", "_target", "_work", "cost", "dtype", "has_complex", "instructions", "integers",
        "is_copy", "is_costly", "is_kept", "leaves", "loop", "names", "steps",
    )  # fmt: skip
    dtype: np.dtype
    integers: range
    is_copy: bool
    is_costly: bool
    leaves: list[tuple[np.dtype, bool]]
    names: dict[str, None]
    steps: int
    record: np.dtype | None = None  # of the leaf that holds all its numbers, if it has one
    _unplanned = 0  # elements for which it does not even look for better kernels

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        """Call this once the attributes that have no value here are set."""
        self.instructions = tuple(instructions)
        complex_ones = [*filter(is_complex, instructions)]
        real = [x for x in instructions if not is_complex(x)] if complex_ones else instructions
        self.has_complex = bool(complex_ones)
        self.cost = element_cost(sum(not is_scalar for _, is_scalar in self.leaves), real, self.dtype)
        self.cost += sum(complex_cost(x[0]) for x in complex_ones)
        self._tables: list[np.ndarray] = []
        self._reduced, self._work, self.is_kept = 0, 0, False
        self._target: Target | None = None
        self.loop = self._loop(None, 0)

    @property
    def name(self) -> str:
        """The name of its tasks."""
        return "+".join(self.names)

    @property
    def inputs(self) -> Inputs:
        """The leaves, as the `rows` kernel takes them."""
        return tuple([(dtype_name(dtype), is_scalar) for dtype, is_scalar in self.leaves])

    @property
    def is_reused(self) -> bool:
        """Whether it is costly, or its results have been seen to have several uses."""
        return bool(self.loop[_IS_COSTLY])

    def _op_by_op(self) -> Strips:
        """Return the way that needs no kernel of its own."""
        raise NotImplementedError

    def _fused(self) -> Kernel | Strips:
        """Return the quickest way."""
        raise NotImplementedError

    def prepare(self) -> None:
        """See that the loop has kernels: its ops' at first, and its own once it is hot or has them."""
        if self._target is target() and self.loop[_WORK] <= self.loop[_MOST_WORK]:
            return
        self._work += int(self.loop[_WORK])
        is_hot = self._work >= self._cold
        if self.has_complex:
            self.loop = self._loop(self._op_by_op(), _NEVER)
        elif self._work < self._unplanned and not is_hot:
            self.loop = self._loop(self._op_by_op(), self._unplanned - self._work)
        else:
            fused = self._fused()
            kernels = fused.kernels if isinstance(fused, Strips) else [fused]
            if is_hot or len(self.instructions) == 1 or all(kernel.is_at_hand for kernel in kernels):
                self.loop = self._loop(fused, _NEVER)
            else:
                self.loop = self._loop(self._op_by_op(), self._cold - self._work)
        self._target = target()

    @property
    def _cold(self) -> int:
        """The elements for which it runs op by op. A long formula takes longer to compile."""
        return _HOT * (8 + len(self.instructions)) // (8 * len(self.instructions))

    def is_hot_in_reductions(self, size: int) -> bool:
        """Count a reduction of so many elements, and return whether those are worth a loop of their own."""
        self._reduced += size
        return self._reduced > self._cold

    def _loop(self, way: Kernel | Strips | None, most_work: int) -> np.ndarray:
        table, cost = 0, self.cost
        if isinstance(way, Strips):
            self._tables.append(words := way.table())
            table, cost = words.ctypes.data, cost + STRIP_COST * len(way.kernels)
            way = Kernel("elementwise", "strips")
        kernels = [] if way is None else [way, Kernel("elementwise", "walk"), Kernel("eager.rolled", "walk")]
        rows, walk, rolled_walk = [each.address for each in kernels] or (0, 0, 0)
        loop = Loop(
            rows=rows, table=table, walk=walk, rolled_walk=rolled_walk, rolled=id(Rolled), board=BOARD,
            work=0, most_work=most_work, picoseconds=int(1000 * cost), dtype=id(self.dtype),
            item=self.dtype.itemsize, steps=self.steps, is_copy=int(self.is_copy),
            is_costly=int(self.is_costly), lowest=self.integers.start, highest=self.integers.stop - 1,
            leaf_count=len(self.leaves),
            items=[-dtype.itemsize if is_scalar else dtype.itemsize for dtype, is_scalar in self.leaves],
        )  # fmt: skip
        return np.array([*loop], np.int64)
