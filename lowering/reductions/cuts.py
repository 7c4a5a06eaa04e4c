"""Cutting a reduction's index space into blocks and tiles.

They follow from the shape, the strides and the processor alone, so the number of threads never changes a
result. Every choice here is a number, and so leaves no guard.
"""

import math
from typing import NamedTuple

from treadle.graph.sizes import if_less, larger, smaller
from treadle.kernels import target
from treadle.kernels.arguments.reductions import ABREAST, COLUMNS, ROWS, ROWS_ABREAST

from ..layout import ceil_div
from .index_space import Space

TILE = 2**15  # elements: enough to outweigh scheduling a tile, few enough to share among threads
_TILES = 64  # a reduction with fewer results than fill this many tiles also cuts its reduced axes
_PART = 128  # the fewest elements of each result in such a part
_STAGED = 4096  # elements in a block that a loader writes, which stays in the first cache level
_WIDEST, _TALLEST = 2048, 512  # results in a chunk of columns, and of rows
_LANES = 64  # states are padded to the widest vector
# Elements that are taken to come from the second cache level, from the third for sure, and from any
_NEAR, _SURELY_CACHED, _CACHED = 2**18, 2**20, 2**22
_DEALT = 256  # elements in a row from which dealing pays for the shallower blocks


class Blocks(NamedTuple):
    """What a worker gets at a time: up to `depth` elements for each of up to `width` results.

    The rows of a block are neighbours, unless they are dealt out to the blocks in turn. Then each goes on
    where that of the last block ended. So the processor sees a few long streams, which it reads faster than
    one, and much faster than many short ones.
    """

    task: int  # as `Drive` has it
    is_dealt: int
    width: int
    depth: int
    runs: int  # into which the first reduced axis is cut


class Tiling(NamedTuple):
    """How an index space is cut up. The first fields are those of `Blocks`.

    The results are cut into `chunks`, and a chunk's elements into `blocks`. A tile takes `tile_chunks`
    chunks, and of each one part, which is `part_blocks` blocks.
    """

    task: int
    is_dealt: int
    width: int
    depth: int
    runs: int
    chunks: int
    tile_chunks: int
    blocks: int
    part_blocks: int

    @property
    def parts(self) -> int:
        return ceil_div(self.blocks, self.part_blocks)

    @property
    def field_step(self) -> int:
        return 8 * _LANES * ceil_div(self.width, _LANES)


def is_near(space: Space) -> int:
    """Return 1 if a space is so small that prefetching it would only take time, and otherwise 0."""
    return if_less(space.results * space.extent, _NEAR, 1, 0)


def _evenly(size: int, most: int, unit: int = 1) -> int:
    """Return the length, in whole units, of the fewest runs of up to `most` that cover `size`."""
    return smaller(size, unit * ceil_div(size, unit * ceil_div(size, most)))


