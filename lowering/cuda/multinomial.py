"""multinomial: a tree of float64 sums for each row, and a walk down it for each draw, as on the CPU.

One block builds a row's tree. Without replacement it then draws in rounds: every thread draws from the same
tree, repeats of an earlier thread's pick are dropped, and the rest leave the tree. Rejecting repeats gives
exactly the distribution of drawing one at a time.

A bad row has a total that is zero or NaN. The kernel leaves it a scale of 0, and `check_weights` raises the
error on the host, so nothing ever asserts on the device.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from treadle.graph import Shape
from treadle.graph.sizes import current
from treadle.kernels.arguments.tree_layout import FAN
from treadle.kernels.cpu.multinomial import LARGEST, SMALLEST, next_scale, widened
from treadle.kernels.cpu.philox import fractions, philox
from treadle.kernels.cuda.memory import Window
from treadle.kernels.cuda.runtime import gpu
from treadle.kernels.cuda.writer import Array, Writer, kernel
from treadle.kernels.dsl.simd import Vec, constant, where

from ..layout import ceil_div
from ..lowering import Lowering
from ..steps import Place
from ..view import View
from .launch import Argument, RunTimeArguments, launch
from .operands import smaller
from .transfers import device_empty, device_result, to_device, to_host

_Explain = Callable[[np.ndarray], None]  # raises what is wrong with the weights

_BITS = FAN.bit_length() - 1
_ALONE = 4  # leaves or draws for each thread that a row's own block takes on, before the whole device helps


def _long(number: int) -> Vec:
    return constant(number, "int64")


class _Tree:
    """One row inside a kernel. Level 0 holds the sums of its leaves, and the last level its total."""

    def __init__(self, w: Writer, dtype: str, depletes: bool) -> None:
        self._w, self._weights, self._sums = w, w.pointer(dtype), w.pointer("float64")
        self.rows, self._row_step, self._step, self._size, self._nodes, self.depth = (
            w.word("int64") for _ in range(6)
        )
        self.taken = w.pointer("uint16") if depletes else None  # a bit for each weight, by leaf
        self.leaves = self.count(_long(0))
        self.scale = w.variable(1, "float64")

    def open(self, row: Vec) -> None:
        """Say which row this thread works on."""
        self.row, self._root = row, (row + 1) * self._nodes - 1

    def count(self, level: Vec) -> Vec:
        """Return the number of sums in a level."""
        return ((self._size - 1) >> ((level + 1) * _BITS)) + 1

    def bottom(self) -> Vec:
        """Return where level 0 starts. Each level starts where the one below it ends."""
        return self.row * self._nodes

    def total(self) -> Vec:
        return self._sums[self._root]

    def _leaf(self, leaf: Vec) -> Callable[[Vec], Vec]:
        taken = self.taken[self.row * self.leaves + leaf] if self.taken else None

        def weight(lane: Vec) -> Vec:
            index = leaf * FAN + lane
            present = index < self._size
            if taken is not None:
                present = present & (((taken >> lane) & 1) == 0)
            raw = self._weights[self.row * self._row_step + smaller(index, self._size - 1) * self._step]
            return where(present, widened(raw, self.scale), 0.0)

        return weight

    def _children(self, start: Vec, count: Vec, parent: Vec) -> Callable[[Vec], Vec]:
        def child(lane: Vec) -> Vec:
            index = parent * FAN + lane
            return where(index < count, self._sums[start + smaller(index, count - 1)], 0.0)

        return child

    def _store_sum(self, place: Vec, term: Callable[[Vec], Vec]) -> None:
        total = self._w.variable(0, "float64")
        with self._w.count(_long(0), FAN) as lane:
            self._w.assign([total], [total + term(lane)])
        self._sums[place] = total

    def sum_leaf(self, leaf: Vec) -> None:
        self._store_sum(self.bottom() + leaf, self._leaf(leaf))

    def sum_upwards(self, parents: Callable[[Vec], AbstractContextManager[Vec]]) -> None:
        """Have the block add up each level afresh. `parents(level)` opens a block for each node to sum."""
        w, start = self._w, self._w.variable(self.bottom())
        w.barrier()
        with w.count(_long(1), self.depth) as level:
            below = self.count(level - 1)
            with parents(level) as parent:
                self._store_sum(start + below + parent, self._children(start, below, parent))
            w.assign([start], [start + below])
            w.barrier()

    def _choose(self, node: Vec, target: Vec, term: Callable[[Vec], Vec]) -> None:
        """Move `node` to its child that holds `target`. Whatever the rounding, that child is positive."""
        w = self._w
        chosen, before, running = w.variable(0, "int64"), w.variable(0, "float64"), w.variable(0, "float64")
        with w.count(_long(0), FAN) as lane:
            weight = term(lane)
            reached = (weight > 0) & (running <= target)
            updated = where(reached, lane, chosen), where(reached, running, before), running + weight
            w.assign([chosen, before, running], updated)
        w.assign([node, target], [node * FAN + chosen, target - before])

    def pick(self, fraction: Vec) -> Vec:
        """Return the category that lies at `fraction` of the total."""
        w = self._w
        node, target = w.variable(0, "int64"), w.variable(fraction * self.total())
        start = w.variable(self._root)
        with w.count(_long(1), self.depth) as down:
            count = self.count(self.depth - 1 - down)
            w.assign([start], [start - count])
            self._choose(node, target, self._children(start, count, node))
        self._choose(node, target, self._leaf(node))
        return node


def _uniform(state: Sequence[Vec], position: Vec, attempt: Vec | int = 0) -> Vec:
    """Return the number that the CPU's generator gives a position. Later attempts get other numbers."""
    counter = position.astype("uint64") >> 1
    words = philox([counter, counter >> 32, state[2] ^ attempt, state[3]], state[:2])
    even, odd = fractions(words, True)
    return where((position & 1) == 0, even, odd)


