"""Einstein summation, as sums, transposes and batched matrix products."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treadle.graph import UNKNOWN, NotKnown, Plain, T, Tensor, apply, define
from treadle.graph.checks import broadcast, promoted

from ..shapes import broadcast_to, moveaxis

__all__ = ["einsum"]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")

Label = str | int  # a letter, or the place of an axis in the ellipsis, counted from its end


class _Factor(NamedTuple):
    """A tensor and the label of each of its axes."""

    x: Tensor
    labels: list[Label]

    def arranged(self, *groups: Sequence[Label]) -> Tensor:
        """Return the tensor with its axes in the order of `groups`, each group joined into one."""
        sizes = dict(zip(self.labels, self.x.shape, strict=True))
        ordered = self.x.transpose([self.labels.index(label) for group in groups for label in group])
        return ordered.reshape([math.prod(sizes[label] for label in group) for group in groups])

    def keeping(self, needed: set[Label]) -> "_Factor":
        """Sum over the axes whose labels are not `needed`."""
        axes = tuple(axis for axis, label in enumerate(self.labels) if label not in needed)
        if not axes:
            return self
        total = self.x.sum(axis=axes).astype(self.x.dtype, copy=False)
        return _Factor(total, [label for label in self.labels if label in needed])


def _parse(term: str, rank: int | None, spare: int = 0) -> list[Label]:
    match = _TERM.fullmatch(term)
    if not match:
        raise ValueError(f"expected letters and at most one ... for each tensor, got {term!r}")
    head, dots, tail = match.groups()
    if rank is not None:
        spare = rank - len(head + tail)
        if spare < 0 or (spare and not dots):
            raise ValueError(f"expected subscripts for {rank} axes, got {term!r}")
    return [*head, *range(-spare if dots else 0, 0), *tail]


def _diagonals(x: Tensor, labels: list[Label]) -> _Factor:
    """Merge the axes that share a label."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        x = moveaxis(x, pair, (-2, -1))
        size = x.shape[-1]
        if x.shape[-2] != size:
            raise ValueError(f"expected equal sizes for the subscript {repeated[0]!r}, got {x.shape[-2:]}")
        x = x.reshape((*x.shape[:-2], size * size))[..., :: size + 1]
        labels = [*(label for axis, label in enumerate(labels) if axis not in pair), repeated[0]]
    return _Factor(x, labels)


def _contract(a: _Factor, b: _Factor, needed: set[Label], sizes: dict[Label, int]) -> _Factor:
    a, b = a.keeping(needed | set(b.labels)), b.keeping(needed | set(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    outer = [[label] for label in batch]
    if batch and inner and not rows and not columns and a.x.dtype.kind == "f" and a.x.dtype.itemsize > 2:
        # So many products of two vectors are quicker as one sum.
        axes = [*outer, *[[label] for label in inner]]
        return _Factor(a.arranged(*axes) * b.arranged(*axes), batch + inner).keeping(needed)
    left, right = a.arranged(*outer, rows, inner), b.arranged(*outer, inner, columns)
    labels = batch + rows + columns
    return _Factor((left @ right if inner else left * right).reshape([sizes[n] for n in labels]), labels)


def _expand(*operands: Tensor, subscripts: str) -> Tensor:
    if not isinstance(subscripts, str):
        raise TypeError(f"expected a string of subscripts, got {subscripts!r}")
    if any(size is UNKNOWN for x in operands for size in x.shape):
        raise NotKnown
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(operands):
        raise ValueError(f"expected subscripts for {len(operands)} tensors, got {subscripts!r}")
    dtype = np.result_type(*[x.dtype for x in operands])
    operands = tuple(x.astype(dtype, copy=False) for x in operands)
    factors = [_diagonals(x, _parse(term, x.ndim)) for x, term in zip(operands, left.split(","), strict=True)]
    sizes: dict[Label, int] = {}
    for factor in factors:
        for label, size in zip(factor.labels, factor.x.shape, strict=True):
            (sizes[label],) = broadcast((sizes.get(label, 1),), (size,))
    factors = [_Factor(broadcast_to(x, [sizes[label] for label in labels]), labels) for x, labels in factors]

    if not arrow:
        right = "..." + "".join(sorted(c for c in set(left) if c.isalpha() and left.count(c) == 1))
    wanted = _parse(right, None, sum(isinstance(label, int) for label in sizes))
    if len(set(wanted)) != len(wanted) or not sizes.keys() >= set(wanted):
        raise ValueError(f"expected distinct output subscripts that the inputs have, got {subscripts!r}")
    result = factors.pop(0)
    while factors:
        factor = factors.pop(0)
        result = _contract(result, factor, set(wanted).union(*[later.labels for later in factors]), sizes)
    return result.keeping(set(wanted)).arranged(*[[label] for label in wanted])


@define(expand=_expand, dtype=promoted)
def einsum(subscripts: str, *operands: T | Plain, name: str | None = None) -> T:
    """As `numpy.einsum`. The operands are multiplied from left to right."""
    return apply("einsum", *operands, subscripts=subscripts, name=name)
