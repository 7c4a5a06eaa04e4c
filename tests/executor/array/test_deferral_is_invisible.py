"""Seeded random programs on NDArrays equal NumPy's serial run in their bits, versions and errors."""

import operator
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import treadle as td
from treadle.executor.array import installing
from treadle.executor.array.elementwise import masks, recording
from treadle.executor.array.fusion import reductions, routines

SIDE = 12
BINARY = [operator.add, operator.sub, operator.mul, operator.truediv]
IN_PLACE = [operator.iadd, operator.isub, operator.imul]
VIEWS = [
    lambda x: x[::-1],
    lambda x: x.T,
    lambda x: x[1:],
    lambda x: x[:-1],
    lambda x: x[..., 1:],
    lambda x: x[..., :-1],
    lambda x: x[0],
    lambda x: x[...],
    lambda x: x[: len(x) // 2],
    lambda x: x[len(x) // 2 :],
    lambda x: x[:, : x.shape[1] // 2],
    lambda x: x[:, x.shape[1] // 2 :],
    lambda x: x[:, -1],
]


class Planted(Exception):
    pass


def plant():
    raise Planted


def has_failed(entry):
    return any(not each.isdisjoint(entry.places.flat) for each in entry.block.failed)


def element_of(entry, index):
    return SimpleNamespace(block=entry.block, places=entry.places[(*index, ...)])


class Program:
    """Makes each move on NDArrays and on NumPy's arrays.

    A block is the model of an array's memory: its version, and the sets of its elements that have failed.
    """

    def __init__(self, seed, engine, has_errors):
        self.rng, self.engine, self.pool, self.tasks = random.Random(seed), engine, [], []
        self.moves = [self.compute] * 8 + [self.assign] * 3 + [self.update, self.view, self.drop] * 2
        self.moves += [self.make, self.read, self.task, self.reduce, self.element, self.poke, self.wait]
        self.moves += [self.mask, self.with_complex]
        self.moves += [self.fail, self.reset] * has_errors
        for _ in range(3):
            self.make()

    def add(self, ours, theirs, *sources, block=None, version=1, places=None):
        places = np.arange(theirs.size).reshape(theirs.shape) if places is None else places
        failed = [set(places.flat)] if any(map(has_failed, sources)) else []
        block = block or SimpleNamespace(failed=failed, version=version)
        self.pool.append(entry := SimpleNamespace(ours=ours, theirs=theirs, block=block, places=places))
        return entry

    def make(self):
        values = np.random.default_rng(self.rng.randrange(99)).uniform(-2, 2, (SIDE, SIDE))
        self.add((td.asarray if self.rng.random() < 0.2 else td.array)(values.copy()), values, version=0)

    def pick(self, shape=None):
        """Return an entry that broadcasts to a shape, most often a recent one."""
        fits = [x for x in self.pool if shape is None or x.theirs.shape in (shape, shape[-1:], ())]
        return fits[-1 - min(int(self.rng.expovariate(0.4)), len(fits) - 1)]

    def formula(self, first, depth):
        """Return both results of a nested expression whose parts have no names, and what it reads."""
        if not depth:
            return first.ours, first.theirs, [first]
        ours, theirs, sources = self.formula(first, depth - 1)
        function, kind = self.rng.choice(BINARY), self.rng.random()
        if kind < 0.1:
            return -abs(ours), -abs(theirs), sources
        if kind < 0.2:
            return td.nd.where(ours > 0, ours, 1.5), np.where(theirs > 0, theirs, 1.5), sources
        if kind < 0.25:
            return ours**2, theirs**2, sources
        if kind < 0.33 and np.ndim(theirs):
            shift, axis = self.rng.randint(-2, 2), self.rng.randrange(theirs.ndim)
            return np.roll(ours, shift, axis), np.roll(theirs, shift, axis), sources
        if kind < 0.5:
            number = self.rng.choice([2, 0.3, -7.5])
            return function(number, ours), function(number, theirs), sources
        other = self.formula(self.pick(first.theirs.shape), self.rng.randrange(depth))
        return function(ours, other[0]), function(theirs, other[1]), sources + other[2]

    def compute(self):
        if (first := self.pick()).theirs.ndim:
            ours, theirs, sources = self.formula(first, self.rng.randint(1, 4))
            self.add(ours, theirs, *sources)

    def written(self, goal, sources, replaces=False):
        block, own = goal.block, set(goal.places.flat)
        left = [each for each in block.failed if not (replaces and each <= own)]
        is_skipped = any(map(has_failed, sources)) or any(each & own for each in left)
        block.failed = [*block.failed, own] if is_skipped else left
        block.version += 1

    def assign(self):
        if (goal := self.pick()).theirs.ndim:
            *unnamed, theirs, sources = self.formula(self.pick(goal.theirs.shape), self.rng.randint(1, 3))
            if self.rng.random() < 0.3 and theirs.ndim:
                self.add(unnamed[0], theirs, *sources)
            goal.ours[...] = unnamed.pop()
            goal.theirs[...] = theirs
            self.written(goal, sources, replaces=True)

    def update(self):
        if (goal := self.pick()).theirs.ndim:
            ours, theirs, sources = self.formula(self.pick(goal.theirs.shape), self.rng.randrange(3))
            function = self.rng.choice(IN_PLACE)
            function(goal.ours, ours), function(goal.theirs, theirs)
            self.written(goal, sources)

    def view(self):
        entry, function = self.pick(), self.rng.choice(VIEWS)
        if entry.theirs.ndim == 2 and min(entry.theirs.shape) > 1:
            self.add(
                function(entry.ours), function(entry.theirs), block=entry.block, places=function(entry.places)
            )

    def reduce(self):
        if (first := self.pick()).theirs.ndim:
            ours, theirs, sources = self.formula(first, self.rng.randrange(3))
            axis = self.rng.choice([None, 0, -1])
            self.add(ours.max(axis), theirs.max(axis) + 0.0, *sources)
            self.pool[-1].ours = self.pool[-1].ours + 0.0  # the largest of 0 and -0 may be either

    def element(self):
        if (goal := self.pick()).theirs.ndim:
            source = self.pick()
            here, there = (0,) * goal.theirs.ndim, (-1,) * source.theirs.ndim
            goal.ours[here], goal.theirs[here] = source.ours[there] * 0.5, source.theirs[there] * 0.5
            self.written(element_of(goal, here), [element_of(source, there)], replaces=True)

    def mask(self):
        goal = self.pick()
        if (
            goal.theirs.ndim
            and not has_failed(goal)
            and not has_failed(source := self.pick(goal.theirs.shape))
        ):
            is_number = self.rng.random() < 0.5 or source.theirs.shape != goal.theirs.shape
            for x, y in (goal.ours, source.ours), (goal.theirs, source.theirs):
                mask = x * 0.5 > y
                x[mask] = 0.25 if is_number else x[mask] * 0.5 - y[mask]
            self.written(goal, [source])

    def with_complex(self):
        if (first := self.pick()).theirs.ndim:
            other = self.pick(first.theirs.shape)
            made = [
                abs((x + 1j * y) * (0.5 - 2j))
                for x, y in [(first.ours, other.ours), (first.theirs, other.theirs)]
            ]
            self.add(*made, first, other)

    def drop(self):
        if len(self.pool) > 4:
            del self.pool[self.rng.randrange(len(self.pool))]

    def task(self):
        goal = self.pick()
        if goal.theirs.ndim and (source := self.pick(goal.theirs.shape)).block is not goal.block:
            x, y = source.ours, goal.ours

            def add():
                with np.errstate(all="ignore"):
                    np.add(x.numpy(), y.numpy(), out=y.numpy())

            self.tasks.append(self.engine.push(add, reads=[x], writes=[y]))
            goal.theirs += source.theirs
            self.written(goal, [source])

    def poke(self):
        """Change memory behind Treadle's back, at a time when nothing is pending on it."""
        if (entry := self.pick()).theirs.ndim and not has_failed(entry):
            while self.tasks:
                self.tasks.pop().exception()
            np.asarray(entry.ours, copy=False)[0] += 1
            entry.theirs[0] += 1

    def fail(self):
        if (entry := self.pick()).theirs.ndim:
            self.engine.push(plant, writes=[entry.ours])
            entry.block.failed.append(set(entry.places.flat))
            entry.block.version += 1

    def reset(self):
        for entry in self.pool:
            if has_failed(entry) and entry.theirs.ndim:
                entry.ours[...], entry.theirs[...] = 1.0, 1.0
                self.written(entry, [], replaces=True)

    def wait(self):
        try:
            self.engine.wait_for_all()
        except Planted:
            assert self.fail in self.moves

    def read(self, entry=None):
        entry = entry or self.pick()
        if has_failed(entry):
            with pytest.raises(Planted):
                entry.ours.numpy()
        else:
            np.testing.assert_array_equal(entry.ours.numpy(), entry.theirs, strict=True)
        assert entry.ours.version == entry.block.version

    def run(self, length):
        with np.errstate(all="ignore"):
            for _ in range(length):
                self.rng.choice(self.moves)()
        for entry in self.pool:
            self.read(entry)
        self.wait()


@pytest.fixture(autouse=True, params=[recording.WINDOWED, 4 * SIDE], ids=["statements", "windows"])
def small_arrays_are_deferred(monkeypatch, either_methods, request):
    monkeypatch.setattr(recording, "WINDOWED", request.param)
    monkeypatch.setattr(recording, "DEFERRED", 2 * SIDE)
    monkeypatch.setattr(masks, "LARGE", 10 * SIDE)
    monkeypatch.setattr(reductions, "LEAST", 10 * SIDE)
    if either_methods == "compiled":  # which take the limits as they are installed
        installing.uninstall()
        installing.install(td.NDArray, may_compile=True)


@pytest.mark.parametrize("has_errors", [False, True])
@pytest.mark.parametrize("seed", range(15))
def test_a_random_program_equals_numpy(any_engine, seed, has_errors):
    Program(seed, any_engine, has_errors).run(120)


def test_compiled_formulas_have_the_same_bits(any_engine, monkeypatch):
    monkeypatch.setattr(routines, "_HOT", 0)
    Program(99, any_engine, False).run(30)


def test_programs_in_several_threads_equal_numpy(any_engine):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: Program(seed, any_engine, False).run(100), range(100, 112)))


def test_threads_that_need_one_deferred_array_agree_on_it(any_engine):
    values = np.arange(1000.0)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(50):
            shared = td.array(values) * 2 + 1
            list(pool.map(lambda _, x=shared: operator.iadd(x, 1), range(4)))
            np.testing.assert_array_equal(shared.numpy(), values * 2 + 5)
