"""A whole training step (forward, backward, SGD with momentum) beside PyTorch eager."""

import statistics
import sys
from pathlib import Path

import numpy as np
import torch
from harness import THREADS, duration, race, table
from resnet18 import torch_resnet18
from torch.nn import functional

import treadle as td
from treadle.sym import Variable

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import classify_image
import train_digits

RATE = 1e-4
WIDTHS = (512, 256, 10)


def mlp():
    x = Variable("image")
    for layer, width in enumerate(WIDTHS):
        x = td.sym.linear(
            td.sym.relu(x) if layer else x, Variable(f"w{layer}", (width, None)), Variable(f"b{layer}")
        )
    return x


def torch_mlp(x, p):
    for layer in range(len(WIDTHS)):
        x = functional.linear(x.relu_() if layer else x, p[f"w{layer}"], p[f"b{layer}"])
    return x


def torch_digits(x, p, dropout=True):
    for layer in range(2):
        x = functional.conv2d(x, p[f"weight{layer}"], padding=1)
        x = functional.batch_norm(
            x, *[p[f"{part}{layer}"] for part in ("mean", "var", "gamma", "beta")], True
        ).relu_()
    x = functional.dropout(functional.max_pool2d(x, 2).flatten(1), 0.25, dropout)
    return functional.linear(x, p["weight2"], p["bias"])


def peak_of_torch(step, gradient_sizes):
    """Return the most bytes that PyTorch's tensors take during a step, leaving out parameters' gradients.

    Each of those is taken to be the last block of its size that is allocated.
    """
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    for size in gradient_sizes:
        del sizes[len(sizes) - 1 - sizes[::-1].index(size)]
    return np.cumsum(sizes).max()


def row(name, logits, theirs, shape, classes, params=None, checked=None):
    """`checked` is the pair of networks whose gradients are compared, if dropout has to be left out."""
    rng, data = np.random.default_rng(0), logits.list_arguments()[0]
    batch = {data: rng.standard_normal(shape, np.float32), "labels": rng.integers(0, classes, shape[0])}
    if params is None:
        blank = logits.simple_bind({data: shape})
        shapes = {n: a.shape for n, a in {**blank.arg_dict, **blank.aux_dict}.items() if n != data}
        params = {
            n: rng.uniform(-0.1, 0.1, s).astype("f4") + n.startswith(("gamma", "var"))
            for n, s in shapes.items()
        }
    learned = logits.list_arguments()[1:]

    def bind(network):
        loss = td.sym.cross_entropy(network, Variable("labels"))
        return loss.bind({**batch, **params}, grad_req=dict.fromkeys(learned, "write"))

    def tensors(dtype=torch.float32, layout=torch.contiguous_format):
        made = {n: torch.tensor(a, dtype=dtype) for n, a in {**params, data: batch[data]}.items()}
        made = {n: t.contiguous(memory_format=layout) if t.ndim == 4 else t for n, t in made.items()}
        return {n: t.requires_grad_(n in learned) for n, t in made.items()}

    labels, exact = torch.from_numpy(batch["labels"]), tensors(torch.float64)
    ours_checked, theirs_checked = checked or (logits, theirs)
    functional.cross_entropy(theirs_checked(exact[data], exact), labels).backward()
    executor = bind(ours_checked)
    executor.forward(is_train=True)
    executor.backward()
    for key in learned:
        # A ReLU's input that rounds across zero changes a gradient by much more than rounding does.
        wanted = exact[key].grad.numpy()
        assert np.linalg.norm(executor.grad_dict[key].numpy() - wanted) < 2e-2 * np.linalg.norm(wanted), key

    executor = bind(logits)
    optimizer = td.optim.SGD(executor, lr=RATE, momentum=0.9)

    def our_step():
        executor.forward(batch, is_train=True)
        executor.backward()
        optimizer.step()
        td.engine.get().wait_for_all()

    def their_step(p):
        sgd = torch.optim.SGD([p[key] for key in learned], lr=RATE, momentum=0.9)

        def step():
            functional.cross_entropy(theirs(p[data], p), labels).backward()
            sgd.step()
            sgd.zero_grad()

        return step

    plain = tensors()
    steps = {
        "ours": our_step,
        "plain": their_step(plain),
        "last": their_step(tensors(layout=torch.channels_last)),
    }
    times = race(steps, rounds=3, seconds=1)
    ratios.append(min(times["plain"], times["last"]) / times["ours"])
    peaks = executor.memory.arena_bytes, peak_of_torch(steps["plain"], [plain[key].nbytes for key in learned])
    return (
        name,
        *map(duration, times.values()),
        f"{ratios[-1]:.2f}",
        *(f"{peak / 2**20:.2f}" for peak in peaks),
    )


def rows():
    yield row("MLP 784-512-256-10, batch 128", mlp(), torch_mlp, (128, 784), 10)
    without_dropout = train_digits.network(dropout=0), lambda x, p: torch_digits(x, p, dropout=False)
    yield row(
        "digits network, batch 64",
        train_digits.network(),
        torch_digits,
        (64, 1, 8, 8),
        10,
        checked=without_dropout,
    )
    network, weights = classify_image.resnet18(), classify_image.load_weights()
    yield row(
        "ResNet-18, batch 16",
        network,
        lambda x, p: torch_resnet18(x, p, training=True),
        (16, 3, 224, 224),
        1000,
        weights,
    )


ratios: list[float] = []

if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    header = [
        "step",
        "Treadle",
        "PyTorch",
        "channels last",
        "speed-up over the faster",
        "Treadle MiB",
        "PyTorch MiB",
    ]
    table(header, rows())
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")
