"""What torch.export assumed about the inputs' sizes, as conditions that each run checks."""

import ast
import functools
import math
import operator
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils import _pytree as pytree

from treadle.graph import Expression
from treadle.ops import functions as f

from .table import TRANSLATIONS
from .values import Int, example, size_of

Condition = tuple[Expression | bool, str]  # with what an error says of it

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.USub: operator.neg,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.And: operator.and_, ast.Or: operator.or_,
    ast.Not: operator.not_,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "max": f.maximum,
    "min": f.minimum,
    **{f"math.{name}": TRANSLATIONS[getattr(math, name)].function for name in ("floor", "ceil", "trunc")},
    "float": lambda x: x * 1.0,
    "torch.sym_float": lambda x: x * 1.0,
}


def _computed(code: ast.AST, numbers: Mapping[str, Int]) -> Any:
    """Return the value of a formula. Raise KeyError if it has anything but arithmetic on these numbers."""

    def applied(op: ast.AST, *operands: ast.AST) -> Any:
        function = TRANSLATIONS[_OPERATORS[type(op)]].function
        values = [_computed(operand, numbers) for operand in operands]
        return functools.reduce(function, values) if len(values) > 1 else function(*values)

    match code:
        case ast.Constant(int() | float() as number):
            return number
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return applied(op, left, right)
        case ast.UnaryOp(op, operand):
            return applied(op, operand)
        case ast.BoolOp(op, operands):
            return applied(op, *operands)
        case ast.Call(function, operands):
            values = [_computed(operand, numbers) for operand in operands]
            called = _FUNCTIONS[ast.unparse(function)]
            return functools.reduce(called, values) if len(values) > 1 else called(*values)
    return numbers[ast.unparse(code)]


class _Size(NamedTuple):
    """A size of an input, or an input that is a symbolic integer."""

    place: str  # as in "x.shape[1]"
    name: str  # which all the sizes have that torch gave one symbol
    value: Int
    traced: Any


def _sizes(inputs: Mapping[Node, Any], names: Mapping[str, str]) -> Iterator[_Size]:
    for node, x in inputs.items():
        if isinstance(x, Expression) and hasattr(example(node), "shape"):
            for axis, traced in enumerate(example(node).shape):
                name = names[str(traced)] if x.shape[axis] is None else str(x.shape[axis])
                yield _Size(f"{node.name}.shape[{axis}]", name, size_of(x, axis), traced)
        elif isinstance(x, Expression):
            yield _Size(node.name, node.name, x, example(node))


def _of_starred(paths: Iterable[str], found: re.Match[str]) -> str:
    """A guard spells the arguments `args_0` and `mask` as `L['args'][0]` and `L['kwargs']['mask']`."""
    flat = f"L['{found[1]}_{found[2]}']" if found[2].isdecimal() else f"L[{found[2]}]"
    is_starred = not any(path.startswith(f"L['{found[1]}']") for path in paths)
    return flat if is_starred else found[0]


def _guards(
    program: ExportedProgram, guards: Sequence[str], nodes: Sequence[Node], sizes: Sequence[_Size]
) -> Iterator[str]:
    """Yield the conditions under which the module's Python takes the branches that were traced."""
    args, kwargs = pytree.tree_unflatten(nodes, program.call_spec.in_spec)
    arguments = program.module_call_graph[0].signature.forward_arg_names or ()
    leaves = pytree.tree_leaves_with_path(dict(zip(arguments, args, strict=False)) | kwargs)
    paths = {f"L{pytree.keystr(path)}": node.name for path, node in leaves}
    names = {size.place: size.name for size in sizes}
    for code in guards:
        code = re.sub(r"L\['(\w+)'\]\[(\d+|'\w+')\]", functools.partial(_of_starred, paths), code)
        for path, name in paths.items():
            code = code.replace(f"{path}.size()", f"{name}.shape").replace(path, name)
        # torch asks whether sizes are 1 to choose among its layouts, and is itself loose about such sizes.
        if not code.endswith(" != 1") and not re.search(r"\.(stride|storage_offset)\(", code):
            yield re.sub(r"\w+\.shape\[\d+\]", lambda found: names.get(found[0], found[0]), code)


def _relations(program: ExportedProgram, sizes: Sequence[_Size]) -> Iterator[str]:
    """Yield the ranges of sizes, and how those that are derived from one symbol go together."""
    roots: dict[object, str] = {}
    formulas = [(size.name, size.traced.node.expr) for size in sizes if isinstance(size.value, Expression)]
    for name, formula in sorted(formulas, key=lambda pair: not pair[1].is_Symbol):
        if (limits := program.range_constraints.get(formula)) is not None:
            if limits.lower.is_Integer and limits.lower > 2:  # export says at least 2 where it means any size
                yield f"{name} >= {limits.lower}"
            if limits.upper.is_Integer:
                yield f"{name} <= {limits.upper}"
        if formula.is_Symbol:
            yield f"{name} == {roots.setdefault(formula, name)}"
        elif len(formula.free_symbols) == 1 and (line := formula.as_poly()) is not None and line.is_linear:
            (symbol,), (slope, shift) = formula.free_symbols, map(int, line.all_coeffs())
            root = roots.setdefault(symbol, f"(({name} - {shift}) // {slope})")
            yield f"{name} == {slope} * {root} + {shift}".removesuffix(" + 0")


def conditions(
    program: ExportedProgram, guards: Sequence[str], inputs: Mapping[Node, Any], names: Mapping[str, str]
) -> Iterator[Condition]:
    """Yield what must hold of the user's inputs for the graph to be right.

    `guards` are torch's, as Python source, and `names` are those of its symbols. Guards on strides are left
    out, since none of our results depends on a layout.
    """
    for node, x in inputs.items():
        if isinstance(x, Expression) and x.shape and x.shape[0] is not None and None in x.shape:
            yield (
                f.equal(f.shape(x)[0], x.shape[0]),
                f"{node.name}.shape[0] == {x.shape[0]}",
            )  # else left free
    sizes = list(_sizes(inputs, names))
    numbers = {size.name: size.value for size in reversed(sizes)}
    for code in dict.fromkeys([*_relations(program, sizes), *_guards(program, guards, list(inputs), sizes)]):
        formula = ast.parse(code, mode="eval").body
        if isinstance(formula, ast.Compare) and ast.dump(formula.left) == ast.dump(formula.comparators[0]):
            continue
        try:
            holds = _computed(formula, numbers)
        except KeyError:
            warnings.warn(f"the module was exported for {code}, which runs will not check", stacklevel=4)
            continue
        if isinstance(holds, Expression):
            yield holds, ast.unparse(formula)
