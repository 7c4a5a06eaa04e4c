"""The `stress` subcommand."""

import dataclasses
import random
from argparse import Namespace

from tqdm import tqdm

from treadle.engine import NaiveEngine, ThreadedEngine

from . import Result, stress_tasks


def stress(options: Namespace) -> Result:
    """Run a random workload, and say how to repeat it if it fails."""
    seed = random.randrange(2**32) if options.seed is None else options.seed
    tasks = options.tasks or (None if options.duration else 100_000)
    engine = NaiveEngine() if options.engine == "naive" else ThreadedEngine(options.workers)
    with tqdm(total=tasks, desc=f"seed {seed}", unit="task", unit_scale=True, disable=options.json) as bar:
        report = stress_tasks.stress(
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
