"""The .npy and .npz files that the command line reads and writes."""

import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from treadle import formats
from treadle.executor.arguments import check_names

_SUFFIXES = (".npy", ".npz")
_DAMAGED = (
    ValueError,
    EOFError,
    SyntaxError,
    MemoryError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arrays(path: Path, wanted: Collection[str]) -> dict[str, np.ndarray]:
    """Return the wanted arrays of a file. One that is alone in it needs no name if only one is wanted."""
    with path.open("rb") as file:
        start = file.read(formats.START)
        if not start.startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
            kind = formats.placeholder(start) or formats.message(start) if start else "empty"
            expected = "expected a .npy or .npz file, as numpy.save and numpy.savez write them"
            raise ValueError(f"{path}: {expected}" + (f"; this is {kind}" if kind else ""))
        file.seek(0)
        try:
            stored = np.load(file, allow_pickle=False)
            if isinstance(stored, np.ndarray) and file.read(1):
                raise ValueError("the file is too long: it has several arrays, or is damaged")
            arrays = {"": stored} if isinstance(stored, np.ndarray) else stored
            if len(arrays) == len(wanted) == 1 and next(iter(arrays)) in ("", "arr_0"):
                return dict(zip(wanted, arrays.values(), strict=True))
            found = {name: arrays[name] for name in wanted if name in arrays}
        except zipfile.BadZipFile as error:
            raise ValueError(f"{path}: it is cut short or damaged ({error})") from None
        except _DAMAGED as error:
            raise ValueError(f"{path}: cannot read its arrays: {error}") from None
    if not found:
        expected = ", ".join(map(repr, wanted)) or "none"
        if isinstance(stored, np.ndarray):
            raise ValueError(f"{path}: say which input this is, with --input NAME=FILE; there are {expected}")
        raise ValueError(f"{path}: expected arrays named {expected}, got {', '.join(map(repr, arrays))}")
    return found


def _named_file(text: str) -> tuple[str | None, Path]:
    name, equals, path = text.partition("=")
    if equals and not Path(text).exists():
        return name, Path(path).expanduser()  # a shell leaves a ~ after = alone
    return None, Path(text)


def input_files(given: Sequence[str]) -> list[Path]:
    """Return the files of --input options."""
    return [path for _, path in map(_named_file, given)]


def read_inputs(given: Sequence[str], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the arrays of --input options, each of which is NAME=FILE or FILE."""
    inputs: dict[str, np.ndarray] = {}
    for name, path in map(_named_file, given):
        if name is not None:
            check_names([name], names, "input")
        arrays = read_arrays(path, names if name is None else [name])
        if twice := inputs.keys() & arrays.keys():
            raise ValueError(
                f"input {min(twice)!r} is given twice; for a run on each of many files, use --each"
            )
        inputs |= arrays
    return inputs


def check_target(path: Path, names: Sequence[str]) -> None:
    """Refuse, before any long work, a file that the outputs cannot go to."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"expected an output file that ends in .npy or .npz, got {path}")
    if path.suffix.lower() == ".npy" and len(names) > 1:
        raise ValueError(f"a .npy file holds one array, but the model has {len(names)} outputs: use .npz")
    formats.check_folder(path)


def check_not_read(targets: Iterable[Path], sources: Iterable[Path]) -> None:
    """Refuse to write over a file that the command reads, under whatever name or link."""

    def identity(path: Path) -> tuple[int, int]:
        status = path.stat()
        return status.st_dev, status.st_ino

    read = {identity(source): source for source in set(sources) if source.is_file()}
    for target in targets:
        if target.is_file() and (source := read.get(identity(target))):
            raise ValueError(f"writing {target} would overwrite {source}, which this command reads")


def pair_with_targets(given: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Return the files of --each, by the file in `folder` that each one's outputs go to."""
    paths: list[Path] = []
    for path in given:
        if not path.exists():
            raise FileNotFoundError(f"there is no file or folder {path}")
        # Not the hidden ones: macOS puts a ._NAME beside each file that it copies to another system's disk.
        found = sorted(p for p in path.glob("[!.]*") if p.suffix.lower() in _SUFFIXES)
        if path.is_dir() and not found:
            raise ValueError(f"there are no .npy or .npz files in {path}")
        paths += found or [path]
    if folder.is_file() or folder.suffix.lower() in _SUFFIXES:
        raise ValueError(f"with --each, expected a folder for --output, got {folder}")
    if folder.resolve() in {path.parent.resolve() for path in paths}:
        raise ValueError(f"outputs would overwrite or mix with the inputs in {folder}: choose another folder")
    sources: dict[Path, Path] = {}
    for path in paths:
        if (target := folder / f"{path.stem}.npz") in sources:
            raise ValueError(f"the outputs of both {sources[target]} and {path} would go to {target}")
        sources[target] = path
    return sources


def write_outputs(path: Path, outputs: Sequence[tuple[str, np.ndarray]]) -> None:
    """Write one array, or all by name. A name that repeats gets the output's position after it."""
    with formats.replacing(path) as draft, draft.open("wb") as file:
        if path.suffix.lower() == ".npy":
            np.save(file, outputs[0][1])
        else:
            _write_archive(file, outputs)


def _write_archive(file: BinaryIO, outputs: Sequence[tuple[str, np.ndarray]]) -> None:
    # numpy.savez takes the names as keywords, so it would misread an output called "file".
    with zipfile.ZipFile(file, "w") as archive:
        used: set[str] = set()
        for index, (name, array) in enumerate(outputs):
            while name in used:
                name = f"{name}_{index}"
            used.add(name)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
