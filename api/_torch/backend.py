"""The backend of `torch.compile`. AOTAutograd gives functional graphs of ATen ops for both passes."""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import get_static_address_type
from torch._functorch._aot_autograd import descriptors
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule, Node

from treadle.formats.torch import decompositions

from . import fallbacks
from .assembly import Assembly
from .dropout import native_dropout
from .encoder_layer import encoder_layer
from .partition import supported_nodes
from .stage import SizesFromValues, Stage

aten = torch.ops.aten
_DECOMPOSITIONS = {
    aten.native_dropout.default: native_dropout,
    aten._transformer_encoder_layer_fwd.default: encoder_layer,
}
stages: weakref.WeakSet[Stage] = weakref.WeakSet()  # all that are in use, for their statistics


def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], **options: object
) -> Callable[..., Any]:
    """Compile a graph that TorchDynamo has captured. This is what `backend="treadle"` names."""
    if options:
        raise TypeError(f"the treadle backend takes no mode and no options, got {options}")
    held = {
        position: f"weight {id(x):x}"
        for position, x in enumerate(example_inputs)
        if type(x) is torch.nn.Parameter or (type(x) is torch.Tensor and get_static_address_type(x))
    }
    learned = {position for position in held if example_inputs[position].requires_grad}
    frozen = {position: name for position, name in held.items() if position not in learned}
    return aot_autograd(
        inference_compiler=functools.partial(_forward, held),
        fw_compiler=functools.partial(_forward, frozen),  # the others change with every step
        bw_compiler=_backward,
        partition_fn=_split_passes,
        decompositions=decompositions() | _DECOMPOSITIONS,
    )(module, example_inputs)


def _split_passes(joint: GraphModule, inputs: object, **options: Any) -> tuple[GraphModule, GraphModule]:
    """Choose what the forward pass saves. Aliases are removed, since a view fixes its base's strides."""
    for node in [*joint.graph.nodes]:
        is_alias = node.target in (aten.alias.default, aten.detach.default)
        if is_alias and all(user.op != "output" for user in node.users):
            node.replace_all_uses_with(node.args[0])
            joint.graph.erase_node(node)
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _forward(held: Mapping[int, str], module: GraphModule, _: object) -> Callable[[list[Any]], Any]:
    """Compile a forward pass. `held` names the inputs that a module holds and that seldom change."""
    roles = module.graph.output_node().meta.get("desc") or []
    updated = {role.mutated_input for role in roles if isinstance(role, descriptors.InputMutationAOTOutput)}
    weights = {
        node: held[role.idx]
        for node in module.graph.find_nodes(op="placeholder")
        if type(role := node.meta.get("desc")) is descriptors.PlainAOTInput
        and role.idx in held
        and role not in updated
    }
    if (context := TracingContext.try_get()) and context.fw_metadata:
        context.fw_metadata.bw_donated_idxs = []  # we overwrite no saved tensor, so graphs may be retained
    saved = [n for n, role in enumerate(roles) if isinstance(role, descriptors.SavedForBackwardsAOTOutput)]
    return _compiled(module, weights, first_saved=min(saved, default=None))


def _backward(module: GraphModule, _: object) -> Callable[[list[Any]], Any]:
    saved = {node for node in module.graph.find_nodes(op="placeholder") if node.meta.get("desc") is None}
    return _compiled(module, {}, saved=saved)


def _compiled(module: GraphModule, weights: Mapping[Node, str], **more: Any) -> Callable[[list[Any]], Any]:
    try:
        assembly = Assembly(module, supported_nodes(module.graph), weights, **more)
    except SizesFromValues:
        assembly = Assembly(module, (), weights, **more)
    stages.update(assembly.stages)
    fallbacks.record(assembly.fallbacks)
    forward = assembly.module.forward

    def run(arguments: list[Any]) -> Any:
        return forward(*arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
