"""A bad batch raises once, skips its update, and leaves the model as if it had never come."""

import threading

import numpy as np
import pytest
from support import assert_same, held_back, normal

import treadle as td
from treadle.sym import Variable

GOOD, BAD = [0, 1, 2, 0], [0, 1, 9, 0]


class Training:
    def __init__(self, update="Adam", request="write"):
        hidden = td.sym.linear(Variable("x"), Variable("w"))
        logits = td.sym.batch_norm(hidden, *map(Variable, ["gamma", "beta", "mean", "var"]))
        ones, zeros = np.ones(3, "f4"), np.zeros(3, "f4")
        self.model = td.Model(logits, w=normal(3, 5), gamma=ones, beta=zeros, mean=zeros, var=ones)
        self.executor = td.sym.cross_entropy(logits, Variable("labels")).bind(
            {**self.model.params, "x": normal(4, 5), "labels": GOOD},
            grad_req=dict.fromkeys(["w", "gamma"], request),
        )
        options = {"momentum": 0.9} if update == "SGD" else {}
        self.update = getattr(self, update, None) or getattr(td.optim, update)(self.executor, **options).step

    def in_place(self):
        for name, gradient in self.executor.grad_dict.items():
            self.executor.arg_dict[name] -= 0.1 * gradient

    def assigned(self):
        for name, gradient in self.executor.grad_dict.items():
            self.model.params[name][...] = self.model.params[name] - 0.1 * gradient

    def step(self, labels):
        (loss,) = self.executor.forward(labels=labels, is_train=True)
        self.executor.backward()
        self.update()
        return loss

    def assert_as_after_good_batches(self, count, **options):
        other = Training(**options)
        for _ in range(count):
            other.step(GOOD)
        for name, array in other.model.params.items():
            assert_same(self.model.params[name], array.numpy())


@pytest.mark.parametrize("update", ["SGD", "Adam", "in_place", "assigned"])
def test_only_the_bad_batch_is_skipped_even_with_later_ones_pending(any_engine, update):
    training = Training(update)
    with held_back(training.model.params["w"]):
        losses = [training.step(labels) for labels in (GOOD, BAD, GOOD, GOOD)]
    losses[0].item()
    with pytest.raises(IndexError, match="label 9"):
        losses[1].item()
    assert losses[3].item() < losses[0].item()
    training.assert_as_after_good_batches(3, update=update)


@pytest.mark.parametrize(
    "read",
    [
        lambda training, path: training.model.save(path),
        lambda training, path: training.model.run(normal(4, 5)),
        lambda training, path: training.model.params["w"].numpy(),
        lambda training, path: (training.model.params["w"] * 2).sum().item(),
        lambda training, path: training.executor.outputs[0].item(),
        lambda training, path: td.engine.get().wait_for_var(training.model.params["mean"]),
        lambda training, path: td.engine.get().wait_for_all(),
    ],
)
def test_an_error_that_nobody_saw_is_raised_once_by_the_next_read(any_engine, read, tmp_path):
    training = Training()
    for labels in (BAD, GOOD, BAD, GOOD):
        training.step(labels)
    with pytest.raises(IndexError, match="label 9") as caught:
        read(training, tmp_path / "model.safetensors")
    assert "also failed" in caught.value.__notes__[-1]
    read(training, tmp_path / "model.safetensors")
    training.assert_as_after_good_batches(2)


async def test_an_await_raises_it_too(any_engine):
    training = Training()
    training.step(BAD)
    with pytest.raises(IndexError, match="label 9"):
        await training.model.params["w"]
    assert_same(await training.model.params["w"], normal(3, 5))


def test_a_batch_that_failed_before_the_forward_pass(any_engine):
    training = Training()
    with pytest.raises(IndexError, match="index 7"):
        training.step(td.array(GOOD)[[0, 1, 2, 7]]).item()
    training.step(GOOD)
    training.assert_as_after_good_batches(1)


def test_added_gradients_and_a_running_total_leave_the_batch_out(any_engine):
    training, total = Training(request="add"), td.nd.zeros(())
    training.update = lambda: None
    for labels in (GOOD, BAD, GOOD):
        total += training.step(labels)
    with pytest.raises(IndexError, match="label 9"):
        total.item()
    single = Training()
    assert total.item() == 2 * single.step(GOOD).item()
    assert_same(training.executor.grad_dict["w"], 2 * single.executor.grad_dict["w"].numpy())


def test_a_bad_batch_inside_a_task_that_holds_the_weights(any_engine):
    training = Training()

    def steps():
        with pytest.raises(IndexError, match="label 9"):
            training.step(BAD).item()
        training.step(GOOD)

    any_engine.push(steps, writes=list(training.model.params.values())).result()
    training.assert_as_after_good_batches(1)


def test_steps_that_ctrl_c_cancels_leave_the_weights_fit_to_save():
    training, gate = Training(), threading.Event()
    with pytest.raises(KeyboardInterrupt), td.engine.ThreadedEngine(2) as engine:
        training.step(GOOD)
        engine.wait_for_all()
        started = threading.Event()
        engine.push(lambda: (started.set(), gate.wait(0.2)), writes=[training.model.params["w"]])
        training.step(GOOD)
        started.wait(30)
        raise KeyboardInterrupt
    training.assert_as_after_good_batches(1)


@pytest.mark.parametrize("how", ["run", "forward"])
def test_a_state_survives_a_run_that_a_failed_input_skips(any_engine, how):
    add_to = td.ops.register("add_to", lambda total, x: np.add(total, x, out=total), mutates=[0])
    executor = add_to(Variable("total"), Variable("x")).bind(x=[1.0], aux_states={"total": [0.0]})
    with pytest.raises(IndexError, match="index 3"):
        np.asarray(getattr(executor, how)(x=td.array([1.0])[[3]])[0])
    assert executor.run()[0].tolist() == [1]