def _rows(space: Space, item: int, fields: int, direct: bool, may_deal: bool) -> Blocks:
    """Return the blocks of a space whose rows each belong to one result."""
    across, along, size = space.sizes[0], space.sizes[space.kept], space.results * space.extent
    depth = smaller(along, 4 * _STAGED if direct and item < 8 else _STAGED)
    # A chunk costs as much as a few thousand elements, so many whole rows make larger ones.
    tile = if_less(along, space.extent, TILE, smaller(4 * TILE, larger(TILE, size // 16)))
    rows = if_less(depth, along, 1, (tile if direct else _STAGED) // depth)
    chunks = ceil_div(across, smaller(rows, _TALLEST))
    width = ceil_div(across, if_less(chunks, 3, chunks, 2 * ceil_div(chunks, 2)))
    in_turn = Blocks(ROWS, 0, width, depth, ceil_div(along, depth))
    if not may_deal or fields > 1 or target().is_late_zen:
        return in_turn
    depth = _evenly(along, _STAGED, _LANES)
    abreast = Blocks(ROWS_ABREAST, 1, _evenly(across, ABREAST), depth, ceil_div(along, depth))
    # That suits a space well past the caches, with long rows, and so many that the chunks are nearly full.
    margin = smaller(size - 2 * _CACHED, smaller(along * item - 4 * _DEALT, across - 4 * ABREAST))
    return Blocks(*(if_less(margin, 0, *either) for either in zip(in_turn, abreast, strict=True)))


def _columns(space: Space, fields: int, direct: bool, may_deal: bool) -> Blocks:
    """Return the blocks of a space whose rows run across results."""
    across, along, size = space.sizes[0], space.sizes[space.kept], space.results * space.extent
    # Chunks are of about one width. Where the rows are too few to cut, narrow ones give threads tiles.
    narrow = smaller(_WIDEST, larger(512 if fields == 1 else 256, TILE // space.extent))
    widest = if_less(size, _CACHED, if_less(space.extent, 2 * _PART, narrow, _WIDEST), _WIDEST)
    width = _evenly(across, widest if direct else 256, _LANES)
    # One stream is enough for much arithmetic, and the best for a late Zen.
    least = 2 * _DEALT if target().is_late_zen else _DEALT
    is_dealt = if_less(width, least, 0, 1) if may_deal and fields <= 2 else 0
    # Each row of a block is a stream, unless the rows are so short that they make one. A cache serves more
    # streams than memory does, and a state of many fields is dear to merge.
    streams = if_less(size, _CACHED, 32, 16) if fields > 2 else if_less(size, _SURELY_CACHED, 16, 8)
    runs = ceil_div(along, larger(if_less(64, along, streams, 16), _STAGED // larger(width, 16)))
    odd = runs // 2 * 2 + 1  # rows that lay a power of two apart would compete for one set of a cache
    depth = ceil_div(along, if_less(is_dealt, 1, runs, odd))
    return Blocks(COLUMNS, is_dealt, width, depth, if_less(is_dealt, 1, ceil_div(along, depth), odd))


def blocks_of(space: Space, item: int, fields: int, direct: bool, in_order: bool = False) -> Blocks:
    """Return the blocks for elements of `item` bytes and states of so many `fields`.

    They are `direct` if they are read in place, rather than by a loader.
    """
    manner = fields, direct, direct and not in_order
    return _columns(space, *manner) if space.columns else _rows(space, item, *manner)


def tiled(space: Space, blocks: Blocks, whole: bool = False) -> Tiling:
    """Group blocks into tiles. With `whole`, one tile sees all the elements of a result."""
    chunks = ceil_div(space.sizes[0], blocks.width) * math.prod(space.sizes[1 : space.kept])
    count, work = blocks.runs * math.prod(space.sizes[space.kept + 1 :]), blocks.width * space.extent
    most = 1 if whole else smaller(smaller(_TILES // chunks, work // TILE), space.extent // _PART)
    cuts = larger(1, most // 2 * 2)  # three parts would take two threads as long as four
    return Tiling(*blocks, chunks, larger(1, TILE // work), count, ceil_div(count, cuts))


def loaded_like(space: Space, model: Tiling) -> Tiling:
    """Return the tiling for a loader that folds each result's elements as `model` does."""
    fewest = if_less(model.task, ROWS_ABREAST, 1, ABREAST)
    width = smaller(space.sizes[0], smaller(_TALLEST, larger(fewest, _STAGED // model.depth)))
    is_dealt = model.is_dealt if space.columns else 0  # whole rows may come in any order
    own = tiled(space, Blocks(model.task, is_dealt, width, model.depth, model.runs))
    return own._replace(part_blocks=model.part_blocks)


def continuing(space: Space, blocks: Blocks, first: Tiling) -> Tiling:
    """Return the tiling of more elements for the same results, whose states lie as `first` left them."""
    blocks = blocks._replace(width=first.width)
    if not space.columns:
        blocks = blocks._replace(task=first.task, is_dealt=first.is_dealt)
    own = tiled(space, blocks)
    return own._replace(part_blocks=ceil_div(own.blocks, first.parts))
