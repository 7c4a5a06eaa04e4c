"""Concatenation in place, against each op's NumPy reference."""

import numpy as np
import pytest
from support import assert_close_to_scale, normal

import treadle as td
from treadle.sym import Group, Variable, avg_pool2d, concatenate, conv2d, max_pool2d, relu


class Layers:
    """Convolutions with weights of their own."""

    def __init__(self):
        self.arrays = {"x": normal(2, 16, 13, 15)}

    def __call__(self, x, channels=16, kernel=1, groups=1):
        name, shape = f"w{len(self.arrays)}", (channels, x.shape[1] // groups, kernel, kernel)
        self.arrays[name] = normal(*shape, seed=len(self.arrays)) / np.float32(kernel * shape[1] ** 0.5)
        return conv2d(x, Variable(name, shape, "float32"), padding=kernel // 2, groups=groups)


def join(*images):
    return concatenate(images, 1)


def inception(conv, x):
    pools = max_pool2d(x, 3, 1, 1), avg_pool2d(x, 3, 1, 1)
    return conv(join(relu(conv(x, 5)), conv(x, 32, 3), conv(x, 16, 3, 16), *pools, conv(x, 6, 3, 2)))


def dense(conv, x):
    for _ in range(3):
        x = join(x, conv(x, 16, 3))
    return max_pool2d(x, 2)


def read_again(conv, x):
    a, b = conv(x), conv(x, 32)
    return Group([relu(join(a, b)), conv(b, 16, 3) + a, conv(b) + a, conv(a, 16, 3, 16), avg_pool2d(b, 2), a])


GRAPHS = {
    "inception": inception,
    "dense": dense,
    "read again": read_again,
    "twice in one": lambda conv, x: join(a := conv(x), x, a),
    "in two": lambda conv, x: Group([join(a := conv(x), x), join(conv(x), a), join(a, join(a, x))]),
    "with a residual": lambda conv, x: join(conv(x, 16, 3) + x, conv(x) + x, x),
    "with an unfused tail": lambda conv, x: join(x - conv(x), conv(x) * x),
    "promoted": lambda conv, x: join(conv(x), avg_pool2d(x.astype("float64"), 1)),
    "half": lambda conv, x: join(h := x.astype("float16"), max_pool2d(h, 3, 1, 1)),
    "other axes": lambda conv, x: Group([concatenate([conv(x), conv(x)], axis) for axis in (0, 2, -3, -1)]),
    "with nothing": lambda conv, x: join(x[:, :0], conv(x)),
    "of slices": lambda conv, x: join(conv(x[:, 3:9]), conv(x[:, ::-1]), max_pool2d(x[:, 5:6, ::-1], 1)),
}


def bound(graph, **options):
    conv = Layers()
    symbol = graph(conv, conv(Variable("x", conv.arrays["x"].shape, "float32")))
    return symbol.bind(conv.arrays, **options), conv.arrays


def by_reference(symbol, arrays):
    return td.graph.evaluate(symbol.outputs, arrays.__getitem__)


@pytest.mark.parametrize("backend", ["cpu", "none"])
@pytest.mark.parametrize("name", GRAPHS)
def test_results(name, backend):
    executor, arrays = bound(GRAPHS[name], backend=backend)
    for actual, expected in zip(executor.run(), by_reference(executor.symbol, arrays), strict=True):
        assert_close_to_scale(actual, expected, 2e-3 if name == "half" else 3e-5)


@pytest.mark.parametrize("graph", [inception, dense])
def test_nothing_is_copied(graph):
    executor, _ = bound(graph)
    with td.profile() as profile:
        executor.run()
    assert "concatenate" not in {row.op for row in profile.rows()}


def test_gradients_do_not_depend_on_it():
    gradients = []
    for backend in ("cpu", "none"):
        executor, _ = bound(lambda conv, x: (dense(conv, x) ** 2).sum(), backend=backend, grad_req="write")
        executor.forward(is_train=True)
        executor.backward()
        gradients.append(executor.grad_dict["x"].numpy())
    assert_close_to_scale(*gradients, 1e-4)
