import numpy as np
import pytest
from support import assert_close, normal

import treadle as td
from treadle.sym import Variable, cross_entropy

LOGITS, LABELS = Variable("logits"), Variable("labels")


def stored_sample_loss_options():
    losses = [cross_entropy(LOGITS, LABELS, -100, how) for how in ("mean", "sum", "none")]
    return td.sym.Group(losses), {"logits": normal(3, 4), "labels": np.array([1, -100, 3])}


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_ignored_examples_count_for_nothing_at_any_batch_size(reduction):
    loss = cross_entropy(Variable("logits", ("batch", 3, 5)), LABELS, -100, reduction)
    executor = loss.simple_bind(logits=(2, 3, 5), grad_req="write")
    for batch in (2, 4, 7):
        logits, labels = normal(batch, 3, 5), np.arange(3 * batch).reshape(-1, 3) % 5
        weights = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        losses, slopes = -np.log((weights * np.eye(5)[labels]).sum(-1)), weights - np.eye(5)[labels]
        labels[::2, 1], logits[::2, 1], losses[::2, 1], slopes[::2, 1] = -100, np.nan, 0, 0
        count = (labels >= 0).sum() if reduction == "mean" else 1
        (found,) = executor.forward(logits=logits, labels=labels, is_train=True)
        executor.backward(head := normal(*found.shape, seed=1))
        assert_close(found, np.float32(losses if reduction == "none" else losses.sum() / count))
        assert_close(executor.grad_dict["logits"], np.float32(slopes * head[..., None] / count), terms=1)


def test_a_batch_that_is_all_ignored_has_no_mean_and_no_gradient():
    executor = cross_entropy(LOGITS, LABELS, 0).bind(logits=normal(2, 3), labels=[0, 0], grad_req="write")
    assert np.isnan(executor.forward(is_train=True)[0].item())
    executor.backward()
    assert not executor.grad_dict["logits"].numpy().any()


def test_mistakes():
    with pytest.raises(IndexError, match="label -1 "):
        td.nd.cross_entropy(normal(2, 3), [-100, -1], ignore_index=-100).item()
    with pytest.raises(ValueError, match="'mean', 'sum' or 'none'"):
        td.nd.cross_entropy(normal(2, 3), [0, 1], reduction="max")
    with pytest.raises(TypeError, match="integer for ignore_index"):
        td.nd.cross_entropy(normal(2, 3), [0, 1], ignore_index=0.5)
