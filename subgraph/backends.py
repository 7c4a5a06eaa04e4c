"""Backends by name."""

import os
from collections.abc import Sequence
from typing import Any

from treadle.graph import cached_property
from treadle.host.imports import import_module
from treadle.kernels.cuda import gpu

from .interface import Backend, Property

_VARIABLE = "TREADLE_SUBGRAPH_BACKEND"
_GROUP = "treadle.backends"


class _BuiltIn(Sequence[Property]):
    """A backend that is imported when its properties are first read. A saved plan needs none of them."""

    def __init__(self, module: str, name: str) -> None:
        self._module, self._name = module, name

    @cached_property
    def _properties(self) -> tuple[Property, ...]:
        return getattr(import_module(self._module, __package__), self._name)

    def __getitem__(self, index: Any) -> Any:
        return self._properties[index]

    def __len__(self) -> int:
        return len(self._properties)


_CPU = _BuiltIn(".cpu.backend", "CPU")
_BUILT_IN: dict[str, Sequence[Property]] = {"cpu": _CPU, "cuda": _BuiltIn(".cuda", "CUDA"), "none": ()}
_registered = dict(_BUILT_IN)


def _properties(given: Backend) -> tuple[Property, ...]:
    """Flatten a property, a backend's name, or a list of those."""
    properties: list[Property] = []
    for item in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(item, Property | str):
            hint = ": make an instance of it" if isinstance(item, type) else ""
            raise TypeError(f"expected a Property or a backend's name, got {item!r}{hint}")
        properties += _named(item, "backend") if isinstance(item, str) else [item]
    return tuple(properties)


def register_backend(name: str, properties: Backend) -> None:
    """Name a list of properties, which are applied in order. A backend's name in it stands for its own."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"expected a backend's name as a string that is not empty, got {name!r}")
    if name.lower() in _BUILT_IN:
        raise ValueError(f"{name!r} is a built-in backend; choose another name")
    _registered[name] = _properties(properties)


def list_backends() -> list[str]:
    """Return the names of the built-in, registered and installed backends."""
    from importlib.metadata import entry_points

    return sorted({*_registered, *entry_points(group=_GROUP).names})


def _named(name: str, source: str) -> Sequence[Property]:
    if name.lower() == "cuda":
        gpu()  # raises if there is none, even for a graph that would leave it idle
    if name.lower() in _BUILT_IN:
        return _BUILT_IN[name.lower()]
    if name not in _registered:
        from importlib.metadata import entry_points

        for entry in entry_points(group=_GROUP, name=name):
            try:
                loaded = entry.load()
                register_backend(name, loaded() if callable(loaded) else loaded)
            except Exception as error:
                raise ImportError(
                    f"backend {name!r} could not be loaded from {entry.value}: {error}"
                ) from error
    if name not in _registered:
        raise ValueError(f"{source} is {name!r}; valid values are {', '.join(list_backends())}")
    return _registered[name]


def is_built_in(owner: Property) -> bool:
    """Whether a property is one of the default backend's, which keep the values of what they replace."""
    return owner in _CPU


def is_default(backend: Sequence[Property]) -> bool:
    """Whether a backend has just the properties of "cpu", in their order."""
    return backend is _CPU or tuple(backend) == tuple(_CPU)


def resolve_backend(backend: Backend | None) -> Sequence[Property]:
    """Return the properties of a backend. None means TREADLE_SUBGRAPH_BACKEND, or else "cpu"."""
    if backend is None:
        return _named(os.environ.get(_VARIABLE, "").strip() or "cpu", _VARIABLE)
    return _properties(backend)
