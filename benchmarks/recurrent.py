"""Two-layer bidirectional LSTM and GRU models on sequences of changing length, beside ONNX Runtime.

The models are PyTorch's, exported with random weights. The race is that of `changing_shapes.py`.
"""

import itertools
import statistics
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from changing_shapes import check, race_streams
from dynamic_models import OPSET, replay
from harness import duration, table

FEATURES, ROUNDS = 80, 5
SIZES = [(128, 1, 400), (256, 1, 150), (256, 16, 15)]  # hidden units, batch, and requests


def export(cell: str, hidden: int, batch: int, target: Path) -> None:
    torch.manual_seed(0)
    network = getattr(torch.nn, cell)(FEATURES, hidden, num_layers=2, bidirectional=True).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (torch.zeros(5, batch, FEATURES),),
            target,
            input_names=["x"],
            dynamic_axes={"x": {0: "time"}},
            opset_version=OPSET,
            dynamo=False,
        )


def main() -> None:
    speed_ups = []

    def row(cell, size):
        (hidden, batch, count), rng = size, np.random.default_rng(0)
        lengths = rng.integers(20, 201, count)
        stream = replay([{"x": rng.standard_normal((n, batch, FEATURES), np.float32)} for n in lengths])
        with tempfile.TemporaryDirectory() as folder:
            export(cell, hidden, batch, path := Path(folder, "model.onnx"))
            runs, _, lowerings, error = check(cell, path, stream)
            ours, theirs = (times[:, 1] for times in race_streams(path, stream, ROUNDS))
        speed_ups.append(np.median(ratios := theirs / ours))
        return (
            *(f"{cell}, {hidden} units, batch {batch}", runs, lowerings),
            *(duration(np.median(times)) for times in (ours, theirs)),
            *(f"{speed_ups[-1]:.2f}", f"{ratios.min():.2f} to {ratios.max():.2f}", f"{error:.0e}"),
        )

    header = ["model", "runs", "lowerings", "Treadle", "ONNX Runtime", "speed-up", "spread", "error"]
    table(header, itertools.starmap(row, itertools.product(["LSTM", "GRU"], SIZES)))
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(speed_ups):.2f}")


if __name__ == "__main__":
    main()
