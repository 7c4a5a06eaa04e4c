"""`td.from_torch`. torch is imported only when that is called."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import numpy as np

from treadle.executor import NDArray

from .._model import Model, assemble


def from_torch(module: Any, example_inputs: Any = None, dynamic_shapes: Any = None) -> Model:
    """Convert a PyTorch module to a Model, which has copies of its weights and needs no torch to run.

    A module that cannot be converted raises `ModelFileError`, which names all the ops that Treadle lacks.

    Args:
        module: A `torch.nn.Module`, or an `ExportedProgram`, which takes no further arguments.
        example_inputs: A tensor, a tuple of positional arguments or a dict of keyword ones. NumPy arrays
            serve as tensors.
        dynamic_shapes: The sizes that may change, as `torch.export.export` takes them. All others are fixed.
    """
    if importlib.util.find_spec("torch") is None:
        raise ImportError("from_torch needs PyTorch: pip install 'treadle[torch]'")
    import torch
    from torch.utils import _pytree as pytree

    from treadle.formats.torch.exported import read_program, tracing

    if isinstance(module, torch.export.ExportedProgram):
        if example_inputs is not None or dynamic_shapes is not None:
            raise ValueError("an ExportedProgram has its inputs and shapes already; pass it alone")
        program = module
    elif not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module or an ExportedProgram, got {type(module).__name__}")
    elif example_inputs is None:
        raise TypeError("expected example_inputs to trace the module with")
    else:
        # One tensor in two places would be traced as one input, so each is copied.
        examples = pytree.tree_map_only(
            np.ndarray | NDArray, lambda x: torch.tensor(np.asarray(x)), example_inputs
        )
        examples = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), examples)
        args = (
            ()
            if isinstance(examples, Mapping)
            else examples
            if isinstance(examples, tuple | list)
            else [examples]
        )
        kwargs = dict(examples) if isinstance(examples, Mapping) else {}
        with tracing():
            program = torch.export.export(module, tuple(args), kwargs, dynamic_shapes=dynamic_shapes)
    graph, arrays = read_program(program, getattr(module, "forward", None), dynamic_shapes)
    return assemble(graph, {name: NDArray(array) for name, array in arrays.items()})
