"""Making a module that has the names of one of NumPy's, each wrapped when it is first used."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from treadle.executor.array.ndarray import NDArray
from treadle.executor.array.numpy_calls import call_function, call_ufunc_method, function_caller

_METHODS = ("accumulate", "at", "outer", "reduce", "reduceat")


def as_ours(function: Callable[..., Any], args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Call a function of NumPy's, with NDArrays for its arrays."""
    return call_function(NDArray, function, args, kwargs)


class Ufunc(functools.partial[Any]):
    """A ufunc whose array results are NDArrays. It is a partial, since calling one costs no Python."""

    numpys: np.ufunc

    @classmethod
    def of(cls, ufunc: np.ufunc) -> "Ufunc":
        """Return the counterpart of one of NumPy's."""
        made = cls(function_caller(NDArray, ufunc, _UNNAMED))
        vars(made).update(numpys=ufunc, __name__=ufunc.__name__, __doc__=ufunc.__doc__)
        return made

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **kwargs: call_ufunc_method(NDArray, self.numpys, name, args, kwargs)
        return getattr(self.numpys, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _wrapped, (self.numpys, "")

    def __repr__(self) -> str:
        return repr(self.numpys)


_UNNAMED = Ufunc(lambda *args: sys.getrefcount(args[0]) - 1)(object())


@functools.cache  # so that two names of one function stay one function
def _wrapped(function: Callable[..., Any], module: str) -> Callable[..., Any]:
    if isinstance(function, np.ufunc):
        return Ufunc.of(function)

    wrapper = functools.wraps(function, updated=())(function_caller(NDArray, function))
    wrapper.__module__, wrapper.__qualname__ = module, wrapper.__name__
    return wrapper


def mirror(
    names: dict[str, Any], source: ModuleType
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Return `__getattr__`, `__dir__` and `__all__` for the module with these globals."""
    public = sorted(getattr(source, "__all__", None) or [name for name in dir(source) if name[0] != "_"])

    def find(name: str) -> Any:
        if name not in public and name.startswith("_") and name != "__array_api_version__":
            raise AttributeError(f"module {names['__name__']!r} has no attribute {name!r}")
        value = getattr(source, name)
        if callable(value) and not isinstance(value, type) and name != "test":
            value = _wrapped(value, "" if isinstance(value, np.ufunc) else names["__name__"])
        names[name] = value
        return value

    return find, lambda: public, public


def mirror_module(name: str, source: ModuleType) -> ModuleType:
    """Return a submodule of `treadle.numpy` that needs no file of its own."""
    module = sys.modules[f"{__package__}.{name}"] = ModuleType(f"{__package__}.{name}", source.__doc__)
    names = vars(module)
    names["__getattr__"], names["__dir__"], names["__all__"] = mirror(names, source)
    return module
