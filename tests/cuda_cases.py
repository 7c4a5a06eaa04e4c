"""What the CUDA tests share. Each case is both run and compiled to PTX."""

import itertools

import numpy as np
import pytest
from support import normal

import treadle as td
from treadle.graph import get
from treadle.graph.registry import registry
from treadle.lowering import expression

needs_gpu = pytest.mark.skipif(
    not td.cuda.is_available(), reason="needs the cuda extra, and a GPU or NUMBA_ENABLE_CUDASIM=1"
)

DTYPES = ["float32", "float64", "float16", "int8", "int32", "int64", "uint8", "uint64", "bool"]
_UFUNCS = {
    name: op.reference for name, op in registry.items() if isinstance(op.reference, np.ufunc) and op.scalar
}


def bind(function, *arrays, backend="cuda", **options):
    """Bind `function` of one variable for each array, sharing their layouts."""
    result = function(*[td.sym.Variable(f"v{index}") for index in range(len(arrays))])
    symbol = td.sym.Group(result) if isinstance(result, list | tuple) else result
    given = {f"v{index}": td.asarray(array) for index, array in enumerate(arrays)}
    return symbol.bind({name: given[name] for name in symbol.list_arguments()}, backend=backend, **options)


def steps(executor):
    return executor._planner.bound.program.steps


def on_gpu(function, *arrays):
    """Return the results of a graph, which the CPU may at most copy into C order, in a step of no node."""
    executor = bind(function, *arrays)
    assert all(step.on_device or step.node is None for step in steps(executor))
    return executor.run()


def edge_values(dtype):
    """Two arrays that hold every pair of a dtype's awkward values."""
    if np.dtype(dtype).kind == "f":
        values = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.25, 1e-30, -1e4, np.inf, -np.inf, np.nan]
    elif dtype == "bool":
        values = [True, False]
    else:
        info = np.iinfo(dtype)
        values = [0, 1, 2, 3, 7, 40, info.max, *([-1, -7, info.min] if info.min else [])]
    return np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()


def every_ufunc(dtype):
    """Return a graph's function that applies all the ufuncs that take a dtype, and NumPy's results."""
    a, b = edge_values(dtype)
    expected = {}
    for name, ufunc in _UFUNCS.items():
        try:
            if expression(get(name), [a.dtype] * ufunc.nin, {}):
                with np.errstate(all="ignore"):
                    expected[name] = ufunc(*(a, b)[: ufunc.nin])
        except (TypeError, ValueError):
            continue

    def function(x, y):
        results = []
        for number, name in enumerate(expected):
            if number % 24 == 0:  # a root of their own for those that are to fuse
                root = (
                    td.sym.where(x == x, x, x)
                    if number == 0
                    else td.sym.where(results[-1] == results[-1], x, x)
                )
            results.append(getattr(td.sym, name)(*(root, y)[: _UFUNCS[name].nin]))
        return results

    return function, expected


def activations(x):
    root = x * 3
    ops = td.sym.relu, td.sym.sigmoid, td.sym.softplus, td.sym.erf, td.sym.gelu, td.sym.leaky_relu
    return [*(op(root) for op in ops), td.sym.gelu(root, "tanh"), td.sym.clip(root, -1, 1), root**3]


def every_cast(x):
    root = td.sym.where(x == x, x, x)
    return [root.astype(dtype) for dtype in DTYPES if dtype != x.dtype]


def data_for(op, shape, dtype):
    data = normal(*shape, dtype="float64")
    if op == "prod":
        return (1 + data / 50 if "float" in dtype else np.sign(data)).astype(dtype)
    return (
        data > 1.5
        if dtype == "bool"
        else (data * 20).astype("int64" if "int" in dtype else dtype).astype(dtype)
    )


REDUCTIONS = [
    *itertools.product(
        ["sum", "mean", "min", "max", "argmax", "var", "std"], ["float32", "float64", "float16"]
    ),
    *itertools.product(
        ["prod", "argmin", "norm", "logsumexp", "softmax", "log_softmax"], ["float32", "float64"]
    ),
    *itertools.product(["sum", "max", "argmin", "prod"], ["int8", "uint64"]),
    *itertools.product(["any", "all", "sum", "argmax"], ["bool"]),
    ("var", "int32"),
    ("softmax", "float16"),
]
DRAWS = list(itertools.product(["float32", "float64", "float16"], [True, False]))
