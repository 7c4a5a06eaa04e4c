"""The layouts of the arrays that a lowering is for, and which of their sizes it leaves open."""

import functools
from array import array
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from treadle.graph import Shape, TensorType, as_dtype
from treadle.graph.sizes import Guard, Regime, Values, peek
from treadle.graph.sizes.settings import setting_words, symbolic_setting
from treadle.graph.sizes.spelling import spell_failure
from treadle.lowering.layout import canonical_strides, dense_strides

Key = TypeVar("Key", bound=Hashable)
Lowered = TypeVar("Lowered")
Names = Sequence[str | None]  # a name for each size that is left open, and None for the others


class Layout(NamedTuple):
    """What lowering needs to know of an array. The strides count elements."""

    type: TensorType
    strides: Shape

    @staticmethod
    def of(x: np.ndarray) -> "Layout":
        # Kernels cannot address an unaligned array where it lies, so a run takes a dense copy.
        return _layout(x.dtype, x.shape, x.strides if x.flags.aligned else None)

    @property
    def shape(self) -> Any:
        return self.type.shape

    def __str__(self) -> str:
        return str(self.shape) + f" with strides {self.strides}" * (self.strides != dense_strides(self.shape))


@functools.lru_cache(maxsize=256)
def _layout(dtype: np.dtype, shape: Shape, steps: Shape | None) -> Layout:
    dtype = as_dtype(dtype)  # every array passes here on its way to a kernel, and none may be complex
    strides = dense_strides(shape) if steps is None else [step // dtype.itemsize for step in steps]
    return Layout(TensorType(dtype, shape), canonical_strides(shape, strides))


@functools.lru_cache(maxsize=256)
def layout_words(shape: Shape, steps: Shape, item: int) -> "array[int]":
    """Return an array's share of a regime's inputs, given its strides in bytes. Do not change it."""
    return array("q", [*shape, *[step // item for step in steps]])


class Signature(Generic[Key]):
    """The inputs of one lowering. The sizes and strides of those with open sizes are its regime's inputs.

    Attributes:
        layouts: Each input's layout as the lowering sees it, with symbolic sizes where they are open.
        positions: Where the regime's inputs have the shape, and then the strides, of each that is open.
        settings: The contents of the inputs that are attributes. They are inputs of the regime too, and are
            symbolic for those in `opened`.
    """

    def __init__(
        self, layouts: Mapping[Key, Layout], opened: Mapping[Key, Names], settings: Mapping[Key, np.ndarray]
    ) -> None:
        self._given, self._settings = layouts, settings
        self._opened = {key: names for key, names in opened.items() if key not in settings}
        self._varying = {*self._opened, *settings}
        # No NumPy array has the rank -1, nor may stand in for one on the GPU.
        self._ranks = [(k, len(layouts[k].shape) if type(layouts[k]) is Layout else -1) for k in self._opened]
        self.regime = Regime(list(self.inputs({}) or []))
        self.layouts = dict(layouts)
        named: dict[str, Any] = {}
        self.positions: dict[Key, int] = {}
        position = 0
        for key, names in self._opened.items():
            layout, shape, self.positions[key] = layouts[key], [], position
            for axis, (name, value) in enumerate(zip(names, layout.shape, strict=True)):
                same = value if name is None else named.get(name)
                if same is not None and peek(same) != value:  # a name in a file binds nothing
                    name, same = None, None
                size = self.regime.input(position + axis, name or f"{key}.shape[{axis}]", same)
                shape.append(named.setdefault(name, size) if name else size)
            strides = self._strides(str(key), layout, tuple(shape), position + len(shape))
            self.layouts[key] = type(layout)(TensorType(layout.type.dtype, tuple(shape)), strides)
            position += 2 * len(shape)
        self.settings = {}
        for key, contents in settings.items():
            self.settings[key] = symbolic_setting(self.regime, position, str(key), contents, key in opened)
            position += len(setting_words(contents))

    def _strides(self, name: str, layout: Layout, shape: Shape, position: int) -> Shape:
        """Return strides in terms of the sizes wherever an array has no gaps, and as inputs elsewhere."""
        strides, following = list(layout.strides), (1, 1)  # the stride that leaves no gap, and its value
        moving = [axis for axis, size in enumerate(layout.shape) if size > 1 and 0 not in layout.shape]
        for axis in sorted(moving, key=lambda axis: abs(layout.strides[axis])):
            value, label = layout.strides[axis], f"{name}.strides[{axis}]"
            same = following[0] * (value // following[1]) if abs(value) == following[1] else None
            strides[axis] = self.regime.input(position + axis, label, same)
            if value:
                following = abs(strides[axis]) * shape[axis], abs(value) * layout.shape[axis]
        # The others follow from these in any layout, so they need no guard.
        return canonical_strides(shape, strides)

    def inputs(self, arrays: Mapping[Key, "Layout | np.ndarray"]) -> "array[int] | None":
        """Return the regime's inputs, given some aligned arrays or layouts, or None if one cannot fit."""
        inputs: list[int] = []
        for key, rank in self._ranks:
            x = arrays.get(key)
            if type(x) is np.ndarray and x.ndim == rank:  # the usual case, at the least cost
                inputs += x.shape
                item = x.itemsize
                for step in x.strides:
                    inputs.append(step // item)
                continue
            own = self._given[key]
            x = own if x is None else x
            if type(x) is not type(own) or len(x.shape) != len(own.strides):
                return None
            inputs.extend([*x.shape, *x.strides])
        if not self._settings and arrays.keys() <= self._varying:
            return array("q", inputs)
        for key, own_contents in self._settings.items():
            x = arrays.get(key, own_contents)
            if not isinstance(x, np.ndarray) or x.shape != own_contents.shape:
                return None
            inputs.extend(setting_words(x))
        for key in arrays:
            if key in self._varying:
                continue
            layout = Layout.of(x) if isinstance(x := arrays[key], np.ndarray) else x
            if type(layout) is not type(self._given[key]) or layout != self._given[key]:
                return None
        return array("q", inputs)

    def explain(self, layouts: Mapping[Key, "Layout | np.ndarray"], guard: Guard | None) -> str:
        """Say why the lowering does not serve these layouts, given the guard that failed, if it was one."""
        if (inputs := self.inputs(layouts)) is None:
            changed = [key for key, layout in layouts.items() if self.inputs({key: layout}) is None]
            now = {key: Layout.of(x) if isinstance(x, np.ndarray) else x for key, x in layouts.items()}
            return "; ".join(f"{key} was {self._given[key]}, and is now {now[key]}" for key in changed[:4])
        if guard is None:
            late = self.regime.late_site
            return (
                f"a size was read while the graph ran, by {late}" if late else "a size could not be computed"
            )
        return spell_failure(guard, Values(self.regime, inputs))


def lower_openly(
    lower: Callable[[Signature[Key]], Lowered],
    layouts: Mapping[Key, Layout],
    opened: Mapping[Key, Names],
    settings: Mapping[Key, np.ndarray] | None = None,
) -> tuple[Lowered, Exception | None]:
    """Lower with these sizes open. If that fails, lower for the present ones, and also give the error.

    So a real fault is raised by code that saw plain sizes, and code that cannot take others still works.
    """
    failure = None
    if opened:
        try:
            return lower(Signature(layouts, opened, settings or {})), None
        except Exception as error:
            failure = error.with_traceback(None)
    return lower(Signature(layouts, {}, settings or {})), failure
