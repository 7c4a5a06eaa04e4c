"""Pretrained models as ONNX files with dynamic axes, and seeded streams of inputs whose shapes change.

Run as a script, it prints the paths of the files. The first use downloads the weights and exports them into
the user's cache folder. Exporting needs transformers, which cannot be installed beside tokenizers 1.0, so pip
puts it into a temporary folder that only the exporting process sees.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import platformdirs
from huggingface_hub import hf_hub_download
from onnx_models import minilm_path

Feed = dict[str, np.ndarray]
Run = Callable[[Feed], Sequence[np.ndarray]]
Stream = Callable[[Run], None]  # calls `run` once for each request, the same ones every time

MINILM, RESNET = "Xenova/all-MiniLM-L6-v2", "microsoft/resnet-50"
DINOV2, GPT2 = "facebook/dinov2-small", "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRANSFORMERS, OPSET = "5.27.1", 17
FOLDER = platformdirs.user_cache_path("treadle-benchmarks") / f"transformers-{TRANSFORMERS}-opset-{OPSET}"

CACHE = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]  # distilgpt2's
PAST = [f"past_key_values.{name}" for name in CACHE]
HEADS, HEAD_SIZE = 12, 64
RESOLUTIONS = [(224, 224), (224, 294), (294, 224), (168, 252), (280, 280), (252, 378), (364, 364), (336, 448)]
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")  # installed with scikit-image
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}


def _module(network, call):
    """Return a module that has the weights of `network`, and whose `forward` is `call`."""
    import torch

    class Exported(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = network

        def forward(self, *values):
            return call(*values)

    return Exported().eval()


def _trace(network, call, inputs: dict, axes: dict, outputs: dict, target: Path) -> None:
    """Export `call(*inputs.values())`. `axes` and `outputs` name the dynamic axes of each value."""
    import torch

    torch.onnx.export(
        _module(network, call),
        tuple(inputs.values()),
        target,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=axes | outputs,
        opset_version=OPSET,
        dynamo=False,
    )


def _export_resnet(target: Path) -> None:
    import torch
    from transformers import AutoModelForImageClassification

    network = AutoModelForImageClassification.from_pretrained(RESNET)
    inputs, axes = {"pixel_values": torch.zeros(2, 3, 224, 256)}, {"pixel_values": IMAGE_AXES}
    _trace(network, lambda x: network(x).logits, inputs, axes, {"logits": {0: "batch"}}, target)


def _export_dinov2(target: Path) -> None:
    import torch
    from transformers import AutoModel

    network = AutoModel.from_pretrained(DINOV2)
    inputs, axes = {"pixel_values": torch.zeros(2, 3, 224, 280)}, {"pixel_values": IMAGE_AXES}
    outputs = {"last_hidden_state": {0: "batch", 1: "tokens"}}
    _trace(network, lambda x: network(x).last_hidden_state, inputs, axes, outputs, target)


def _decoder(repository: str, layers: int, heads: int) -> tuple:
    """Return the arguments of `_trace` for a language model whose cache the caller feeds back."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    network = AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)

    def step(ids, mask, positions, *past):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(keys, values, layer)
        logits = network(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    names = [f"{layer}.{part}" for layer in range(layers) for part in ("key", "value")]
    inputs = {
        "input_ids": torch.ones(2, 3, dtype=torch.int64),
        "attention_mask": torch.ones(2, 8, dtype=torch.int64),
        "position_ids": torch.arange(5, 8).repeat(2, 1),
        **{f"past_key_values.{name}": torch.zeros(2, heads, 5, HEAD_SIZE) for name in names},
    }
    new = {0: "batch", 1: "length"}
    axes = {"input_ids": new, "attention_mask": {0: "batch", 1: "total"}, "position_ids": new}
    axes |= {f"past_key_values.{name}": {0: "batch", 2: "past"} for name in names}
    outputs = {"logits": new} | {f"present.{name}": {0: "batch", 2: "total"} for name in names}
    return network, step, inputs, axes, outputs


def _export_distilgpt2(target: Path) -> None:
    _trace(*_decoder(GPT2, 6, HEADS), target)


def _export_smollm2(target: Path) -> None:
    """Export with the defaults of `torch.onnx.export`, which put the weights in a second file."""
    import torch

    network, step, inputs, axes, outputs = _decoder(SMOLLM2, 30, 3)
    sizes = [dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in inputs]
    torch.onnx.export(
        _module(network, step),
        tuple(inputs.values()),
        target,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_shapes={"values": tuple(sizes)},
    )


EXPORTS = {
    "resnet": _export_resnet,
    "dinov2": _export_dinov2,
    "distilgpt2": _export_distilgpt2,
    "smollm2": _export_smollm2,
}


def _export_missing() -> None:
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, export in EXPORTS.items():
        if not (target := FOLDER / f"{name}.onnx").exists():
            with tempfile.TemporaryDirectory(dir=FOLDER) as scratch:
                export(Path(scratch, target.name))
                for file in sorted(Path(scratch).iterdir(), reverse=True):  # The weights go first.
                    file.replace(FOLDER / file.name)


def path(name: str) -> Path:
    """Return the file of "minilm" or of one of `EXPORTS`, downloading and exporting the first time."""
    if name == "minilm":
        return Path(minilm_path())
    if not (target := FOLDER / f"{name}.onnx").exists():
        print(f"Exporting into {FOLDER}, with a temporary copy of transformers.", file=sys.stderr)
        with tempfile.TemporaryDirectory() as packages:
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--target"]
            wanted = [f"transformers=={TRANSFORMERS}", f"numpy=={np.__version__}"]
            subprocess.run([*pip, packages, *wanted], check=True, stdout=sys.stderr)
            command = [sys.executable, "-W", "ignore", __file__, "--export"]
            subprocess.run(command, check=True, stdout=sys.stderr, env=os.environ | {"PYTHONPATH": packages})
    return target


def paragraphs() -> list[str]:
    """Return the prose of Python's language reference, as pydoc has it."""
    parts = (part for text in topics.values() for part in text.split("\n\n"))
    return [" ".join(part.split()) for part in parts if not re.search(r"::=|>>>|[-=*]{4}|\|", part)]


def sentences(count: int, seed: int = 0) -> list[str]:
    """Return sentences drawn from those paragraphs."""
    pieces = {piece for part in paragraphs() for piece in re.split(r"(?<=[.?!]) (?=[A-Z])", part)}
    found = sorted(piece for piece in pieces if re.fullmatch(r"[A-Z]\S*( \S+){2,}[.?!]", piece))
    return [found[index] for index in np.random.default_rng(seed).permutation(len(found))[:count]]


def tokens(repository: str, texts: list[str]) -> list[list[int]]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    return [list(text.ids) for text in tokenizer.compile().encode_batch(texts)]


def _padded(rows: list[list[int]]) -> Feed:
    longest = max(map(len, rows))
    ids = np.array([row + [0] * (longest - len(row)) for row in rows], np.int64)
    mask = np.array([np.arange(longest) < len(row) for row in rows], np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def photos(rng: np.random.Generator, batch: int, height: int, width: int) -> Feed:
    """Return a batch of scikit-image's photographs, cropped to a size and normalised."""
    from PIL import Image, ImageOps
    from skimage import data

    originals = [Image.fromarray(getattr(data, name)()) for name in rng.choice(PHOTOS, batch)]
    pixels = np.array([ImageOps.fit(original, (width, height)) for original in originals]) / 255
    return {"pixel_values": ((pixels - MEAN) / DEVIATION).transpose(0, 3, 1, 2).astype(np.float32, order="C")}


def replay(feeds: list[Feed]) -> Stream:
    """Return the stream of these requests."""

    def stream(run: Run) -> None:
        for feed in feeds:
            run(feed)

    return stream


def single_sentences(count: int) -> Stream:
    """Return MiniLM's stream of one sentence a request."""
    return replay([_padded([row]) for row in tokens(MINILM, sentences(count))])


def sentence_batches(count: int) -> Stream:
    """Return MiniLM's stream of `count` sentences in batches of 2 to 16, each padded to its longest."""
    rows, rng, feeds = tokens(MINILM, sentences(count)), np.random.default_rng(1), []
    while rows:
        size = rng.integers(2, 17)
        feeds.append(_padded(rows[:size]))
        del rows[:size]
    return replay(feeds)


def random_images(count: int) -> Stream:
    """Return ResNet's stream of batches of mostly one image, with sides from 128 to 448."""
    rng = np.random.default_rng(2)
    sizes = [(rng.choice([1, 1, 1, 2]), *rng.integers(128, 449, 2)) for _ in range(count)]
    return replay([photos(rng, *map(int, size)) for size in sizes])


def several_resolutions(count: int) -> Stream:
    """Return DINOv2's stream of single images, which goes through `RESOLUTIONS` in a random order."""
    rng = np.random.default_rng(3)
    order = rng.permutation(count) % len(RESOLUTIONS)
    return replay([photos(rng, 1, *RESOLUTIONS[index]) for index in order])


def generation(count: int, steps: int = 32) -> Stream:
    """Return distilgpt2's stream: `count` prompts, each followed by greedy tokens as the cache grows."""
    prompts = tokens(GPT2, [text.rstrip(".?!") for text in sentences(count, seed=4)])
    empty = [np.zeros((1, HEADS, 0, HEAD_SIZE), np.float32)] * len(PAST)

    def stream(run: Run) -> None:
        for prompt in prompts:
            ids, past = np.array([prompt], np.int64), empty
            for total in range(len(prompt), len(prompt) + steps):
                feed = {
                    "input_ids": ids,
                    "attention_mask": np.ones((1, total), np.int64),
                    "position_ids": np.arange(total - ids.shape[1], total, dtype=np.int64)[None],
                    **dict(zip(PAST, past, strict=True)),
                }
                logits, *past = run(feed)
                ids = logits[:, -1:].argmax(-1)

    return stream


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", action="store_true", help="export with this interpreter's transformers")
    if parser.parse_args().export:
        _export_missing()
    else:
        for model in ("minilm", *EXPORTS):
            print(path(model))
