"""The symbols that an object file needs from outside. LLVM's linker ends the process if one is missing."""

import ctypes
import struct
from collections.abc import Iterator

_PROCESS = ctypes.CDLL(None)
_FROM_THE_LINKER = {"_GLOBAL_OFFSET_TABLE_"}


def undefined_symbols(code: bytes) -> set[str]:
    """Return the C names that a 64-bit, little-endian object file uses and does not define."""
    read = {b"\x7fELF": _in_elf, b"\xcf\xfa\xed\xfe": _in_mach_o}[code[:4]]
    return {code[start : code.index(0, start)].decode() for start in read(code)} - _FROM_THE_LINKER


def missing_symbols(code: bytes) -> list[str]:
    """Return the undefined symbols that this process cannot supply."""
    return sorted(name for name in undefined_symbols(code) if not _is_in_process(name))


def _is_in_process(name: str) -> bool:
    try:
        _PROCESS[name]
    except AttributeError:
        return False
    return True


def _in_elf(code: bytes) -> Iterator[int]:
    """Yield where the name of each undefined symbol starts."""
    table, step, count = struct.unpack_from("<Q10xHH", code, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", code, table + step * index) for index in range(count)]
    for kind, start, size, names in sections:
        if kind == 2:  # SHT_SYMTAB
            for name, section in struct.iter_unpack("<I2xH16x", code[start : start + size]):
                if name and section == 0:  # SHN_UNDEF
                    yield sections[names][1] + name


def _in_mach_o(code: bytes) -> Iterator[int]:
    """Yield where the name of each undefined symbol starts, after the underscore that the format adds."""
    position = 32
    for _ in range(*struct.unpack_from("<I", code, 16)):
        command, size = struct.unpack_from("<II", code, position)
        if command == 2:  # LC_SYMTAB
            start, count, names = struct.unpack_from("<III", code, position + 8)
            for name, kind in struct.iter_unpack("<IB11x", code[start : start + 16 * count]):
                if kind == 1:  # N_UNDF | N_EXT
                    yield names + name + 1
        position += size
