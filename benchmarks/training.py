"""A whole training step (forward, backward, update) beside PyTorch eager, with other shapes at each step.

    python benchmarks/training.py [mlp] [convolutional] [transformer] [resnet18]

The first three run by default. PyTorch takes the best of its fused and foreach optimisers, and for images,
of its two layouts. Each library has the batches in its own arrays beforehand.
"""

import itertools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from harness import THREADS, duration, race, summary, table
from torch.nn import functional

import treadle as td
from treadle.sym import Variable

RATE = 1e-4
STATES = ("mean", "var")

# The networks are written once, in the functions that the two libraries share and those named here.
TORCH = SimpleNamespace(
    **{name: getattr(functional, name) for name in ("linear", "conv2d", "max_pool2d", "gelu")},
    relu=torch.relu_,
    batch_norm=lambda x, gamma, beta, mean, var: functional.batch_norm(x, mean, var, gamma, beta, True),
    layer_norm=lambda x, gamma, beta: functional.layer_norm(x, gamma.shape, gamma, beta),
    take=lambda table, indices, axis: functional.embedding(indices, table),
    attention=lambda q, k, v, causal: functional.scaled_dot_product_attention(q, k, v, is_causal=causal),
    split=lambda x, count, axis: x.chunk(count, axis),
    cross_entropy=lambda logits, labels: functional.cross_entropy(logits.flatten(0, -2), labels.flatten()),
)


def dense(ops, p, name, x, inner, outer):
    return ops.linear(x, p(f"weight {name}", outer, inner), p(f"bias {name}", outer))


def mlp(ops, p, x):
    for layer, sizes in enumerate(itertools.pairwise((784, 512, 256, 10))):
        x = dense(ops, p, layer, ops.relu(x) if layer else x, *sizes)
    return x


def convolutional(ops, p, x):
    """Three stages, each a convolution, a residual block of two more, and pooling."""

    def layer(name, x, inner, outer):
        x = ops.conv2d(x, p(f"weight {name}", outer, inner, 3, 3), padding=1)
        return ops.batch_norm(x, *[p(f"{part} {name}", outer) for part in ("gamma", "beta", *STATES)])

    for stage, (inner, outer) in enumerate(itertools.pairwise((3, 32, 64, 128))):
        x = ops.relu(layer(f"{stage}a", ops.max_pool2d(x, 2) if stage else x, inner, outer))
        x = ops.relu(layer(f"{stage}c", ops.relu(layer(f"{stage}b", x, outer, outer)), outer, outer) + x)
    return dense(ops, p, "out", x.mean(axis=(2, 3)), 128, 10)


