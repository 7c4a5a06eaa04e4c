"""The `treadle` command.

To add a subcommand, write a function that declares its options and one that runs it, and list them in
`COMMANDS`. The second returns a `Result`; `main` does the printing and turns errors into one line.
"""

import argparse
import dataclasses
import json
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from tqdm import tqdm

from treadle._stress import stress
from treadle.engine import NaiveEngine, ThreadedEngine


class Result(NamedTuple):
    """What a subcommand has to say: as text, as data for `--json`, and as an exit status."""

    text: str
    data: dict[str, Any]
    status: int = 0


class Command(NamedTuple):
    summary: str
    add_options: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], Result]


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


def _stress(options: argparse.Namespace) -> Result:
    seed = random.randrange(2**32) if options.seed is None else options.seed
    tasks = options.tasks or (None if options.duration else 100_000)
    engine = NaiveEngine() if options.engine == "naive" else ThreadedEngine(options.workers)
    with tqdm(total=tasks, desc=f"seed {seed}", unit="task", unit_scale=True, disable=options.json) as bar:
        report = stress(
            engine,
            seed,
            tasks,
            options.variables,
            options.pushers,
            options.duration,
            progress=lambda pushed: bar.update(pushed - bar.n),
        )
    again = (
        f"treadle stress --seed {seed} --engine {options.engine} --workers {engine.workers} "
        f"--tasks {max(report.tasks, 1)} --variables {options.variables} --pushers {options.pushers}"
    )
    data = {**dataclasses.asdict(report), "ok": report.problem is None, "command": again}
    if report.problem is not None:
        return Result(f"FAILED: {report.problem}\nto reproduce: {again}", data, status=1)
    engine.close()
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in sorted(report.kinds.items()))
    summary = f"{report.tasks:,} tasks on {engine!r} matched the serial run in {report.seconds:.1f} s"
    return Result(f"ok: {summary} (seed {seed})\nwith {kinds}", data)


COMMANDS = {
    "stress": Command("check the engine against a serial run of a random workload", _stress_options, _stress),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status."""
    parser = _Parser(prog="treadle", description="An asynchronous dependency engine and graph executor.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=command.summary, description=command.summary)
        command.add_options(subparser)
        subparser.add_argument("--json", action="store_true", help="print the result as JSON")
    options = parser.parse_args(argv)
    try:
        result = COMMANDS[options.command].run(options)
    except KeyboardInterrupt:
        print(f"treadle {options.command}: interrupted", file=sys.stderr)
        return 130
    except (ImportError, MemoryError, OSError, TypeError, ValueError) as error:
        print(f"treadle {options.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    print(json.dumps(result.data) if options.json else result.text)
    return result.status
