"""MXNet's .params files: a list of arrays and a list of names, in every generation of its records."""

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from treadle.graph import as_shape

from ..checked_json import brief
from ..refusals import reading

MAGIC = struct.pack("<Q", 0x112)
DTYPES = dict(enumerate(["<f4", "<f8", "<f2", "u1", "<i4", "i1", "<i8", "?", "<i2", "<u2", "<u4", "<u8"]))

_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_MAX_RANK = 32


class _Reader:
    """A file that is never asked for more than it has left, so a false size allocates nothing."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.left = os.fstat(file.fileno()).st_size

    def need(self, count: int, what: str) -> None:
        if count > self.left:
            raise ValueError(
                f"the file is cut short or damaged: {count:,} bytes are needed for {what}, "
                f"and {self.left:,} are left"
            )

    def array(self, shape: tuple[int, ...], dtype: DTypeLike, what: str) -> np.ndarray:
        self.need(math.prod(shape) * np.dtype(dtype).itemsize, what)
        result = np.empty(as_shape(shape), dtype)
        if self._file.readinto(result.reshape(-1).view(np.uint8)) != result.nbytes:  # type: ignore[attr-defined]
            raise ValueError("the file changed while it was being read")
        self.left -= result.nbytes
        return result

    def numbers(self, layout: str, what: str) -> tuple[Any, ...]:
        return struct.unpack(layout, self.array((struct.calcsize(layout),), np.uint8, what).data)


def _record(reader: _Reader, what: str) -> np.ndarray | None:
    """Read one array. None is one that was saved before it had a shape."""
    (first,) = reader.numbers("<I", what)
    if first in (_V2, _V3) and (storage := reader.numbers("<i", what)[0]) != 0:
        raise ValueError(f"{what} has storage type {storage}, and only dense arrays (0) are supported")
    versioned = first in (_V1, _V2, _V3)
    rank = reader.numbers("<i", what)[0] if versioned else first
    if rank == (-1 if first == _V3 else 0):
        return None
    if not 0 <= rank <= _MAX_RANK:
        raise ValueError(f"{what} is damaged: it claims {rank} dimensions")
    shape = reader.numbers(f"<{rank}{'q' if versioned else 'I'}", what)
    if min(shape, default=0) < 0:
        raise ValueError(f"{what} is damaged: it claims shape {shape}")
    _device, _number, code = reader.numbers("<3i", what)
    if code not in DTYPES:
        raise ValueError(f"{what} has dtype {'bfloat16' if code == 12 else code}, which is not supported")
    if DTYPES[code] == "?":  # kernels count on a bool being 0 or 1
        return np.asarray(reader.array(shape, np.uint8, what) != 0)
    return reader.array(shape, DTYPES[code], f"{what} of shape {shape}")


def _contents(reader: _Reader) -> tuple[list[str], list[np.ndarray | None]]:
    start = bytes(reader.array((8,), np.uint8, "the header"))
    if start != MAGIC:
        hint = "; it looks like JSON" if b"{" in start else ""
        raise ValueError(f"this is not an MXNet .params file, since it starts with {start!r}{hint}")
    _reserved, count = reader.numbers("<2Q", "the header")
    reader.need(4 * count, f"{count:,} arrays")
    arrays = [_record(reader, f"array {index}") for index in range(count)]
    (named,) = reader.numbers("<Q", "the names")
    if named not in (0, count):
        raise ValueError(f"the file is damaged: it has {named:,} names for {count:,} arrays")
    texts = (reader.array(reader.numbers("<Q", "a name"), np.uint8, "a name") for _ in range(named))
    names = [bytes(text).decode() for text in texts]
    if reader.left:
        raise ValueError(f"the file is too long or damaged: {reader.left:,} bytes follow its last name")
    if named != count:
        raise ValueError(f"its {count} arrays have no names, so it is not a checkpoint")
    return names, arrays


def bare(name: str) -> str:
    """Return a parameter's name without the mark that checkpoints put in front of it."""
    return name[4:] if name.startswith(("arg:", "aux:")) else name


def read_params(path: Path) -> dict[str, np.ndarray]:
    """Return a checkpoint's arrays by the names of their variables."""
    params: dict[str, np.ndarray] = {}
    with reading(path), path.open("rb") as file:
        names, arrays = _contents(_Reader(file))
        for name, array in zip(map(bare, names), arrays, strict=True):
            if array is None:
                continue
            # Gluon writes a shared parameter once for each block that uses it.
            if name in params and not np.array_equal(params[name], array, equal_nan=True):
                raise ValueError(f"two different arrays are named {brief(name)}")
            params.setdefault(name, array)
    return params
