"""What kernels need to work together: sequentially consistent atomics, a clock, and waiting."""

import platform

from llvmlite import ir

from .memory import Memory
from .simd import Vec, builders, call, constant
from .trace import helper, traced

SPINS = 400  # idle rounds before a thread yields its core
_YIELDS = 4000  # and before it sleeps


@traced
def atomic_add(address: Vec, amount: Vec) -> Vec:
    """Add to the int64 at an address, and return what it was."""
    slot = Memory(address, "int64").at(0)
    return Vec(builders[-1].atomic_rmw("add", slot, amount.astype("int64").value, "seq_cst"), "int64")


@traced
def atomic_read(address: Vec) -> Vec:
    """Return the int64 at an address."""
    return Vec(builders[-1].load_atomic(Memory(address, "int64").at(0), "seq_cst", 8), "int64")


@traced
def atomic_write(address: Vec, value: Vec) -> None:
    """Set the int64 at an address."""
    builders[-1].store_atomic(value.astype("int64").value, Memory(address, "int64").at(0), "seq_cst", 8)


@traced
def pause() -> None:
    """Tell the processor that this thread is spinning."""
    if platform.machine() == "x86_64":
        call("llvm.x86.sse2.pause", ir.VoidType())


@traced
def _rest(sleep: Vec) -> None:
    with builders[-1].if_else(sleep.value) as (long, short):
        with long:
            call("usleep", ir.IntType(32), ir.IntType(32)(50))
        with short:
            call("sched_yield", ir.IntType(32))


@traced
def now(clock: Vec) -> Vec:
    """Return the nanoseconds on the clock with this id."""
    time = Memory.on_stack("int64", 2)
    call("clock_gettime", ir.IntType(32), clock.astype("int32").value, time.at(0))
    return time[0] * constant(10**9, "int64") + time[1]


@traced
def this_thread() -> Vec:
    """Return what `threading.get_ident` gives on this thread."""
    return Vec(call("pthread_self", ir.IntType(64)), "int64")


@helper
def back_off(idle: int) -> None:
    """Wait a little, and longer after many idle rounds."""
    if idle < SPINS:
        pause()
    else:
        _rest(idle > SPINS + _YIELDS)
