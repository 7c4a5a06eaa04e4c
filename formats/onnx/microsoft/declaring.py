"""Declaring ONNX Runtime's own operators, of which the `onnx` package has no schemas."""

import inspect
import typing
from collections.abc import Callable, Mapping, Sequence

from onnx import helper
from onnx.defs import OpSchema

from treadle.ops.composite import F

from ..table import CONTEXT, SCHEMAS, translates

FLOATS = "float16 bfloat16 float double"

_OPTION, _KIND = OpSchema.FormalParameterOption, OpSchema.AttrType
_OPTIONS = {"?": _OPTION.Optional, "*": _OPTION.Variadic}
_KINDS = {int: _KIND.INT, float: _KIND.FLOAT, str: _KIND.STRING}
_KINDS |= {tuple[int, ...]: _KIND.INTS, tuple[float, ...]: _KIND.FLOATS, tuple[str, ...]: _KIND.STRINGS}


def _formals(text: str) -> list[OpSchema.FormalParameter]:
    formals = []
    for word in text.split():
        name, _, type_name = word.partition(":")
        option = _OPTIONS.get(name[-1], _OPTION.Single)
        formal = OpSchema.FormalParameter(
            name.rstrip("?*"), type_name or "T", param_option=option, is_homogeneous=name[-1] != "*"
        )
        formals.append(formal)
    return formals


def _attribute(keyword: inspect.Parameter) -> OpSchema.Attribute:
    options = (keyword.annotation, *typing.get_args(keyword.annotation))  # the latter for `int | None`
    kind = next(_KINDS[option] for option in options if option in _KINDS)
    return OpSchema.Attribute(keyword.name, kind, required=keyword.default is keyword.empty)


def operator(
    name: str,
    inputs: str,
    outputs: str = "Y",
    *,
    domain: str = "com.microsoft",
    only: Mapping[str, int | float | str] | None = None,
    attributes_of: Sequence[Callable[..., object]] = (),
    widens: bool = False,
    **types: str,
) -> Callable[[F], F]:
    """Declare an operator, and make the decorated function its translation (see `table.py`).

        @operator("Scaled", "X scale:S bias?", "Y", S="float", only={"channels_last": 0})
        def scaled(x: Expression, scale: Expression, bias: Slot = None, *, axis: int = -1) -> Expression:

    `inputs` and `outputs` are words of the form `name:type`. A name ends in `?` if it may be left out, and
    in `*` if it stands for all that follow, which need not be of one type. `types` gives each type's elements
    in ONNX's words, such as "uint8 int8". The default type is `T`, which unless given is any float.

    The attributes are the keyword-only parameters of the function, and of those in `attributes_of`. Their
    annotations give their kinds, and one with no default is required. The attributes in `only` are accepted
    with just that value, and not passed on.
    """

    def decorate(function: F) -> F:
        sources: list[Callable[..., object]] = [*attributes_of, function]
        keywords = {
            keyword.name: keyword
            for source in sources
            for keyword in inspect.signature(source).parameters.values()
            if keyword.kind == keyword.KEYWORD_ONLY and keyword.name not in CONTEXT
        }
        attributes = [_attribute(keyword) for keyword in keywords.values()]
        for key, value in (only or {}).items():
            attributes.append(OpSchema.Attribute(key, helper.make_attribute(key, value)))
        constraints = [
            (type_name, [f"tensor({element})" for element in elements.split()], "")
            for type_name, elements in ({"T": FLOATS} | types).items()
        ]
        full_name = f"{domain}.{name}" if domain else name
        SCHEMAS[domain, name] = OpSchema(
            name,
            domain,
            1,
            inputs=_formals(inputs),
            outputs=_formals(outputs),
            type_constraints=constraints,
            attributes=attributes,
        )
        return translates(full_name, attributes_of, widens)(function)

    return decorate
