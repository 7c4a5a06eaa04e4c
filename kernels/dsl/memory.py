"""Loads and stores for traced code. Nothing here checks bounds."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from .simd import Vec, branch, builders, call, constant, first_lanes, llvm_type, smaller

_I32 = ir.IntType(32)


def _as_index(index: Vec | int) -> Vec:
    return index.astype("int64") if isinstance(index, Vec) else constant(index, "int64")


def repeat(count: Vec | int, body: Callable[[Vec], None]) -> None:
    """Emit a loop that calls `body(i)` for each i below `count`."""
    builder, stop = builders[-1], _as_index(count)
    origin, head = builder.block, builder.append_basic_block()
    builder.branch(head)
    builder.position_at_end(head)
    index = Vec(builder.phi(stop.value.type), "int64")
    index.value.add_incoming(stop.value.type(0), origin)
    with builder.if_then((index < stop).value):
        body(index)
        index.value.add_incoming(builder.add(index.value, stop.value.type(1), flags=["nsw"]), builder.block)
        builder.branch(head)


def on_stack(kind: ir.Type, count: int | None = None, is_zeroed: bool = False) -> ir.Value:
    """Return a pointer to room that lasts until the function returns. It is zeroed once, if at all."""
    with builders[-1].goto_entry_block():
        room = builders[-1].alloca(kind, count)
        if is_zeroed:
            builders[-1].store(kind(None), room)
    return room


class Memory:
    """Elements of one dtype from an address on."""

    def __init__(self, address: Vec | ir.Value, dtype: DTypeLike) -> None:
        self.dtype = np.dtype(dtype)
        self._stored = np.dtype("uint8") if self.dtype.kind == "b" else self.dtype
        kind = llvm_type(self._stored).as_pointer()
        self.value = builders[-1].inttoptr(address.value, kind) if isinstance(address, Vec) else address

    @classmethod
    def on_stack(cls, dtype: DTypeLike, count: int) -> "Memory":
        """Return room for `count` elements that lasts until the kernel returns."""
        stored = np.dtype("uint8" if np.dtype(dtype).kind == "b" else dtype)
        slot = on_stack(ir.ArrayType(llvm_type(stored), count), is_zeroed=True)
        return cls(builders[-1].bitcast(slot, llvm_type(stored).as_pointer()), dtype)

    @staticmethod
    def stack_bytes(count: int) -> Vec:
        """Return the address of room that is not zeroed. LLVM takes minutes over zeroing a large array."""
        return Memory(on_stack(ir.IntType(8), count), "uint8").address

    def at(self, index: Vec | int, lanes: int = 0) -> ir.Value:
        """Return LLVM's pointer to the element, or the vector, at `index`."""
        element = builders[-1].gep(self.value, [_as_index(index).value])
        return builders[-1].bitcast(element, llvm_type(self._stored, lanes).as_pointer())

    def skip(self, count: Vec | int) -> "Memory":
        """Return the elements from number `count` on."""
        return Memory(self.at(count), self.dtype)

    @property
    def address(self) -> Vec:
        """The address of the first element."""
        return Vec(builders[-1].ptrtoint(self.value, ir.IntType(64)), "int64")

    def __getitem__(self, index: Vec | int) -> Vec:
        return self.load(index, 0)

    def __setitem__(self, index: Vec | int, value: Vec | float) -> None:
        self.store(index, value if isinstance(value, Vec) else constant(value, self.dtype))

    def load(self, index: Vec | int, lanes: int, count: Vec | None = None) -> Vec:
        """Read `lanes` adjacent elements. With `count`, touch only that many and give 0 for the rest."""
        if count is not None:
            return branch(
                count >= lanes,
                lambda: self.load(index, lanes),
                lambda: self.load_where(index, first_lanes(count, lanes)),
            )
        loaded = builders[-1].load(self.at(index, lanes), align=self._stored.itemsize)
        return Vec(loaded, self._stored, lanes).astype(self.dtype)

    def load_where(self, index: Vec | int, mask: Vec) -> Vec:
        """Read the lanes of a mask, and give 0 for the rest."""
        rest = constant(0, self._stored, mask.lanes)
        operands = self.at(index, mask.lanes), _I32(self._stored.itemsize), mask.value, rest.value
        loaded = call(f"llvm.masked.load.{rest.suffix}.p0", rest.value.type, *operands)
        return rest.like(loaded).astype(self.dtype)

    def store(self, index: Vec | int, value: Vec, count: Vec | None = None) -> None:
        """Write a scalar or vector, converted to this dtype. With `count`, touch only that many elements."""
        data = value.astype(self.dtype)
        if count is None:
            return self.store_where(index, data, None)
        branch(
            count >= data.lanes,
            lambda: self.store_where(index, data, None),
            lambda: self.store_where(index, data, first_lanes(count, data.lanes)),
        )

    def store_where(self, index: Vec | int, value: Vec, mask: Vec | None) -> None:
        """Write the lanes of a mask, or all."""
        data = value.astype(self.dtype).astype(self._stored)
        place, size = self.at(index, data.lanes), self._stored.itemsize
        if mask is None:
            builders[-1].store(data.value, place, align=size)
        else:
            operands = data.value, place, _I32(size), mask.value
            call(f"llvm.masked.store.{data.suffix}.p0", ir.VoidType(), *operands)

    def stream(self, index: Vec | int, value: Vec) -> None:
        """Write a vector past the caches, at a multiple of its size. An atomic update makes it visible."""
        builder, size = builders[-1], value.lanes * self.dtype.itemsize
        store = builder.store(value.value, self.at(index, value.lanes), align=size)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))

    def gather(self, start: Vec, stride: Vec, lanes: int, count: Vec) -> Vec:
        """Read up to `count` elements `stride` apart, from number `start` on. Other lanes hold any value."""

        def scattered() -> Vec:
            # Lane by lane in registers. A vector read of what was just stored in pieces would stall.
            builder, first, last = builders[-1], self.skip(start * stride), count - 1
            vector = first[0].splat(lanes)
            for lane in range(1, lanes):
                element = first[smaller(last, lane) * stride].value
                vector = vector.like(builder.insert_element(vector.value, element, _I32(lane)))
            return vector

        return branch(
            stride == 1,
            lambda: self.load(start, lanes, count),
            lambda: branch(stride == 0, lambda: self[0].splat(lanes), scattered),
        )

    def scatter(self, start: Vec, stride: Vec, value: Vec, count: Vec) -> None:
        """Write up to `count` lanes `stride` apart, from element number `start` on."""

        def scattered() -> None:
            buffer = Memory.on_stack(self.dtype, value.lanes)
            buffer.store(0, value)
            repeat(smaller(count, value.lanes), lambda i: self.store((start + i) * stride, buffer[i]))

        branch(stride == 1, lambda: self.store(start, value, count), scattered)

    def prefetch(self, index: Vec | int, locality: int = 3, to_write: bool = False) -> None:
        """Ask for a cache line early, into the first level (3) or the second (2). Any address is safe."""
        line = builders[-1].bitcast(self.at(index), ir.IntType(8).as_pointer())
        call("llvm.prefetch.p0", ir.VoidType(), line, _I32(int(to_write)), _I32(locality), _I32(1))
