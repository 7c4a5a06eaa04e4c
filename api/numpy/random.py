"""`numpy.random` with NDArrays for results. The draws are NumPy's own, made at the call."""

from collections.abc import Callable
from typing import Any

import numpy as _numpy

from ._mirror import as_ours as _as_ours
from ._mirror import mirror as _mirror


class _Drawing:
    """A generator that hands every call to one of NumPy's, whose methods call each other."""

    _numpys: Any

    def __init_subclass__(cls) -> None:
        for name, member in vars(cls.__bases__[-1]).items():
            if callable(member) and not name.startswith("_") and name not in vars(cls):
                setattr(cls, name, _handed_on(name, member.__doc__))

    @classmethod
    def _around(cls, numpys: object) -> Any:
        made = cls(numpys._bit_generator)  # type: ignore[attr-defined, call-arg]
        made._numpys = numpys
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return self._around, (self._numpys,)


def _handed_on(name: str, doc: str | None) -> Callable[..., Any]:
    def method(self: _Drawing, *args: object, **kwargs: object) -> Any:
        return _as_ours(getattr(self._numpys, name), args, kwargs)

    method.__name__, method.__doc__ = name, doc
    return method


class Generator(_Drawing, _numpy.random.Generator):
    """As `numpy.random.Generator`."""

    def __init__(self, bit_generator: _numpy.random.BitGenerator) -> None:
        super().__init__(bit_generator)
        self._numpys = _numpy.random.Generator(bit_generator)

    def spawn(self, n_children: int) -> list[Any]:
        """Return independent generators."""
        return [Generator(bits) for bits in self.bit_generator.spawn(n_children)]


class RandomState(_Drawing, _numpy.random.RandomState):
    """As `numpy.random.RandomState`."""

    def __init__(self, seed: Any = None) -> None:
        self._numpys = _numpy.random.RandomState(seed)
        super().__init__(self._numpys._bit_generator)


def default_rng(seed: Any = None) -> Generator:
    """As `numpy.random.default_rng`."""
    if isinstance(seed, Generator):
        return seed
    return Generator(_as_ours(_numpy.random.default_rng, (seed,), {}).bit_generator)


__getattr__, __dir__, __all__ = _mirror(globals(), _numpy.random)
