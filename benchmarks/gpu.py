"""The CUDA backend beside PyTorch on the GPU, on the cases of reductions.py and multinomial.py.

    python benchmarks/gpu.py [PART ...]

The parts are var, sum, layers, others and multinomial; the default is all. Inputs and results stay on the
device, and each call is timed until the device has finished. Bandwidth is the input's bytes over Treadle's
time, as a share of the bytes that a device-to-device copy of 1 GiB reads and writes a second.
"""

import argparse
import functools
from collections.abc import Callable

import numpy as np
import torch
from cases import DRAWS, REDUCTIONS, check_draws, draw_weights
from harness import duration, race, table

import treadle as td

DEVICE = "cuda"
ON_THE_CPU = {"cumsum", "topk"}  # which the backend does not take
IN_TORCH = {
    "var": functools.partial(torch.var, correction=0),
    "max": torch.amax,
    "layer_norm": lambda x, axis: torch.nn.functional.layer_norm(x, x.shape[-1:]),
}


def contestants(symbol: td.Symbol, peer: Callable, data: np.ndarray) -> dict[str, Callable]:
    """Return two calls that each leave their result on the device."""
    executor = symbol.bind(x=td.asarray(data), backend="cuda")
    resident, tensor = td.cuda.array(data), torch.from_numpy(data).to(DEVICE)

    def ours() -> td.cuda.DeviceArray:
        (result,) = executor.forward_on_device(x=resident)
        td.engine.get().wait_for_all()
        return result

    return {"Treadle": ours, "PyTorch": lambda: finished(peer(tensor))}


def finished(result: torch.Tensor) -> torch.Tensor:
    torch.cuda.synchronize()
    return result


def download(call: Callable) -> np.ndarray:
    result = call()
    return (result.cpu() if isinstance(result, torch.Tensor) else result).numpy()


@functools.cache
def copy_bandwidth() -> float:
    source, goal = torch.zeros((2, 2**30), dtype=torch.uint8, device=DEVICE)
    return 2 * source.nbytes / race({"copy": lambda: finished(goal.copy_(source))})["copy"]


def timings(calls: dict[str, Callable]) -> tuple[float, list[str]]:
    ours, theirs = race(calls).values()
    return ours, [duration(ours), duration(theirs), f"{theirs / ours:.2f}"]


def reduction(op: str, shape: tuple[int, ...], axis) -> list[object]:
    data, x = np.random.default_rng(0).random(shape, np.float32), td.sym.Variable("x")
    if op == "layer_norm":
        symbol = td.sym.layer_norm(x, np.ones(shape[-1], np.float32), np.zeros(shape[-1], np.float32))
    else:
        symbol = getattr(td.sym, op)(x, axis)
    peer = IN_TORCH.get(op) or getattr(torch, op)
    calls = contestants(symbol, lambda tensor: peer(tensor, axis), data)
    expected = peer(torch.from_numpy(data).double(), axis).numpy()
    for name, call in calls.items():
        np.testing.assert_allclose(download(call), expected, 1e-4, 1e-5, err_msg=name)
    seconds, cells = timings(calls)
    peak = copy_bandwidth()
    return [op, shape, axis, *cells, f"{data.nbytes / seconds / peak:.0%} of {peak / 1e9:.0f} GB/s"]


def multinomial(shape: tuple[int, int], draws: int, replacement: bool) -> list[object]:
    weights, symbol = draw_weights(shape), td.sym.multinomial(td.sym.Variable("x"), draws, replacement)
    calls = contestants(symbol, lambda tensor: torch.multinomial(tensor, draws, replacement), weights)
    for name, call in calls.items():
        check_draws(name, functools.partial(download, call), weights, draws, replacement)
    return [shape, draws, "with" if replacement else "without", *timings(calls)[1]]


def main() -> None:
    known = [*REDUCTIONS, "multinomial"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=known, metavar="PART")
    parts = parser.parse_args().parts
    if unknown := set(parts) - set(known):
        parser.error(f"expected parts among {', '.join(known)}, got {', '.join(unknown)}")
    if not (td.cuda.is_available() and torch.cuda.is_available()):
        parser.error("needs an NVIDIA GPU, the cuda extra and a CUDA build of PyTorch")
    print(torch.cuda.get_device_name())
    times = ["Treadle", "PyTorch", "speed-up"]
    for part in parts:
        if part == "multinomial":
            table(["weights", "draws", "replacement", *times], (multinomial(*case) for case in DRAWS))
        else:
            rows = (reduction(*case) for case in REDUCTIONS[part] if case[0] not in ON_THE_CPU)
            table(["op", "shape", "axis", *times, "bandwidth"], rows)


if __name__ == "__main__":
    main()
