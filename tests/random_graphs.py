"""Random graphs, each with the NumPy values that it should give."""

import numpy as np

import treadle as td

SHAPE = (24, 24)
slow_double = td.ops.register("slow_double", lambda x: x * 2)

# Each keeps values bounded, so that errors do not grow.
STEPS = [
    (lambda a, b: td.sym.tanh(a), lambda a, b: np.tanh(a)),
    (lambda a, b: td.sym.sin(a + b), lambda a, b: np.sin(a + b)),
    (lambda a, b: a * b, lambda a, b: a * b),
    (lambda a, b: a.T, lambda a, b: a.T),
    (lambda a, b: a[::-1], lambda a, b: a[::-1]),
    (lambda a, b: td.sym.relu(a @ b) / 24, lambda a, b: np.maximum(a @ b, 0) / 24),
    (lambda a, b: (a - b.mean(axis=1, keepdims=True)) / 2, lambda a, b: (a - b.mean(1, keepdims=True)) / 2),
    (lambda a, b: td.sym.concatenate([a, b])[::2], lambda a, b: np.concatenate([a, b])[::2]),
    (lambda a, b: td.sym.tile(td.sym.split(a, 2)[1], (2, 1)), lambda a, b: np.tile(a[12:], (2, 1))),
    (lambda a, b: slow_double(a) / 2, lambda a, b: a),
]


def random_graph(rng, size, shape=SHAPE):
    """Return a symbol, its inputs and its expected outputs. `rng` is a `random.Random`."""
    data = np.random.default_rng(rng.randrange(2**32))
    inputs = {name: data.uniform(-1, 1, shape).astype(np.float32) for name in "xyz"}
    pool = [(td.sym.Variable(name), array.astype(np.float64)) for name, array in inputs.items()]
    for _ in range(size):
        (a, a_value), (b, b_value) = rng.choice(pool[-4:]), rng.choice(pool)
        build, compute = rng.choice(STEPS)
        pool.append((build(a, b), compute(a_value, b_value)))
    outputs = [pool[-1], *rng.choices(pool, k=rng.randrange(3))]
    symbol = td.sym.Group([output for output, _ in outputs])
    return symbol, {name: inputs[name] for name in symbol.list_arguments()}, [value for _, value in outputs]
