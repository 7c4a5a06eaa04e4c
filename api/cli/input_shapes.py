"""The shapes that --shape gives a model's inputs, and random inputs of those shapes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from treadle.executor.arguments import check_names
from treadle.graph import TensorType, as_shape
from treadle.graph.names import names_of, with_names_of

Stated = Sequence[tuple[str | None, tuple[int | range, ...]]]  # the --shape options


class Drawn(NamedTuple):
    """A size that is drawn anew for each run. All of one range and one key get the same draw."""

    sizes: range
    key: int

    def __str__(self) -> str:
        return f"{self.sizes[0]}:{self.sizes[-1]}"


class InputShape(NamedTuple):
    """An input's type, in which a drawn size is open, and what is drawn, by axis."""

    type: TensorType
    drawn: Mapping[int, Drawn]

    @property
    def sizes(self) -> list[int | Drawn | None]:
        """Each size, or None if nothing settles it."""
        return [self.drawn.get(axis, size) for axis, size in enumerate(self.type.shape or ())]

    def __str__(self) -> str:
        if not self.drawn:
            return str(self.type)
        return f"{np.dtype(self.type.dtype).name}[{', '.join(map(str, self.sizes))}]"


def input_shapes(
    types: Mapping[str, TensorType], stated: Stated, given: Mapping[str, np.ndarray] | None = None
) -> dict[str, InputShape]:
    """Return each input's shape: that of its `given` array, the stated one, or else the model's.

    There, an open size follows the one of its name in the other inputs. Failing that, a batch size is 1.
    """
    shapes: dict[str, Sequence[int | range]] = {}
    for name, shape in stated:
        if name is None and len(types) != 1:
            raise ValueError(
                f"expected --shape NAME=SIZES, since the inputs are {', '.join(map(repr, types))}"
            )
        name = next(iter(types)) if name is None else name
        check_names([name], types, "input")
        shapes[name] = shape
    shapes |= {name: array.shape for name, array in (given or {}).items()}
    named: dict[str | None, int | Drawn] = {}
    settled = {name: _settled(shape, types[name], named) for name, shape in shapes.items()}

    result = {}
    for name, (dtype, declared) in types.items():
        sizes: Sequence[int | Drawn | None]
        if name in settled:
            sizes = settled[name]
        elif declared is None:
            result[name] = InputShape(types[name], {})
            continue
        else:
            sizes = [named.get(key, size) for key, size in zip(names_of(declared), declared, strict=True)]
            sizes = [1, *sizes[1:]] if sizes and sizes[0] is None else sizes
        drawn = {axis: size for axis, size in enumerate(sizes) if isinstance(size, Drawn)}
        as_shape([size.sizes[-1] if isinstance(size, Drawn) else size for size in sizes])  # within the limits
        fixed = tuple(None if isinstance(size, Drawn) else size for size in sizes)
        result[name] = InputShape(
            TensorType(dtype, fixed if name in settled else with_names_of(fixed, declared)), drawn
        )
    return result


def _settled(
    shape: Sequence[int | range], declared: TensorType, named: dict[str | None, int | Drawn]
) -> list[int | Drawn]:
    """Decide which draw each range gets, and note in `named` the first size that each name is given.

    A range that one input has twice, as for a height and a width, is drawn twice, unless both axes
    have one name.
    """
    names = names_of(declared.shape) if len(declared.shape or ()) == len(shape) else (None,) * len(shape)
    seen, sizes = Counter[range](), list[int | Drawn]()
    for name, size in zip(names, shape, strict=True):
        if isinstance(size, range):
            earlier = named.get(name)
            is_same = isinstance(earlier, Drawn) and earlier.sizes == size
            sizes.append(earlier if is_same and earlier else Drawn(size, seen[size]))
            seen[size] += 1
        else:
            sizes.append(size)
        if name is not None:
            named.setdefault(name, sizes[-1])
    return sizes


def shape_advice(shapes: Mapping[str, InputShape]) -> str:
    """Return the options that would settle the shapes that are still open."""
    return " ".join(
        f"--shape {name}="
        + ("SIZE,SIZE,..." if shape.type.shape is None else ",".join(str(n or "SIZE") for n in shape.sizes))
        for name, shape in shapes.items()
        if shape.type.shape is None or None in shape.sizes
    )


def random_inputs(shapes: Mapping[str, InputShape]) -> Iterator[dict[str, np.ndarray]]:
    """Yield inputs for ever, the same stream each time. Only those with a drawn size change."""
    values, sizes = np.random.default_rng(0), np.random.default_rng(1)
    ranges = dict.fromkeys(drawn for shape in shapes.values() for drawn in shape.drawn.values())
    inputs: dict[str, np.ndarray] = {}
    while True:
        draws = {drawn: int(sizes.integers(drawn.sizes.start, drawn.sizes.stop)) for drawn in ranges}
        for name, shape in shapes.items():
            if shape.drawn or name not in inputs:
                dtype = np.dtype(shape.type.dtype)
                now = [draws[size] if isinstance(size, Drawn) else size or 0 for size in shape.sizes]
                # Integers are often indices, and 0 is the one that is always in range.
                data = values.standard_normal(now, np.float32) if dtype.kind == "f" else np.zeros(now, dtype)
                inputs[name] = np.asarray(data, dtype)
        yield dict(inputs)
