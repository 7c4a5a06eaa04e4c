"""The table of ATen ops against eager: results, dtypes and gradients."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch_cases import check, operator_infos, samples_of, variables_for  # noqa: E402

from treadle.formats.torch import Unsupported, decompositions, is_supported, translate  # noqa: E402
from treadle.formats.torch.table import TRANSLATIONS  # noqa: E402
from treadle.graph import Graph, value_of  # noqa: E402

F = torch.nn.functional

# One from each family of translations. benchmarks/torch_operators.py takes all of torch's operators.
SAMPLED = """
    addmm cat cumsum diagonal div.floor_rounding flip gather index_add index_copy max.reduction_with_dim pow
    scatter_reduce.amax slice_scatter sort split unfold var where nn.functional.avg_pool1d
    nn.functional.batch_norm nn.functional.conv_transpose2d nn.functional.embedding nn.functional.group_norm
    nn.functional.interpolate.bilinear nn.functional.nll_loss nn.functional.pad.reflect
"""


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def weights(*shape):
    return torch.randn(shape, requires_grad=True)


def traced(function, *tensors):
    return make_fx(function, decompositions(), tracing_mode="fake")(*tensors).graph


def ops_of(function, *tensors):
    graph = traced(function, *tensors)
    return [
        node.op for node in Graph(map(value_of, translate(graph, variables_for(graph, tensors)[0]))).nodes
    ]


@pytest.fixture(scope="module")
def infos():
    pytest.importorskip("expecttest")
    return operator_infos()


@pytest.mark.parametrize("name", SAMPLED.split())
def test_torchs_own_samples(name, infos):
    for function, tensors in samples_of(infos[name], torch.float32, 1, seed=3):
        check(function, *tensors, kernels=False)


def test_promotion_is_torchs():
    dtypes = torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float64
    vectors = [torch.tensor([1, 3, 200]).to(dtype) for dtype in dtypes]
    scalars = [torch.tensor(2).to(dtype) for dtype in dtypes[3:]]

    def mixed(*tensors):
        pairs = itertools.product(tensors[: len(vectors)], [*tensors[3:], 3, 0.1])
        return [y for a, b in pairs for y in (a * b, a / b, a > b)]

    check(mixed, *vectors, *scalars, kernels=False)
    integers, halves = torch.tensor([2**24 - 1, 4], dtype=torch.int32), torch.tensor([0.1, 6e4]).half()
    check(lambda i: (i.sum(), i.sqrt(), i > 2**24 - 0.5), integers, kernels=False)
    check(lambda h: (h == 0.1, h * 1e-8 * 1e4), halves, kernels=False)


def test_indices_that_are_apart_masks_and_grids():
    def function(x, i, j, v):
        y = x.clone()
        y[:, i[:, None], j] = v
        y[i, :, j] += 1
        y[y > 1] = 0.5
        return y, x[i, :, j], x[:, i[:, None], j], x[..., -j], x[:, i, j]

    check(function, weights(3, 4, 5), torch.tensor([2, 0]), torch.tensor([1, 4]), weights(2), kernels=False)


def test_arithmetic_on_sizes_stays_symbolic():
    def function(x):
        rows, columns = x.shape
        part = x[rows // 3 : -1, : torch.sym_min(rows, columns)]
        return part * columns**-0.5, torch.arange(rows * columns).reshape(columns, rows) % (rows + 1)

    for shape in (7, 4), (5, 9):
        check(function, weights(*shape), dynamic=True, kernels=False)


@pytest.mark.parametrize(("queries", "masked"), [(6, False), (4, False), (4, True)])
def test_attention_lines_up_its_causal_mask_as_torch_does(queries, masked):
    def function(q, k, v, mask):
        mask = mask if masked else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked, enable_gqa=True)

    seen, mask = set(), torch.rand(queries, 6) > torch.tensor([1.0, *[0.3] * (queries - 1)])[:, None]
    check(function, weights(2, 4, queries, 8), weights(2, 2, 6, 8), weights(2, 2, 6, 8), mask, seen=seen)
    assert "treadle.attention_backward.default" in seen


def test_a_convolutional_network_trains_on_our_gradients():
    def function(x, w, gamma, labels):
        y = F.batch_norm(F.conv2d(x, w, stride=2, padding=1), None, None, gamma, training=True)
        return F.cross_entropy(F.max_pool2d(y.relu(), 2).mean((2, 3)), labels, ignore_index=3)

    check(function, weights(3, 2, 9, 8), weights(4, 2, 3, 3), weights(4), torch.tensor([0, 3, 2]))


def test_layers_stay_whole():
    x, w, b = torch.ones(2, 3, 8), torch.ones(8, 8), torch.ones(8)
    assert ops_of(lambda x, w, b: F.gelu(F.linear(F.layer_norm(x, [8], b, b), w, b)), x, w, b) == [
        "layer_norm", "linear", "gelu",
    ]  # fmt: skip

    def grouped(q, k):
        k = k[:, :, None].expand(1, 2, 3, 5, 8).reshape(1, 6, 5, 8)
        return F.scaled_dot_product_attention(q, k, k)

    q, k = torch.randn(1, 6, 4, 8), torch.randn(1, 2, 5, 8)
    assert ops_of(grouped, q, k) == ["attention"]
    check(grouped, q, k)


def test_support_depends_on_dtypes_and_arguments():
    def supported(function, x):
        return all(map(is_supported, traced(function, x).nodes))

    x = torch.ones(1, 1, 4, 4)
    assert supported(torch.neg, x) and not supported(torch.neg, x.bfloat16())
    assert supported(lambda x: F.conv2d(x, x), x) and not supported(lambda x: F.conv2d(x, x), x.long())
    assert not supported(torch.rand_like, x) and not supported(torch.lgamma, x)


def test_a_fallback_stands_in_for_what_the_table_lacks():
    graph = traced(lambda x: torch.lgamma(x).exp(), x := torch.ones(3))
    inputs, asked = variables_for(graph, [x])[0], []
    with pytest.raises(Unsupported, match=r"aten\.lgamma"):
        translate(graph, inputs)
    (y,) = translate(graph, inputs, lambda node, args, kwargs: asked.append(node.target) or -args[0])
    assert asked == [torch.ops.aten.lgamma.default] and [node.op for node in y.nodes] == ["negative", "exp"]


def test_core_aten_is_covered_but_for_what_the_docs_list():
    names = [
        name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")
    ]
    ops = [getattr(getattr(torch.ops.aten, name), form or "default") for name, _, form in names]
    known = {*TRANSLATIONS, *decompositions()}
    missing = [
        op for op in ops if torch.Tag.core in op.tags and op not in known and not op._schema.is_mutable
    ]
    assert {op.overloadpacket.__name__ for op in missing} <= {
        "_fft_c2r", "_fft_r2c", "sym_is_contiguous", "sym_storage_offset", "sym_stride",
    }  # fmt: skip
