"""Symbolic arithmetic and its tape, judged by the same code on Python's own numbers."""

import operator
import pickle
import random

import numpy as np
import pytest

from treadle.executor.program.tape import Block, Tape
from treadle.graph.sizes import Guard, Regime, Values, computed, if_less, larger, smaller
from treadle.graph.sizes.spelling import spell, spell_failure
from treadle.lowering.products.tiling import Costs, cut

COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
BINARY = [
    operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max, smaller, larger,
    lambda a, b: if_less(a, b, a + 1, 2 * b),
    lambda a, b: (a - a % 7) // 7 + (b + 1) // 2 // 3,
    lambda a, b: abs(a) if a * 0.5 < b / 3 else b,
    lambda a, b: computed(lambda x, y: (x ^ y) % 11, a, b),
    lambda a, b: a if b > 4.5 else -b,
    *[lambda a, b, compare=compare: a + b if compare(a, b) else a - 1 for compare in COMPARISONS],
]  # fmt: skip


def opened(*values):
    regime = Regime(list(values))
    return regime, [regime.input(position, "abc"[position]) for position in range(len(values))]


def program(seed, numbers):
    rng, pool = random.Random(seed), [*numbers, 2, 16, -3]
    for _ in range(7):
        pool.append(rng.choice(BINARY)(rng.choice(pool), rng.choice(pool)))
    return pool


def test_wherever_the_guards_hold_the_tape_gives_what_python_does():
    rng, served = random.Random(0), 0
    for seed in range(600):
        regime, sizes = opened(*[rng.choice([2, 2, 3, 5, 16, 40]) for _ in range(3)])
        try:
            results = program(seed, sizes)
        except ZeroDivisionError:
            continue
        regime.close()
        tape = Tape(regime)
        start = tape.table(results)
        tape.finish()
        assert isinstance(tape.run(regime.inputs), Block), seed
        for _ in range(20):
            inputs = [rng.choice([0, 1, 2, 3, 4, 5, 15, 16, 17, 40, 99]) for _ in range(3)]
            if isinstance(block := tape.run(inputs), Block):
                expected = program(seed, inputs)
                assert list(block.cells[start : start + len(results)]) == expected, (seed, inputs)
                assert Values(regime, inputs).of(results) == expected
                served += 1
    assert served > 2000


def test_what_cancels_is_a_plain_number_and_leaves_no_guard():
    regime, (a, b) = opened(3, 40)
    before = len(regime.guards)
    assert type(a * (b + 1) * 384 // (12 * a * b + 12 * a)) is int
    assert ((b + 1) // 2 + 1) // 2 is (b + 3) // 4
    assert a * b != 0 and b + 1 > b and (2 * b) % 2 == 0
    assert len(regime.guards) == before


def test_sizes_that_were_found_equal_are_one_from_then_on():
    _, (a, b) = opened(8, 8)
    assert a == b
    assert type(a * 3 - b * 3) is int


@pytest.mark.parametrize(
    "look",
    [
        int,
        float,
        hash,
        str,
        range,
        np.zeros,
        np.asarray,
        pickle.dumps,
        "{:4d}".format,
        lambda n: n.bit_length(),
    ],
)
def test_any_other_use_gets_the_number_and_pins_it(look):
    regime, (a, _) = opened(12, 5)
    assert isinstance(a, int)
    assert repr(look(a)) == repr(look(12)) or pickle.loads(look(a)) == 12
    regime.close()
    tape = Tape(regime)
    tape.finish()
    assert isinstance(tape.run([12, 9]), Block)
    assert (guard := tape.run([13, 5])).is_pin
    assert spell_failure(guard, Values(regime, [13, 5])).startswith("a == 12 [pinned by ")


def test_an_overflow_stops_the_tape():
    regime, (a, b) = opened(3, 5)
    product = a * a * b
    assert spell(product) == "a * a * b"
    regime.close()
    tape = Tape(regime)
    cell = tape.cell(product)
    tape.finish()
    assert tape.run([2**20, 2**20]).cells[cell] == 2**60
    assert tape.run([2**30, 2**20]) is None
    assert isinstance(tape.run([2**49, 2]), Guard)


def test_the_native_search_cuts_a_product_as_the_one_in_python_does():
    def tasks(strips, panels):
        return cut(3, strips, panels, 42, Costs(block=panels * 7.5, strip=31.0, panel=strips / 9))[:4]

    regime, sizes = opened(5, 7)
    found = tasks(*sizes)
    regime.close()
    tape = Tape(regime)
    start = tape.table(found)
    tape.finish()
    for inputs in np.random.default_rng(0).integers(2, 300, (100, 2)).tolist():
        assert tuple(tape.run(inputs).cells[start : start + 4]) == tasks(*inputs)
