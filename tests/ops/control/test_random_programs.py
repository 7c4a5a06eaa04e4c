"""Random programs of nested branches, loops and masks, against the same programs run by Python on NumPy."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from support import assert_close_to_scale, assert_same, normal

import treadle as td
from treadle import sym


def python_while(condition, body, carry):
    while condition(carry):
        carry = body(carry)
    return carry


def python_scan(body, carry, xs):
    ys = []
    for x in xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, np.stack(ys)


PYTHON = SimpleNamespace(
    sin=np.sin,
    concat=np.concatenate,
    cond=lambda predicate, if_true, if_false: if_true() if predicate else if_false(),
    while_loop=python_while,
    scan=python_scan,
)


def program(m, seed, pool, depth=0):
    """Return two square matrices made from a pool of them. Each block has a seed of its own."""
    rng, pool = random.Random(seed), list(pool)
    for _ in range(rng.randint(1, 4)):
        (a, b), inner = rng.choices(pool, k=2), rng.random()

        def block(*more, side=0, inner=inner, pool=pool):
            return program(m, inner + side, [*pool, *more, *more], depth + 1)

        match rng.randrange(11 if depth < 2 else 7):
            case 0:
                made = [m.sin(a + b)]
            case 1:
                made = [m.sin(a @ b / 9)]
            case 2:
                made = [a.T, b[::-1]]
            case 3:
                made = [a - b.mean(0)]
            case 4:
                made = [a * b, a]
            case 5:
                made = [m.concat([a[1:], b[:1]])]
            case 6:
                made = [a + b[b > 0.1].sum() / 99] if rng.random() < 0.4 else [b + 1]
            case 7:
                made = m.cond(a[0, 1] > b[1, 1] + 0.01, block, lambda block=block: block(side=1))
            case 8:
                rounds = rng.randrange(4)
                made = m.while_loop(
                    lambda c, n=rounds: c[0] < n, lambda c, f=block: (c[0] + 1, *f(*c[1:])), (0, a, b)
                )[1:]
            case 9:

                def step(c, x, block=block):
                    first, second = block(c + x)
                    return m.sin(first), second[0]

                made = m.scan(step, a, b)
            case _:
                grown = m.while_loop(
                    lambda c: c[0] < 2, lambda c: (c[0] + 1, m.concat([c[1], c[1] / 2])), (0, a)
                )
                made = [b + grown[1].sum(0)]
        pool = [*pool, *made]
    return pool[-1], rng.choice(pool)


def check(seed):
    names = [sym.Variable(name, dtype="float64") for name in "ab"]
    symbol = sym.Group(program(sym, seed, names))
    model = td.Model(symbol)
    for size in (3, 4, 2):
        inputs = {name: normal(size, size, dtype="float64", seed=size + ord(name)) for name in "ab"}
        given = {name: inputs[name] for name in model.input_names}
        results = model.run(given)
        for result, wanted in zip(results, program(PYTHON, seed, inputs.values()), strict=True):
            assert_close_to_scale(result, wanted, 1e-8)
    executor = symbol.bind(given, grad_req="write")
    for kept, fresh in zip(results, executor.run(), strict=True):
        assert_same(kept, fresh)
    executor.forward(is_train=True)
    executor.backward()
    slope = sum(gradient.numpy().sum() for gradient in executor.grad_dict.values())
    above, below = (sum(program(PYTHON, seed, [x + d for x in inputs.values()])).sum() for d in (1e-7, -1e-7))
    assert slope == pytest.approx((above - below) / 2e-7, 1e-4, 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_a_random_program_and_its_gradient(seed):
    check(seed)
