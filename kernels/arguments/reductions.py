"""The arguments of the kernels for reductions, scans and row normalisation."""

from .declaration import Address, Arguments, Items, KernelOf, Opaque, OptionalAddress, OptionalKernelOf
from .elementwise import Operand, Rows

FOLD_SCRATCH = 2048  # bytes at the start of the scratch memory, in which `dsl.blocks.Rows` combines rows
ABREAST = 4  # rows that a worker can read side by side, if its state has one field
# How the results lie in a block, and what else a worker is asked to do, in the place of a tile number
ROWS, COLUMNS, ROWS_ABREAST, MERGE, FINISH = range(5)


class Job(Arguments, kernels=["reduce.reduce", "scan.cumsum", "scan.topk"]):
    """What the driver gives a worker: a block of `size` elements for each of `count` results."""

    data: int  # the block's address; for MERGE that of the other states; for FINISH where the results go
    row_step: int  # bytes
    following: int  # bytes from a block of columns to the next, or 0 if they are not to be prefetched
    size: int
    count: int
    states: int  # their address
    field_step: int  # bytes between the fields of the states, and between the worker's numbered results
    seen: int  # elements that the states already hold, for each result
    position: int  # of the block's first element; the next two lead to the next element and the next result
    element_step: int
    result_step: int
    options: int  # the address of the worker's own arguments: one of the next three declarations


class ReduceOptions(Arguments):
    divisor: float  # of a sum or a variance
    root: int  # whether to take the square root of a variance


class CumsumOptions(Arguments):
    result: Address


class TopkOptions(Arguments):
    values: Address
    indices: Address
    stride: int  # of both, along the axis
    k: int
    length: int  # of the axis
    invert: int  # -1, which inverts the keys, to keep the largest; 0 to keep the smallest
    capacity: int  # entries in the buffer of candidates


class Axis(Arguments):
    size: int
    steps: Items[int]  # bytes for each input, then the step of the position, then bytes for each output


class Output(Arguments):
    result: int  # which of the worker's results
    store: KernelOf[Rows]  # converts it to the output's dtype
    address: Address
    step: int  # elements between neighbouring results


class Drive(Arguments, kernels=["reduce.drive"]):
    """One pass over a reduction's index space. `lowering.reductions.cuts.Tiling` explains the tiles."""

    worker: KernelOf[Job]
    options: Opaque
    loader: OptionalKernelOf[Rows]  # computes a block from the inputs, unless the only one is read in place
    inputs: Items[Operand]
    outputs: Items[Output]  # none unless this pass finishes the results
    finishes: int  # whether the worker has to make the results, which are otherwise the states themselves
    item: int  # bytes in an element of a block
    axes: Items[Axis]  # the first `kept` tell results apart, the rest are reduced; each group innermost first
    kept: int
    task: int  # ROWS or ROWS_ABREAST if each row of a block belongs to one result, and otherwise COLUMNS
    is_dealt: int  # whether the rows are dealt out to the blocks in turn, rather than cut into runs
    following: int  # these four and `field_step` are as in `Job`
    position: int
    element_step: int
    result_step: int
    field_step: int
    width: int
    depth: int
    runs: int
    kept_runs: int  # as `runs`, for the first kept axis
    chunks: int
    tile_chunks: int
    blocks: int
    part_blocks: int
    accumulator: OptionalAddress  # the states by slot and chunk; without it they are in scratch memory
    slots: int  # of the accumulator, to merge into its first
    state_bytes: int  # for one chunk
    state_offset: int  # in the scratch memory, past the worker's part and the driver's


class Normalise(Arguments, kernels=["normalise.softmax"]):
    """Rows of `length` adjacent elements. Those of the result `y` have no gaps between them."""

    x: Address
    row_step: int  # bytes
    y: Address
    length: int
    rows: int
    tile_rows: int
    group_rows: int  # that go through the passes together


class LayerNorm(Normalise, kernels=["normalise.layer_norm"]):
    gamma: Address
    beta: Address
    eps: float


class RmsNorm(Normalise, kernels=["normalise.rms_norm"]):
    gamma: OptionalAddress
    eps: float


class NormGradient(Normalise, kernels=["normalise.norm_gradient"]):
    """`y` gets the gradient of `x`, from `g`, which is that of the norm's result and is laid out as `y`."""

    g: Address
    gamma: Address
    eps: float
    shares: Address  # [tile, 2, length]: each tile's terms of the gradients of gamma and beta


class Cumprod(Arguments, kernels=["scan.cumprod"]):
    """Dense `x` and `y` of shape (outer, size, inner). A tile takes part of the first and last axes."""

    x: Address
    y: Address
    outer: int
    size: int
    inner: int
    tile_outer: int
    tile_inner: int
