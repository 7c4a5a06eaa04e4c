"""Describes the public API, one line for each name, as `api/public_api.txt` pins it."""

import dataclasses
import inspect
import re
import types

import treadle as td
from treadle.engine._profile import Row
from treadle.executor import MemoryPlan, Placement
from treadle.graph import Node, TensorType, Value

# Users get these from calls and never import them.
RETURNED = [MemoryPlan, Node, Placement, Row, TensorType, Value]
# Users never call these, so their constructors are free to change.
MADE_FOR_USERS = {
    *RETURNED,
    *(td.Executor, td.NDArray, td.Symbol, td.aio.Scope, td.onnx_backend.PreparedModel),
    *(td.engine.Engine, td.engine.Operator, td.engine.Profile, td.engine.Statistics),
    *(td.engine.Task, td.engine.Var, td.cuda.DeviceArray),
}


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "treadle"


def signature(function):
    """Annotations are left out: they print differently in each Python, and may be made more exact."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare)) + " async" * inspect.iscoroutinefunction(function)


def is_own_method(member, owner):
    is_machine_code = isinstance(member, types.WrapperDescriptorType) and member.__objclass__ is owner
    return is_machine_code or (inspect.isfunction(member) and is_ours(member))


def members(path, kind):
    found, protocols = {}, set()
    for base in filter(is_ours, reversed(kind.__mro__)):
        stored = re.findall(r"self\.([a-z]\w*)(?=(?:, self\.\w+)*(?::.*)? = )", inspect.getsource(base))
        found |= dict.fromkeys([*stored, *inspect.get_annotations(base)], "")
        for name, member in vars(base).items():
            if not name.startswith("_"):
                found[name] = signature(getattr(kind, name)) if callable(getattr(kind, name)) else ""
            elif name.endswith("__") and is_own_method(member, base):
                protocols.add(name.strip("_"))
    yield from (f"{path}.{name}{found[name]}" for name in sorted(found) if not name.startswith("_"))
    if (protocols := protocols - {"init", "repr", "reduce"}) and not dataclasses.is_dataclass(kind):
        yield f"{path} has {' '.join(sorted(protocols))}"


def exported(module):
    return sorted(getattr(module, "__all__", None) or [name for name in vars(module) if name[0] != "_"])


def describe(path, thing, seen):
    """Yield the lines for a thing. One that has several names is spelt out under the first."""
    if id(thing) in seen:
        yield f"{path} = {seen[id(thing)]}"
        return
    seen[id(thing)] = path
    if inspect.ismodule(thing):
        for name in exported(thing):
            yield from describe(f"{path}.{name}", getattr(thing, name), seen)
    elif inspect.isclass(thing) and issubclass(thing, BaseException):
        yield f"{path} extends {thing.__base__.__name__ if is_ours(thing) else 'a standard error'}"
    elif inspect.isclass(thing):
        yield path + ("" if thing in MADE_FOR_USERS else signature(thing.__init__))
        yield from members(path, thing)
    else:
        yield path + (signature(thing) if callable(thing) else "")


def public_api():
    seen = {}
    return [line for thing in (td, *RETURNED) for line in describe(thing.__name__, thing, seen)]