def _stream_state(stream: int, key: np.ndarray) -> list[int]:
    seed, run = map(int, key)
    return philox([run, run >> 32, stream, stream >> 32], [seed, seed >> 32])


def _global_thread(w: Writer) -> Vec:
    return w.place("blockIdx").astype("int64") * w.place("blockDim") + w.place("threadIdx")


@kernel
def _sum_leaves(w: Writer, dtype: str) -> None:
    """A thread for each leaf of each row."""
    tree, thread = _Tree(w, dtype, False), _global_thread(w)
    with w.when(thread < tree.rows * tree.leaves):
        tree.open(thread // tree.leaves)
        tree.sum_leaf(thread - tree.row * tree.leaves)


@kernel
def _descend(w: Writer, dtype: str) -> None:
    """A thread for each draw, with replacement, from finished trees."""
    tree, scales, out = _Tree(w, dtype, False), w.pointer("float64"), w.pointer("int64")
    draws, state, thread = w.word("int64"), [w.word("uint64") for _ in range(4)], _global_thread(w)
    with w.when(thread < tree.rows * draws):
        tree.open(thread // draws)
        w.assign([tree.scale], [scales[tree.row]])
        with w.when(tree.scale != 0):
            out[thread] = tree.pick(_uniform(state, thread))


def _draw_round(w: Writer, tree: _Tree, picks: Array, fraction: Vec, left: Vec, out: Array, at: Vec) -> Vec:
    """Let up to `left` threads draw, store the new picks in `out` from `at` on, and return their number."""
    assert tree.taken
    thread = w.place("threadIdx").astype("int64")
    drawing = smaller(left, w.place("blockDim"))
    mine, is_new = w.variable(0, "int64"), w.variable(thread < drawing)
    with w.when(is_new):
        w.assign([mine], [tree.pick(fraction)])
        picks[thread] = mine
    w.barrier()
    with w.count(_long(0), smaller(thread, drawing)) as other:
        w.assign([is_new], [is_new & (picks[other] != mine)])
    w.barrier()
    picks[thread] = where(is_new, mine, -1)
    leaf = mine >> _BITS
    rank, found = w.variable(0, "int64"), w.variable(0, "int64")
    taken = w.variable(tree.taken[tree.row * tree.leaves + leaf])
    w.barrier()
    # Threads that share a leaf or an ancestor all write the same value to it.
    with w.count(_long(0), drawing) as other:
        pick = picks[other]
        counts, bit = (pick >= 0).astype("int64"), _long(1) << (pick & (FAN - 1))
        marked = where((pick >> _BITS) == leaf, taken | bit, taken)
        w.assign([rank, found, taken], [rank + where(other < thread, counts, 0), found + counts, marked])
    with w.when(is_new):
        out[at + rank] = mine
        tree.taken[tree.row * tree.leaves + leaf] = taken
        tree.sum_leaf(leaf)

    def ancestor(level: Vec) -> AbstractContextManager[Vec]:
        node = leaf >> (level * _BITS)
        return w.count(node, node + is_new)

    tree.sum_upwards(ancestor)
    return found


@kernel
def _build_and_draw(w: Writer, dtype: str, replacement: bool, most_threads: int) -> None:
    """A block for each row. With replacement it draws only if `here`; `summed` says that level 0 is ready."""
    tree, scales, out = _Tree(w, dtype, not replacement), w.pointer("float64"), w.pointer("int64")
    draws, state = w.word("int64"), [w.word("uint64") for _ in range(4)]
    summed, here = w.variable(w.word("bool")), w.word("bool")
    thread, threads = w.place("threadIdx").astype("int64"), w.place("blockDim").astype("int64")
    tree.open(w.place("blockIdx").astype("int64"))
    first = tree.row * draws
    if tree.taken:
        picks = w.shared(most_threads, "int64")
        with w.count(thread, tree.leaves, threads) as leaf:
            tree.taken[tree.row * tree.leaves + leaf] = constant(0, "uint16")

    done, attempt, stale = w.variable(0, "int64"), w.variable(0, "uint64"), w.variable(True, "bool")
    with w.loop(lambda: (done < draws) & (tree.scale != 0)):  # the same in every thread of the block
        with w.when(stale):
            with w.when(~summed), w.count(thread, tree.leaves, threads) as leaf:
                tree.sum_leaf(leaf)
            tree.sum_upwards(lambda level: w.count(thread, tree.count(level), threads))
        total = tree.total()
        w.assign([stale, summed], [~((total >= SMALLEST) & (total <= LARGEST)), False])
        with w.when(stale):
            w.assign([tree.scale], [next_scale(total, tree.scale) if dtype == "float64" else 0])
            w.barrier()  # all have read the total before any rebuilds it
        with w.when(~stale):
            if replacement:
                with w.when(here), w.count(first + thread, first + draws, threads) as position:
                    out[position] = tree.pick(_uniform(state, position))
                w.assign([done], [draws])
            else:
                fraction = _uniform(state, first + thread, attempt)
                found = _draw_round(w, tree, picks, fraction, draws - done, out, first + done)
                w.assign([done, attempt], [done + found, attempt + 1])
    with w.when(thread == 0):
        scales[tree.row] = tree.scale


def _check(
    explain: _Explain, layout: tuple[Shape, Shape], scales: Window, weights: Window, _: Window
) -> None:
    if not scales.download().view(np.float64).all():
        explain(weights.array(*current(layout)))
        raise RuntimeError("the kernel of multinomial refused weights that look valid")


def multinomial(lowering: Lowering, given: View, result: View, replacement: bool, explain: _Explain) -> None:
    """Draw from two-dimensional weights into `result`."""
    weights, out, device = to_device(lowering, given), device_result(result), gpu()
    (rows, size), draws, dtype = weights.shape, out.shape[-1], weights.dtype.name
    counts = [ceil_div(size, FAN)]
    while counts[-1] > 1:
        counts.append(ceil_div(counts[-1], FAN))
    sums = device_empty(lowering, (rows, sum(counts)), "float64")
    scales = device_empty(lowering, (rows,), "float64")
    taken = [] if replacement else [device_empty(lowering, (rows, counts[0]), "uint16")]
    key, stream = lowering.random_key()
    tree: list[Argument] = [weights, sums, rows, *weights.strides, size, sum(counts), len(counts)]
    state = RunTimeArguments(key, functools.partial(_stream_state, stream))
    drawing: list[Argument] = [scales, out, draws, state]

    threads = min(device.threads, max(counts[0], draws))
    idle = rows * threads < device.resident
    summed = idle and counts[0] > _ALONE * threads
    here = not (replacement and idle and draws > _ALONE * threads)
    if summed:
        grid = ceil_div(rows * counts[0], device.threads), device.threads
        launch(lowering, _sum_leaves(dtype), grid, tree, [sums])
    source = _build_and_draw(dtype, replacement, device.threads)
    args = [*tree, *taken, *drawing, int(summed), int(here)]
    launch(lowering, source, (rows, threads), args, [sums, scales, out, *taken])
    if not here:
        grid = ceil_div(out.size, device.threads), device.threads
        launch(lowering, _descend(dtype), grid, [*tree, *drawing], [out])
    # As a writer of the draws, the check comes before anything that would index with them.
    check = functools.partial(_check, explain, (weights.shape, weights.strides))
    lowering.call(check, [scales, weights, out], [out], place=Place.DEVICE)
    to_host(lowering, result, out)
