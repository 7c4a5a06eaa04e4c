"""Our optimisers and loss beside PyTorch's, in float64."""

import numpy as np
import pytest
from support import normal

import treadle as td
from treadle.sym import Variable

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("kind", "options", "reduction", "limit"),
    [
        ("SGD", {"momentum": 0.9}, "sum", 2.0),
        ("Adam", {"betas": (0.8, 0.9)}, "none", None),
        ("AdamW", {"eps": 1e-3}, "mean", 0.7),
    ],
)
def test_training_follows_pytorch(kind, options, reduction, limit):
    options = {"lr": 0.05, "weight_decay": 0.1, **options}
    weights = {"table": normal(6, 4, dtype=float), "bias": normal(6, dtype=float, seed=1)}
    table, tokens = Variable("table"), np.zeros(5, np.int64)
    logits = td.sym.linear(table[Variable("tokens")], table, Variable("bias"))
    loss = td.sym.cross_entropy(logits, Variable("labels"), 2, reduction)
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in weights.items()}
    executor = loss.bind(weights | {"tokens": tokens, "labels": tokens}, grad_req="write")
    own = {"lr": 0.2, "weight_decay": 0}
    ours = getattr(td.optim, kind)(executor, **options, clip_norm=limit, groups=[{"params": ["bias"], **own}])
    groups = [{"params": [tensors["table"]]}, {"params": [tensors["bias"]], **own}]
    theirs, rng = getattr(torch.optim, kind)(groups, **options), np.random.default_rng(0)

    for step in range(12):
        tokens, labels = rng.integers(0, 6, (2, 5 + step))
        (found,) = executor.forward(tokens=tokens, labels=labels, is_train=True)
        executor.backward()
        ours.step()
        scores = torch.nn.functional.linear(tensors["table"][tokens], *tensors.values())
        wanted = torch.nn.CrossEntropyLoss(ignore_index=2, reduction=reduction)(scores, torch.tensor(labels))
        theirs.zero_grad()
        wanted.sum().backward()
        torch.nn.utils.clip_grad_norm_(tensors.values(), limit or np.inf)
        theirs.step()
        np.testing.assert_allclose(found.numpy(), wanted.detach().numpy(), 1e-10)
    for name, tensor in tensors.items():
        np.testing.assert_allclose(executor.arg_dict[name].numpy(), tensor.detach().numpy(), 1e-9)
