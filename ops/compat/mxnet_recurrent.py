"""MXNet's RNN operator, whose vector of weights can be cut up only once the input's size is known."""

import itertools
import math

from treadle.graph import T
from treadle.graph.checks import expect_rank, floating, integer

from ..composite import partial_composite
from ..nn.recurrent import Sizes, recurrent_layers
from ..shapes import concatenate

MOST_LAYERS = 1024


@partial_composite(
    dtype=lambda x, lengths, *others, mode, **_: [floating(x, *others)] * (3 if mode == "lstm" else 2),
    outputs=lambda mode, **_: 3 if mode == "lstm" else 2,
    expects={1: "int64"},
)
def mx_rnn(
    x: T, lengths: T, h: T, c: T, *pieces: T, mode: str, hidden: int, projected: int | None, layers: int,
    bidirectional: bool, dropout: float, cell_clip: tuple[float, float] | None,
) -> list[T]:  # fmt: skip
    """Run the layers. The `pieces`, end to end, are the matrices by layer and direction, then the biases."""
    floating(*[operand.dtype for operand in (x, h, c, *pieces)])
    expect_rank("inputs (time, batch, features)", x.shape, 3)
    if integer(layers, "the number of layers", 1) > MOST_LAYERS:
        raise ValueError(f"expected at most {MOST_LAYERS} layers, got {layers}")
    directions, group = 2 if bidirectional else 1, 4 if projected is None else 5
    width = integer(hidden if projected is None else projected, "the size of the state", 1)
    sizes = Sizes(layers * directions, directions, integer(hidden, "the size of the state", 1), width)
    shapes = sizes.weights(mode, group, int(x.shape[2]))
    order = sorted(range(len(shapes)), key=lambda index: len(shapes[index]) == 1)
    counts, given = [math.prod(shapes[index]) for index in order], [int(math.prod(p.shape)) for p in pieces]
    if sum(given) != sum(counts):
        raise ValueError(f"expected {sum(counts)} parameters for {x.shape[2]} features, got {sum(given)}")
    if given != counts:  # a weight that is a piece of its own stays a parameter, and so is packed only once
        whole = (pieces[0] if len(pieces) == 1 else concatenate(pieces)).ravel()
        edges = itertools.pairwise(itertools.accumulate(counts, initial=0))
        pieces = tuple(whole[start:end] for start, end in edges)
    weights = {index: piece.reshape(shapes[index]) for index, piece in zip(order, pieces, strict=True)}
    return recurrent_layers(
        x, lengths, h, c, *[weights[index] for index in range(len(shapes))], mode=mode, group=group,
        direction="both" if bidirectional else "forward", hidden_size=hidden, batch_first=False,
        dropout=dropout, cell_clip=cell_clip,
    )  # fmt: skip