def transformer(ops, p, tokens, width=128, heads=4, words=2000):
    """A decoder of four layers."""

    def norm(name, x):
        return ops.layer_norm(x, p(f"gamma {name}", width), p(f"beta {name}", width))

    batch, length = tokens.shape
    x = ops.take(p("words", words, width), tokens, 0) + p("places", 128, width)[:length]
    for n in range(4):
        parts = ops.split(dense(ops, p, f"qkv {n}", norm(f"{n}a", x), width, 3 * width), 3, -1)
        q, k, v = (part.reshape(batch, length, heads, width // heads).swapaxes(1, 2) for part in parts)
        mixed = ops.attention(q, k, v, causal=True).swapaxes(1, 2).reshape(batch, length, width)
        x = x + dense(ops, p, f"mix {n}", mixed, width, width)
        hidden = ops.gelu(dense(ops, p, f"up {n}", norm(f"{n}b", x), width, 4 * width))
        x = x + dense(ops, p, f"down {n}", hidden, 4 * width, width)
    return dense(ops, p, "out", norm("out", x), width, words)


def resnet18(ops, p, x):
    def layer(name, x, inner, outer, side, stride=1):
        x = ops.conv2d(x, p(f"weight {name}", outer, inner, side, side), stride=stride, padding=side // 2)
        return ops.batch_norm(x, *[p(f"{part} {name}", outer) for part in ("gamma", "beta", *STATES)])

    x = ops.max_pool2d(ops.relu(layer("stem", x, 3, 64, 7, 2)), 3, 2, 1)
    for n, (inner, outer) in enumerate(itertools.pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512))):
        y = ops.relu(layer(f"{n}a", x, inner, outer, 3, outer // inner))
        skip = x if inner == outer else layer(f"{n}s", x, inner, outer, 1, 2)
        x = ops.relu(layer(f"{n}b", y, outer, outer, 3) + skip)
    return dense(ops, p, "out", x.mean(axis=(2, 3)), 512, 1000)


class Case(NamedTuple):
    title: str
    network: Callable
    declared: tuple  # the input's shape, with names for the sizes that change
    shapes: list[tuple[int, ...]]
    classes: int
    is_text: bool = False  # it reads tokens, and trains by AdamW with clipping, not by SGD with momentum


CASES = {
    "mlp": Case(
        "MLP 784-512-256-10, batch 96 to 160", mlp, ("batch", 784), [(n, 784) for n in range(96, 161, 3)], 10
    ),
    "convolutional": Case(
        "residual network of 9 convolutions, batch 12 to 20, 28 to 36 pixels",
        convolutional,
        ("batch", 3, "height", "width"),
        [(16, 3, 32, 32), (20, 3, 28, 28), (12, 3, 36, 36), (17, 3, 30, 34), (15, 3, 33, 29)],
        10,
    ),
    "transformer": Case(
        "decoder of 4 layers and width 128, batch 6 to 10, 48 to 96 tokens",
        transformer,
        ("batch", "length"),
        [(8, 64), (10, 48), (6, 96), (7, 77), (9, 59), (8, 85)],
        2000,
        is_text=True,
    ),
    "resnet18": Case(
        "ResNet-18, batch 7 or 8, 208 or 224 pixels",
        resnet18,
        ("batch", 3, "height", "width"),
        [(8, 3, 224, 224), (7, 3, 208, 208)],
        1000,
    ),
}


def batches_of(case, rng):
    for shape in case.shapes:
        x = rng.integers(0, case.classes, shape) if case.is_text else rng.standard_normal(shape, np.float32)
        yield {"x": x, "labels": rng.integers(0, case.classes, shape if case.is_text else shape[0])}


def ours(case, batches, rng):
    """Return the first weights, an executor, and the function that takes a step on each batch."""
    params = {}

    def parameter(name, *shape):
        spread = np.prod(shape[1:]) ** -0.5 if shape[1:] else 0.1
        params[name] = rng.uniform(-spread, spread, shape).astype("f4") + name.startswith(("gamma", "var"))
        return Variable(name, shape)

    logits = case.network(td.sym, parameter, Variable("x", case.declared, batches[0]["x"].dtype))
    loss = td.sym.cross_entropy(logits, Variable("labels"))
    learned = {name: "write" for name in params if not name.startswith(STATES)}
    executor = loss.bind({**batches[0], **{n: td.nd.array(a) for n, a in params.items()}}, grad_req=learned)
    if case.is_text:
        optimizer = td.optim.AdamW(executor, lr=RATE, clip_norm=1.0)
    else:
        optimizer = td.optim.SGD(executor, lr=RATE, momentum=0.9)

    data = [{name: td.nd.array(x) for name, x in batch.items()} for batch in batches]

    def steps():
        for batch in data:
            executor.forward(batch, is_train=True)
            executor.backward()
            optimizer.step()
        td.engine.get().wait_for_all()

    return params, executor, steps


def theirs(case, batches, params, dtype=torch.float32, layout=torch.contiguous_format, way="fused"):
    """Return PyTorch's learned tensors, its loss of a batch by number, and its steps."""

    def tensor(array):
        made = torch.tensor(array, dtype=dtype if array.dtype.kind == "f" else None)
        return made.contiguous(memory_format=layout) if made.ndim == 4 else made

    tensors = {name: tensor(array) for name, array in params.items()}
    learned = {name: x.requires_grad_() for name, x in tensors.items() if not name.startswith(STATES)}
    data = [(tensor(batch["x"]), tensor(batch["labels"])) for batch in batches]
    if case.is_text:
        optimizer = torch.optim.AdamW(learned.values(), lr=RATE, **{way: True})
    else:
        optimizer = torch.optim.SGD(learned.values(), lr=RATE, momentum=0.9, **{way: True})

    def loss(number):
        x, labels = data[number]
        return TORCH.cross_entropy(case.network(TORCH, lambda name, *shape: tensors[name], x), labels)

    def steps():
        for number in range(len(data)):
            loss(number).backward()
            if case.is_text:
                torch.nn.utils.clip_grad_norm_(learned.values(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()

    return learned, loss, steps


def check(case, batches, params, executor, our_steps):
    """Compare with PyTorch in float64: the gradients of one batch, then the loss after a step on each."""
    learned, loss, steps = theirs(case, batches, params, torch.float64, way="foreach")
    executor.forward(batches[-1], is_train=True)
    executor.backward()
    for name, wanted in zip(learned, torch.autograd.grad(loss(-1), list(learned.values())), strict=True):
        # A ReLU's input that rounds across zero changes a gradient by much more than rounding does.
        error = np.linalg.norm(executor.grad_dict[name].numpy() - wanted.numpy())
        assert error < 2e-2 * wanted.norm(), name
    our_steps()
    steps()
    np.testing.assert_allclose(executor.forward(batches[0], is_train=True)[0].item(), loss(0).item(), 1e-3)


def row(case, ratios):
    rng = np.random.default_rng(0)
    batches = list(batches_of(case, rng))
    params, executor, steps = ours(case, batches, rng)
    check(case, batches, params, executor, steps)
    layouts = [torch.contiguous_format, torch.channels_last][: 1 + (len(case.declared) == 4)]
    peers = {
        f"{way}{', channels last' * (layout == torch.channels_last)}": theirs(
            case, batches, params, layout=layout, way=way
        )[2]
        for way, layout in itertools.product(("fused", "foreach"), layouts)
    }
    lowerings = executor.statistics().lowerings
    times = race({"ours": steps, **peers}, rounds=9, seconds=0.6)
    assert executor.statistics().lowerings == lowerings
    best = min(peers, key=times.__getitem__)
    ratios[case.title.partition(",")[0]] = ratio = times[best] / times["ours"]
    each = [duration(times[name] / len(batches)) for name in ("ours", best)]
    return case.title, *each, best, f"{ratio:.2f}", lowerings


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    ratios: dict[str, float] = {}
    names = sys.argv[1:] or ["mlp", "convolutional", "transformer"]
    header = ["step", "Treadle", "PyTorch", "its best set-up", "speed-up", "lowerings"]
    table(header, (row(CASES[name], ratios) for name in names))
    summary("A training step in `td.sym`", "PyTorch eager", ratios, headline=True)
