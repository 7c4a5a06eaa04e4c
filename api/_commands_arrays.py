"""The .npy and .npz files that the command line reads and writes."""

import tokenize
import zipfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from treadle.executor import check_names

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
        if not file.read(6).startswith((np.lib.format.MAGIC_PREFIX, b"PK")):
            raise ValueError(
                f"{path}: expected a .npy or .npz file, as numpy.save and numpy.savez write them"
            )
        file.seek(0)
        try:
            stored = np.load(file, allow_pickle=False)
            arrays = {"": stored} if isinstance(stored, np.ndarray) else stored
            if len(arrays) == len(wanted) == 1 and next(iter(arrays)) in ("", "arr_0"):
                return dict(zip(wanted, arrays.values(), strict=True))
            found = {name: arrays[name] for name in wanted if name in arrays}
        except _DAMAGED as error:
            raise ValueError(f"{path}: cannot read its arrays: {error}") from None
    if not found:
        expected = ", ".join(map(repr, wanted)) or "none"
        if isinstance(stored, np.ndarray):
            raise ValueError(f"{path}: say which input this is, with --input NAME=FILE; there are {expected}")
        raise ValueError(f"{path}: expected arrays named {expected}, got {', '.join(map(repr, arrays))}")
    return found


def read_inputs(given: Sequence[str], names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the arrays of --input options, each of which is NAME=FILE or FILE."""
    inputs: dict[str, np.ndarray] = {}
    for text in given:
        name, equals, path = text.partition("=")
        if equals and not Path(text).exists():
            check_names([name], names, "input")
            arrays = read_arrays(Path(path).expanduser(), [name])  # a shell leaves a ~ after = alone
        else:
            arrays = read_arrays(Path(text), names)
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
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")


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
    if path.suffix.lower() == ".npy":
        with path.open("wb") as file:
            np.save(file, outputs[0][1])
        return
    # numpy.savez takes the names as keywords, so it would misread an output called "file".
    with zipfile.ZipFile(path, "w") as archive:
        used: set[str] = set()
        for index, (name, array) in enumerate(outputs):
            while name in used:
                name = f"{name}_{index}"
            used.add(name)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
