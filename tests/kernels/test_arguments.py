"""Declared arguments: what callers may give, and what kernels read."""

import ctypes
import importlib
import pkgutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from kernel_cases import KERNELS

from treadle.kernels import Kernel, arguments, target
from treadle.kernels.arguments.declaration import (
    Address,
    Arguments,
    Items,
    KernelOf,
    Opaque,
    OptionalAddress,
    Rest,
)
from treadle.kernels.arguments.elementwise import Operand, Rows
from treadle.kernels.dsl.record import private_copy
from treadle.kernels.dsl.trace import helper, invoke, pointer_to, traced
from treadle.kernels.jit import compiler, linker

VIEW = SimpleNamespace(buffer=None)


class Term(Arguments):
    scale: float
    strides: Items[int]


class Options(Arguments):
    shift: int


class Sum(Arguments, kernels=["example.factory"]):
    count: int
    first: Term
    terms: Items[Term]
    options: Opaque
    tail: Rest[Options]


class Call(Arguments):
    x: Address
    bias: OptionalAddress
    size: int
    low: float
    loop: KernelOf[Rows]


SUM = Sum(
    count=2,
    first=Term(scale=0.5, strides=[4, 6]),
    terms=[Term(scale=2, strides=()), Term(scale=3.0, strides=range(1, 4))],
    options=Options(shift=1000),
    tail=[Options(shift=7), Options(shift=8)],
)
MOVE = Kernel("elementwise", "move", "uint64")
GOOD = {"x": VIEW, "bias": None, "size": np.int32(3), "low": 1, "loop": MOVE}


@pytest.fixture
def run(monkeypatch, request):
    """Return a function that compiles a kernel and calls it on SUM."""

    def run(kernel, tile=0, factory="factory"):
        module = SimpleNamespace(**{factory: lambda unit: kernel})
        monkeypatch.setitem(sys.modules, "treadle.kernels.cpu.example", module)
        name = request.node.originalname
        address = linker.link(compiler.compile_kernel("example", factory, target(), (), name), name)
        words = np.array([np.float64(w).view(np.int64) if isinstance(w, float) else w for w in SUM])
        scratch = np.zeros(16, np.int64)
        return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(address)(words.ctypes.data, tile, scratch.ctypes.data)

    return run


def test_words_follow_the_declaration_whatever_the_order_of_the_keywords():
    args = Call(**dict(reversed(GOOD.items())))
    assert list(args) == [VIEW, 0, 3, 1.0, MOVE]
    assert [type(word) for word in list(args)[1:4]] == [int, int, float]
    assert args.size == 3


@pytest.mark.parametrize(
    "name, value",
    [
        ("x", 64),
        ("x", None),
        ("x", MOVE),
        ("bias", 0),
        ("size", 1.0),
        ("size", VIEW),
        ("low", VIEW),
        ("loop", None),
        ("loop", VIEW),
        ("loop", Kernel("products.matmul", "multiply")),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused(name, value):
    with pytest.raises(TypeError, match=f"expected Call.{name} to be"):
        Call(**GOOD | {name: value})


def test_wrong_names_counts_and_items_are_refused():
    with pytest.raises(TypeError, match="missing shift, unknown shifts"):
        Options(shifts=1)
    with pytest.raises(TypeError, match="positional"):
        Options(1)
    for strides in (3, [1.5], [Options(shift=1)]):
        with pytest.raises(TypeError, match=r"Term.strides to be Items\[int\]"):
            Term(scale=1.0, strides=strides)


@pytest.mark.parametrize(
    "base, fields",
    [(Arguments, {"a": str}), (Arguments, {"a": Rows}), (Rows, {"a": int}), (Options, {"shift": int})],
)
def test_a_declaration_that_has_no_layout_is_refused(base, fields):
    with pytest.raises(TypeError, match=r"Bad\."):
        type(base)("Bad", (base,), {"__annotations__": fields})


def test_a_kernel_refuses_the_arguments_of_another():
    MOVE.check(Rows(length=0, count=0, operands=[]))
    with pytest.raises(TypeError, match=r"elementwise\.move> does not take Sum"):
        MOVE.check(SUM)
    with pytest.raises(TypeError, match="does not take list"):
        MOVE.check([0, 0])


def test_every_kernel_that_can_be_a_step_has_a_declaration():
    for module in pkgutil.iter_modules(arguments.__path__):
        importlib.import_module(f"{arguments.__name__}.{module.name}")
    undeclared = {case[0].split(".")[0] for case in KERNELS if Kernel(*case).arguments is None}
    assert undeclared == {"eager", "replay", "sizing"}


def test_a_kernel_reads_every_kind_of_field(run):
    options_at = pointer_to(Options)

    @helper
    def weigh(term: Term) -> float:
        total = 0
        for axis in range(len(term.strides)):
            total += term.strides[axis]
        return term.scale * total

    @traced
    def last_shift(args):
        return private_copy(args.tail[args.count - 1]).shift

    def kernel(args: Sum, tile: int, scratch: int) -> int:
        total = weigh(args.first)
        for index in range(len(args.terms)):
            total += weigh(args.terms[index])
        return (
            np.int64(total) + options_at(args.options).shift + 10_000 * last_shift(args) + args.tail[0].shift
        )

    assert run(kernel) == 5 + 18 + 1000 + 80_000 + 7


def test_a_kernel_builds_arguments_on_the_stack_and_in_scratch(run):
    rows_at, words, size = pointer_to(Rows), pointer_to("int64"), Rows.nbytes(2)

    def kernel(args: Sum, move: int, scratch: int) -> int:
        data = scratch + size
        words(data)[0] = 42
        source = Operand(step=1, address=data, row_step=0)
        goal = Operand(address=data + 8, step=1, row_step=0)
        invoke(move, Rows(length=1, count=1, operands=(source, goal)), 0, 0)
        rows = rows_at(scratch)
        rows.length, rows.count = 2, 1
        rows.operands[0], rows.operands[1] = source, goal
        rows.operands[1].address += 8
        invoke(move, rows, 0, 0)
        return words(data)[3]

    assert (size, run(kernel, MOVE.address)) == (64, 42)


def _misspelt(args: Sum, tile: int, scratch: int) -> int:
    return args.counts


def _incomplete(args: Sum, tile: int, scratch: int) -> int:
    return Operand(address=0, step=1).step


def _unnamed(args: Sum, tile: int, scratch: int) -> int:
    return Options(1).shift


def _float_for_int(args: Sum, tile: int, scratch: int) -> int:
    return Options(shift=0.5).shift


def _unlisted(args: Options, tile: int, scratch: int) -> int:
    return 0


@pytest.mark.parametrize(
    "kernel, message",
    [
        (_misspelt, "counts"),
        (_incomplete, "missing row_step"),
        (_unnamed, "by name"),
        (_float_for_int, "Options.shift"),
        (_unlisted, "does not list it"),
    ],
)
def test_a_kernel_that_misuses_a_declaration_does_not_compile(run, kernel, message):
    with pytest.raises((TypeError, AttributeError), match=message):
        run(kernel)
