"""Running functions of torch's through the table of ATen ops, forwards and backwards, beside eager."""

import contextlib
import random
import warnings

import numpy as np
import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func
from torch.utils import _pytree as pytree

import treadle as td
from treadle.formats.torch import Unsupported, decompositions, refusals, translate, type_of
from treadle.graph import Expression, NotKnown, TensorType, evaluate, infer, value_of

TOLERANCES = {torch.float16: 1e-2, torch.float32: 2e-4, torch.float64: 1e-7}


def variables_for(graph, arguments):
    """Return what stands for each placeholder, and the arrays by name. Sizes are read from the tensors."""
    pairs = list(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
    given, arrays, sizes = {}, {}, {}
    for node, argument in pairs:
        if isinstance(argument, torch.Tensor):
            dtype, shape = type_of(node.meta["val"])
            given[node] = Expression(td.sym.Variable(node.name, shape, dtype).outputs)
            arrays[node.name] = argument.numpy(force=True)
            for axis, size in enumerate(node.meta["val"].shape):
                sizes.setdefault(str(size), (given[node], axis))
    for node, _ in pairs:
        if isinstance(node.meta["val"], torch.SymInt) and str(node.meta["val"]) in sizes:
            x, axis = sizes[str(node.meta["val"])]
            given[node] = td.sym.shape(x)[axis]
    return [given.get(node, argument) for node, argument in pairs], arrays


def computed(expressions, arrays, kernels):
    """Return the expressions' arrays. Without `kernels`, the ops' references serve where they can."""
    symbol = td.Symbol([value_of(x) for x in expressions], names=[f"y{i}" for i in range(len(expressions))])
    arrays = {value.name: arrays[value.name] for value in symbol.inputs}
    if not kernels:
        with contextlib.suppress(NotKnown):
            typed = infer(symbol, {name: TensorType(x.dtype, x.shape) for name, x in arrays.items()})
            return evaluate(typed.outputs, arrays.__getitem__)
    return td.Model(symbol).run(arrays)


def compiled(function, dynamic=False, kernels=True, seen=None):
    """Return a function whose graphs the table translates. `seen` gathers their ops."""

    def compiler(module, examples):
        if refused := refusals(module.graph):
            raise Unsupported(", ".join(refused))
        if seen is not None:
            seen.update(str(node.target) for node in module.graph.nodes)

        def run(*arguments):
            inputs, arrays = variables_for(module.graph, arguments)
            outputs = translate(module.graph, inputs)
            expressions = [x for x in outputs if isinstance(x, Expression)]
            found = iter(computed(expressions, arrays, kernels) if expressions else ())
            nodes = module.graph.output_node().args[0]
            return [
                as_traced(next(found), n) if isinstance(x, Expression) else x
                for x, n in zip(outputs, nodes, strict=True)
            ]

        return make_boxed_func(run)

    return aot_function(function, compiler, decompositions=decompositions(), dynamic=dynamic)


def as_traced(array, node):
    traced = node.meta["val"]
    if not isinstance(traced, torch.Tensor):
        return array.item()
    tensor = torch.from_numpy(np.array(array, order="C"))
    assert tensor.dtype == traced.dtype, f"{node.target} gave {tensor.dtype}, not {traced.dtype}"
    return tensor


def results_and_gradients(function, tensors):
    """Return a function's tensors, and the gradients of a seeded sum of them."""
    tensors = [x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
    results = [y for y in pytree.tree_leaves(function(*tensors)) if isinstance(y, torch.Tensor)]
    wanted, sources = [x for x in tensors if x.requires_grad], [y for y in results if y.requires_grad]
    generator = torch.Generator().manual_seed(0)
    heads = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in sources]
    gradients = torch.autograd.grad(sources, wanted, heads, materialize_grads=True) if sources else ()
    return [x.detach() for x in (*results, *gradients)]


def assert_close(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = TOLERANCES.get(theirs.dtype, 0)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(function, *tensors, **options):
    """Hold a function's results and gradients to eager's, dtypes included."""
    expected = results_and_gradients(function, tensors)
    assert_close(results_and_gradients(compiled(function, **options), tensors), expected)


def operator_infos():
    """Return torch's own descriptions of its operators, by name. They need the package `expecttest`."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name: info for info in op_db}


def samples_of(info, dtype, count, seed=0):
    """Return up to `count` of an operator's sample inputs, each as a function and its tensors."""
    has_gradient = (
        info.supports_autograd and dtype in info.supported_backward_dtypes("cpu") and dtype.is_floating_point
    )
    torch.manual_seed(seed)
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=has_gradient))
    return [
        as_function(info, sample) for sample in random.Random(seed).sample(samples, min(count, len(samples)))
    ]


def as_function(info, sample):
    leaves, structure = pytree.tree_flatten(
        (sample.input, sample.args, sample.kwargs), lambda x: isinstance(x, torch.Size)
    )

    def function(*tensors):
        left = iter(tensors)
        filled = [next(left) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        first, args, kwargs = pytree.tree_unflatten(filled, structure)
        # Of a result that is a view of an input, AOTAutograd would take only the strides.
        return pytree.tree_map_only(torch.Tensor, torch.clone, info.op(first, *args, **kwargs))

    function.__doc__ = sample.summary()
    return function, [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
