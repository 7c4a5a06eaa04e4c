"""Getting pages from the system and giving them back. Only Linux is asked; elsewhere nothing happens."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence

_IN_MEMORY = 0x01021994, 0x858458F6  # the types of tmpfs and ramfs, where a file would gain nothing
_SPARE = 2**30  # bytes that are left free on the disk
_LARGE_PAGE = 2**21  # the system gives up a large page only as a whole
_PIECE = 2**24  # bytes that are copied at a time
_PAGE_OUT = 21  # MADV_PAGEOUT, which loses no contents. Linux before 5.4 refuses it
_POPULATE = 23  # MADV_POPULATE_WRITE, since Linux 5.14
_LARGE_PAGES, _SMALL_PAGES = 14, 15  # MADV_HUGEPAGE and MADV_NOHUGEPAGE


@functools.cache
def _libc(kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    libc, word, flags = kind(None), ctypes.c_ssize_t, ctypes.c_int
    libc.mmap.argtypes, libc.mmap.restype = [word, word, flags, flags, flags, word], word
    libc.munmap.argtypes, libc.madvise.argtypes = [word, word], [word, word, flags]
    libc.mincore.argtypes = [word, word, word]
    return libc


def _advise(address: int, length: int, advice: int) -> None:
    """Give advice on the whole pages among some bytes."""
    start, end = address + -address % mmap.PAGESIZE, address + length - (address + length) % mmap.PAGESIZE
    if sys.platform == "linux" and start < end:
        _libc().madvise(start, end - start, advice)


def choose_pages(address: int, length: int, *, large: bool) -> None:
    """Say which pages some memory should get. The system slowly merges small ones where large are wanted."""
    _advise(address, length, _LARGE_PAGES if large else _SMALL_PAGES)


def populate(address: int, length: int) -> None:
    """Get the pages of memory that is about to be written, which for small ones halves their cost.

    Meanwhile other threads cannot map or unmap anything, so this suits a few megabytes at a time.
    """
    if sys.platform == "linux" and not _is_resident(address + length - mmap.PAGESIZE):
        _advise(address, length, _POPULATE)


def _is_resident(address: int) -> bool:
    """This keeps the GIL, which takes far longer to get back than the answer."""
    answer = ctypes.c_ubyte()
    _libc(ctypes.PyDLL).mincore(address - address % mmap.PAGESIZE, 1, ctypes.addressof(answer))
    return bool(answer.value & 1)


def _is_on_disk(folder: str) -> bool:
    fields = (ctypes.c_ulong * 32)()  # room for a `struct statfs`, which starts with the type
    return _libc().statfs(os.fsencode(folder), fields) == 0 and fields[0] not in _IN_MEMORY


def _folder() -> str | None:
    if chosen := os.environ.get("TREADLE_SPILL_DIR"):
        return None if chosen.lower() == "none" else chosen
    return next(filter(_is_on_disk, [tempfile.gettempdir(), "/var/tmp"]), None)


def _in_pages(length: int) -> int:
    return length + -length % mmap.PAGESIZE


class Spill:
    """Writable memory whose first contents lie in an unnamed file, so that it need not stay resident.

    Mapping a model's own file would save a copy, but anyone may overwrite that or cut it short. The mapping
    is private, so a write changes neither the file nor what a forked process sees.
    """

    def __init__(self, capacity: int) -> None:
        """Raise OSError if this system has no place for such a file."""
        if sys.platform != "linux" or (folder := _folder()) is None:
            raise OSError("there is no folder to spill to")
        disk = os.statvfs(folder)
        if disk.f_bavail * disk.f_frsize < capacity + _SPARE:
            raise OSError(f"{folder} is nearly full")
        capacity = _in_pages(capacity)
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0))
            self._file.truncate(capacity)
            # Python's own mapping would keep a descriptor, and a model may have hundreds of files.
            access = mmap.PROT_READ | mmap.PROT_WRITE
            self.address = _libc().mmap(0, capacity, access, mmap.MAP_PRIVATE, self._file.fileno(), 0)
            if self.address == -1:
                raise OSError("the file cannot be mapped")
            self.capacity, self._used = capacity, 0
            weakref.finalize(self, _libc().munmap, self.address, capacity).atexit = False
            stack.pop_all()

    def copy(self, descriptor: int, ranges: Sequence[range], is_read_whole: bool) -> list["Spilled"]:
        """Copy ranges of an open file's bytes: one of any length, or a few hundred that lie close together.

        What will be read whole gets large pages. Otherwise one byte would make a large page resident.
        """
        # Each has pages of its own, since a page that has been written no longer follows the file.
        places = [*itertools.accumulate((_in_pages(len(each)) for each in ranges), initial=self._used)]
        if (end := places.pop()) > self.capacity:
            raise OSError("the spill is full")
        self._used = end
        if len(ranges) > 1:
            self._write(descriptor, ranges, places[0], is_read_whole)
        else:
            for done in range(0, len(ranges[0]), _PIECE):
                self._write(descriptor, [ranges[0][done : done + _PIECE]], places[0] + done, is_read_whole)
        return [Spilled(self, place, len(each)) for place, each in zip(places, ranges, strict=True)]

    def _write(self, descriptor: int, ranges: Sequence[range], place: int, is_read_whole: bool) -> None:
        # Large pages are far quicker to map and to release, and a long write gets them if its source is all
        # mapped. Only the system reads that mapping, so a file that is cut short gives an error, not SIGBUS.
        low, high = min(each.start for each in ranges), max(each.stop for each in ranges)
        low, count = low - low % mmap.PAGESIZE, sum(_in_pages(len(each)) for each in ranges)
        if count >= _LARGE_PAGE:  # quicker than having the write find room
            os.posix_fallocate(self._file.fileno(), place, count)
        try:
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE * is_read_whole
            source = mmap.mmap(descriptor, high - low, flags, mmap.PROT_READ, offset=low)
        except ValueError:
            raise OSError("the file ends early") from None
        with source, contextlib.ExitStack() as views:
            buffers: list[memoryview | bytes] = []
            for each in ranges:
                view = views.enter_context(memoryview(source)[each.start - low : each.stop - low])
                buffers += view, bytes(-len(each) % mmap.PAGESIZE)
            if os.pwritev(self._file.fileno(), buffers, place) != count:
                raise OSError("the file ends early, or the disk is full")

    def close(self) -> None:
        """End the copying. The file lasts as long as this object."""
        self._file.close()
        self.release(0, self._used)  # a reader may have looked at weights, to pack them

    def release(self, place: int, length: int) -> None:
        """Let some bytes and their neighbours leave resident memory until they are next used."""
        start, end = place - place % _LARGE_PAGE, place + length + -(place + length) % _LARGE_PAGE
        _advise(self.address + start, min(end, self.capacity) - start, _PAGE_OUT)


class Spilled:
    """Some bytes of a spill, which NumPy can take as an array."""

    def __init__(self, spill: Spill, place: int, length: int) -> None:
        data = spill.address + place, False
        self.__array_interface__ = {"data": data, "shape": (length,), "typestr": "|u1", "version": 3}
        self.release = functools.partial(spill.release, place, length)  # which keeps the spill alive


def release_heap() -> None:
    """Return the allocator's free pages to the system. Reading or planning a model leaves many."""
    if sys.platform == "linux" and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(ctypes.c_size_t(0))
