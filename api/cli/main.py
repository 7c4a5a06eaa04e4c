"""The `treadle` command.

To add a subcommand, declare its options here, list it in `COMMANDS`, and write a function of its name that
returns a `Result`. `main` does the printing and turns errors into one line.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import NamedTuple, NoReturn

from treadle import __version__
from treadle._errors import EXPECTED


class Command(NamedTuple):
    summary: str
    add_options: Callable[[argparse.ArgumentParser], None]
    module: str = "models"  # imported only to run it, so that --help does not wait for NumPy


def _count(text: str) -> int:
    if not text.replace("_", "").isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _up_to(limit: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if _count(text) > limit:
            raise argparse.ArgumentTypeError(f"expected at most {limit:,}, got {text}")
        return int(text)

    return count


def _seconds(text: str) -> float:
    try:
        if float(text) > 0:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, got {text!r}")


def _stress_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--seed", type=int, help="picks the workload (default: at random)")
    add("--engine", choices=["threaded", "naive"], default="threaded", help="(default: %(default)s)")
    add("--workers", type=_up_to(1024), help="(default: TREADLE_NUM_THREADS, or the cores)")
    add("--tasks", type=_count, help="(default: 100000, or no limit with --duration)")
    add("--variables", type=_up_to(1_000_000), default=100, help="(default: %(default)s)")
    add("--pushers", type=_up_to(1024), default=3, help="threads that push (default: %(default)s)")
    add("--duration", type=_seconds, metavar="SECONDS", help="stop pushing after this long")


def _shape_with_ranges(text: str) -> tuple[str | None, tuple[int | range, ...]]:
    name, equals, sizes = text.rpartition("=")
    shape: list[int | range] = []
    is_scalar = sizes.strip() in ("()", "[]")
    for part in [] if is_scalar else sizes.strip(" ()[],").replace("x", ",").split(","):
        ends = [end.strip() for end in part.split(":", 1)]
        if not all(end.isdecimal() for end in ends):
            example = "data=1,3,224,224" + " or ids=1,8:256" * (":" in sizes)
            raise argparse.ArgumentTypeError(f"expected a name and sizes, such as {example}, got {text!r}")
        low, high = int(ends[0]), int(ends[-1])
        if low > high:
            raise argparse.ArgumentTypeError(f"expected a range with its lower end first, got {low}:{high}")
        shape.append(low if low == high else range(low, high + 1))
    return name if equals else None, tuple(shape)


def _shape(text: str) -> tuple[str | None, tuple[int | range, ...]]:
    name, shape = _shape_with_ranges(text)
    if range in map(type, shape):
        raise argparse.ArgumentTypeError(f"expected fixed sizes, got {text!r}; only bench takes a range")
    return name, shape


def _model_options(parser: argparse.ArgumentParser, *shared: str) -> None:
    """Declare the model's files, and those of "input", "shape", "ranges" and "backend" that are asked for."""
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .safetensors or .onnx file, or MXNet's PREFIX-symbol.json")
    add("--params", metavar="FILE", help="MXNet's parameters (default: the highest PREFIX-NNNN.params)")
    if "input" in shared:
        text = "an input from a .npy or .npz file; repeat for each. A .npz file alone gives inputs by name"
        add("-i", "--input", action="append", default=[], metavar="[NAME=]FILE", help=text)
    if "shape" in shared:
        text = (
            "an input's shape, such as data=1,3,224,224, or rate=[] for a scalar; repeat for each "
            "(default: the model's, at batch 1)"
        )
        if "ranges" in shared:
            text += ". A size such as 8:256 is drawn anew for each run"
        kind = _shape_with_ranges if "ranges" in shared else _shape
        add("--shape", type=kind, action="append", default=[], metavar="[NAME=]SIZES", help=text)
    if "backend" in shared:
        add("--backend", help="cpu, cuda, none or another name (default: TREADLE_SUBGRAPH_BACKEND, or cpu)")


def _run_options(parser: argparse.ArgumentParser) -> None:
    _model_options(parser, "input", "backend")
    add = parser.add_argument
    text = "run once for each of these .npy or .npz files, or for each one in a folder"
    add("--each", type=Path, nargs="+", action="extend", default=[], metavar="FILE", help=text)
    text = "a .npz file, or .npy for one output; with --each, a folder to fill with .npz files"
    add("-o", "--output", type=Path, metavar="PATH", help=text)
    text = (
        "compute this output or inner value, by its name in the file; repeat for each (default: the outputs)"
    )
    add("--fetch", action="append", default=[], metavar="NAME", help=text)
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster, such as tcp://10.0.0.1:8786")


def _inspect_options(parser: argparse.ArgumentParser) -> None:
    _model_options(parser, "input", "shape", "backend")


def _bench_options(parser: argparse.ArgumentParser) -> None:
    _model_options(parser, "input", "shape", "ranges", "backend")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--runs", type=_count, help="time this many runs")
    text = "time runs for this long (default: 2)"
    add("--duration", type=_seconds, default=2.0, metavar="SECONDS", help=text)
    parser.add_argument("--profile", metavar="FILE", help="show one run by op, and write its Perfetto trace")
    parser.add_argument("--nodes", action="store_true", help="show one run by node")


def _convert_options(parser: argparse.ArgumentParser) -> None:
    _model_options(parser)
    parser.add_argument("out", metavar="OUT", help="the .safetensors file to write")


def _quantize_options(parser: argparse.ArgumentParser) -> None:
    _convert_options(parser)
    add = parser.add_argument
    add("--to", required=True, choices=["int8", "int4", "bfloat16", "float16"], help="the weights' format")
    text = "integers that share a scale: a power of two (default: %(default)s)"
    add("--block", type=_count, default=32, help=text)
    text = "leave a parameter or node as it is, by its name or whole words of it; repeat for each"
    add("--keep", action="append", default=[], metavar="NAME", help=text)
    text = "what meets integer weights (default: %(default)s)"
    add("--activations", choices=["int8", "float32"], default="int8", help=text)


def _cache_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", nargs="?", choices=["show", "clear"], default="show", help="(default: show)"
    )


COMMANDS = {
    "run": Command("run a model on arrays from files", _run_options),
    "inspect": Command("show a model's typed graph, regions and memory plan", _inspect_options),
    "bench": Command("time a model, on random inputs unless given some", _bench_options),
    "convert": Command("write a model in Treadle's own format", _convert_options),
    "quantize": Command("write a model with its weights packed in fewer bits", _quantize_options),
    "cache": Command("show or clear the cache of compiled kernels", _cache_options),
    "stress": Command(
        "check the engine against a serial run of a random workload", _stress_options, "stress_command"
    ),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status."""
    parser = _Parser(prog="treadle", description="An asynchronous dependency engine and graph executor.")
    parser.add_argument("--version", action="version", version=f"treadle {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        command.add_options(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args(argv)
    try:
        module = import_module(f"treadle.cli.{COMMANDS[options.command].module}")
        result = getattr(module, options.command)(options)
        text = json.dumps(result.data) if options.json else result.text
        encoding = sys.stdout.encoding or "utf-8"  # on Windows, that of a pipe lacks most of Unicode
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    except KeyboardInterrupt:
        print(f"treadle {options.command}: interrupted", file=sys.stderr)
        return 130
    except EXPECTED as error:
        print(f"treadle {options.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    return result.status
