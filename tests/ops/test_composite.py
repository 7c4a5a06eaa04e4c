"""What inference says of a composite op before bind is what the op's definition then gives."""

import collections
import functools
import itertools

import numpy as np
import pytest
from model_helpers import FIXTURES, typed_by
from safetensors.numpy import load_file

import treadle as td
import treadle.ops
from treadle.graph import Op, TensorType, apply, infer, placeholder
from treadle.graph.registry import registry

COMPOSITES = sorted(name for name, op in registry.items() if op.expand and name != "failure")  # it raises
assert COMPOSITES
DTYPES = [np.dtype(name) for name in ("bool", "uint8", "int32", "float16", "float32", "float64")]


@functools.cache
def stored_calls():
    """Return, by op, the operands' types and the attributes of each expansion in the stored samples."""
    calls = collections.defaultdict(list)

    def recording(name, expand, *operands, **attrs):
        calls[name].append(([x.outputs[0].type for x in operands], attrs))
        return expand(*operands, **attrs)

    with pytest.MonkeyPatch.context() as patch:
        for name in COMPOSITES:
            patch.setattr(registry[name], "expand", functools.partial(recording, name, registry[name].expand))
        for path in sorted((FIXTURES / "format1").glob("*-arrays.safetensors")):
            model, arrays = td.load(str(path).replace("-arrays", "")), load_file(path)
            arrays |= {name: np.asarray(value) for name, value in model.params.items()}
            typed_by(model.symbol, arrays)
    return calls


def inferred(op, types, attrs):
    operands = [placeholder(f"x{i}", type.shape, type.dtype) for i, type in enumerate(types)]
    return [value.type for value in infer(apply(op, *operands, **attrs), complete=False).outputs]


def other_dtypes(types):
    """Yield the types with another dtype for all the floats, and for each operand alone."""
    floats = {i for i, type in enumerate(types) if type.dtype.kind == "f"}
    for changed, dtype in itertools.product([floats, *({i} for i in range(len(types)))], DTYPES):
        yield [type._replace(dtype=dtype) if i in changed else type for i, type in enumerate(types)]


def less_known(types):
    """Yield the types without their dtypes, without any sizes, and without each single size."""
    yield [TensorType(None, shape) for _, shape in types]
    yield [TensorType(dtype, (None,) * len(shape)) for dtype, shape in types]
    for i, (dtype, shape) in enumerate(types):
        for axis in range(len(shape)):
            yield [*types[:i], TensorType(dtype, (*shape[:axis], None, *shape[axis + 1 :])), *types[i + 1 :]]


@pytest.mark.parametrize("op", COMPOSITES)
def test_the_dtype_rule_gives_the_dtypes_of_the_expansion(op):
    checked = 0
    for sampled, attrs in stored_calls()[op]:
        for types in [sampled, *other_dtypes(sampled)]:
            try:
                real = inferred(op, types, attrs)
            except (TypeError, OverflowError):  # the op does not take these dtypes
                continue
            stated = inferred(op, [TensorType(type.dtype) for type in types], attrs)
            for said, found in zip(stated, real, strict=True):
                assert said.dtype == found.dtype, (types, attrs)
            checked += 1
    assert checked


@pytest.mark.parametrize("op", COMPOSITES)
def test_what_is_inferred_from_partial_types_holds_at_bind(op):
    for sampled, attrs in stored_calls()[op]:
        real = inferred(op, sampled, attrs)
        for types in less_known(sampled):
            for said, found in zip(inferred(op, types, attrs), real, strict=True):
                assert said.dtype is None or said.dtype == found.dtype, (types, attrs)
                if said.shape is not None:
                    pairs = zip(said.shape, found.shape, strict=True)
                    assert all(size in (None, actual) for size, actual in pairs), (types, attrs)


def test_dtypes_are_known_whatever_the_ranks_must_be():
    a, b = td.sym.Variable("a", dtype="int8"), td.sym.Variable("b", dtype="float32")
    results = td.sym.Group([td.sym.einsum("abcde,e->a", a, b), td.sym.argsort(b, 5), td.sym.dot(b, 2.0)])
    assert results.infer_type()[1] == [np.float32, np.int64, np.float32]


def test_shapes_are_known_without_dtypes_or_a_batch_size():
    images = td.sym.resize_bilinear(td.sym.Variable("x"), (4, 6))
    assert images.infer_shape(x=(None, 3, 2, 2))[1] == [(None, 3, 4, 6)]


def test_a_bug_in_a_definition_is_not_taken_for_an_unknown_shape():
    broken = Op("broken", expand=lambda x: x.no_such_method())
    with pytest.raises(AttributeError, match="no_such_method"):
        inferred(broken, [TensorType(np.dtype("float32"), (None, 2))], {})
