"""Convert pretrained transformers models with td.from_torch, and hold them to eager on changing shapes.

    python benchmarks/torch_pretrained.py [MODEL ...]

It needs torch and transformers. The error is the largest in any output, over that output's largest value.
"""

import argparse
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
import transformers
from harness import duration, table
from torch.export import Dim

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from lowering_helpers import steps_made
from torch_models import Cached

import treadle as td


def pretrained(kind, name):
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def results_of(module, inputs):
    with torch.no_grad():
        return [y.numpy() for y in module(*inputs).values()]


def batches(module, dynamic_shapes, inputs):
    """Return the arguments of `from_torch`, and a function that yields our results beside eager's."""

    def compare(model):
        for each in inputs:
            yield from zip(model.run([x.numpy() for x in each]), results_of(module, each), strict=True)

    return (module, inputs[0], dynamic_shapes), compare


def minilm():
    module = pretrained(transformers.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    shapes, sizes = (
        [(2, 17), (8, 40), (3, 128), (5, 9), (4, 300)],
        {0: Dim("batch"), 1: Dim("length", max=512)},
    )
    inputs = [(torch.randint(1000, 20000, shape), (torch.rand(shape) > 0.1).long()) for shape in shapes]
    return batches(module, (sizes, sizes), inputs)


def images(module):
    shapes = [(2, 3, 224, 280), (3, 3, 168, 252), (2, 3, 294, 224), (2, 3, 252, 252)]
    return batches(module, (dict.fromkeys((0, 2, 3), Dim.AUTO),), [(torch.randn(shape),) for shape in shapes])


def dinov2():
    return images(pretrained(transformers.AutoModel, "facebook/dinov2-small"))


def resnet50():
    return images(pretrained(transformers.AutoModelForImageClassification, "microsoft/resnet-50"))


def decoder(name):
    """A prompt and then single tokens through a stream, beside one eager pass over them all."""
    module, ids = Cached(pretrained(transformers.AutoModelForCausalLM, name)), torch.randint(5000, (1, 48))

    def compare(model):
        stream = model.stream()
        logits = [stream.run(ids=part.numpy())[0] for part in ids.split([16, *[1] * 32], 1)]
        with torch.no_grad():
            yield np.hstack(logits), module.model(ids).logits.numpy()

    return (module, *module.examples()), compare


MODELS = {
    "minilm": minilm,
    "distilgpt2": lambda: decoder("distilbert/distilgpt2"),
    "smollm2": lambda: decoder("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "dinov2": dinov2,
    "resnet50": resnet50,
}


def row(name):
    torch.manual_seed(0)
    arguments, compare = MODELS[name]()
    start = time.perf_counter()
    model = td.from_torch(*arguments)
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as folder, steps_made() as steps:
        model.save(path := Path(folder, "model.safetensors"))
        model = td.load(path)
        error = max(abs(ours - theirs).max() / abs(theirs).max() for ours, theirs in compare(model))
    in_numpy = ", ".join(sorted({step.op for step in steps if step.kernel is None})) or "none"
    print(model.statistics(), file=sys.stderr)
    return name, duration(seconds), f"{error:.0e}", model.statistics().lowerings, in_numpy


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    warnings.simplefilter("ignore")
    table(
        ["model", "conversion", "error", "lowerings", "steps in NumPy"], map(row, parser.parse_args().models)
    )


if __name__ == "__main__":
    main()
