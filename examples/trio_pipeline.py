"""Overlap reading files with compute: coroutines and functions as tasks on the same variables.

A few buffers are used in turn. Each step declares the variable of its buffer, so a buffer is refilled only
when its last contents are done with. No queue, lock or semaphore says so, and memory stays bounded however
large the files are.

    python examples/trio_pipeline.py [FILE ...] [--trace trace.json]
"""

import argparse
import itertools
import os
import time
import zlib
from collections import Counter
from functools import partial
from pathlib import Path

import trio

import treadle as td


class Slot:
    """A buffer, and the variable that stands for it."""

    def __init__(self, size: int) -> None:
        self.var = td.engine.get().new_var()
        self.buffer = bytearray(size)
        self.length = 0
        self.compressed_length = 0

    async def read(self, path: Path, offset: int) -> None:
        async with await trio.open_file(path, "rb") as file:
            await file.seek(offset)
            self.length = await file.readinto(self.buffer)

    def compress(self) -> None:
        self.compressed_length = len(zlib.compress(memoryview(self.buffer)[: self.length]))  # frees the GIL


async def compressed_sizes(paths: list[Path], block: int = 1 << 20) -> Counter[Path]:
    """Return the size of each file when compressed in independent blocks."""
    engine = td.engine.get()
    slots = itertools.cycle([Slot(block) for _ in range(2 * engine.workers + 1)])
    sizes: Counter[Path] = Counter()
    sizes_var = engine.new_var("sizes")

    def tally(path: Path, slot: Slot) -> None:
        sizes[path] += slot.compressed_length

    async with td.aio.open_scope() as scope:
        for path in paths:
            for offset in range(0, path.stat().st_size, block):
                slot = next(slots)
                scope.push(partial(slot.read, path, offset), writes=[slot.var])
                await td.aio.push(slot.compress, writes=[slot.var])
                await td.aio.push(partial(tally, path, slot), reads=[slot.var], writes=[sizes_var])
    await td.aio.wait_for_var(sizes_var)  # raises if any read failed
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, help="(default: modules of the standard library)")
    parser.add_argument("--trace", help="write a trace for Perfetto here")
    options = parser.parse_args()
    paths = list(dict.fromkeys(options.files)) or sorted(Path(os.__file__).parent.glob("*.py"))

    start = time.perf_counter()
    try:
        with td.profile() as profile:
            sizes = trio.run(compressed_sizes, paths)
    except OSError as error:
        parser.exit(1, f"{error}\n")
    total, seconds = sum(path.stat().st_size for path in paths), time.perf_counter() - start
    print(f"{len(paths)} files, {total:,} bytes, compress to {sizes.total():,} in {seconds:.3f} s\n")
    print(profile)
    if options.trace:
        profile.save(options.trace)


if __name__ == "__main__":
    main()
