"""Clipping, groups and checkpoints. tests/pytorch/test_optimizers_like_torch.py compares the updates."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import assert_close, assert_same, held_back, normal

import treadle as td
from treadle.sym import Variable

LOGITS = td.sym.linear(td.sym.dropout(Variable("x"), 0.3), Variable("w"), Variable("b"))


def linear(**slopes):
    """Return an executor of weights that are 1, after a backward pass whose gradients are `slopes`."""
    loss = sum((Variable(name) * np.float32(slope)).sum() for name, slope in slopes.items())
    executor = loss.bind({name: np.ones(np.shape(s), "f4") for name, s in slopes.items()}, grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    return executor


@pytest.mark.parametrize(
    ("scale", "limit", "factor"), [(1, 1, 1 / 13), (1, 20, 1), (1, None, 1), (1e30, 1, 1 / 13)]
)
def test_clipping_scales_all_gradients_by_their_joint_norm(scale, limit, factor):
    executor = linear(a=[3 * scale, -4 * scale], b=12 * scale, c=[])
    optimizer = td.optim.SGD(executor, lr=1)
    optimizer.clip_norm = limit
    optimizer.step()
    assert_close(executor.arg_dict["a"], np.float32([1 - 3 * factor, 1 + 4 * factor]))
    assert executor.arg_dict["b"].item() == pytest.approx(1 - 12 * factor, rel=1e-5)
    assert executor.grad_dict["b"].item() == np.float32(12 * scale)


def test_groups_override_settings_as_they_are_at_the_push():
    executor = linear(a=[1], b=[1], c=[1])
    groups = [{"params": ["a"], "lr": 0.5}, {"params": ["b"], "weight_decay": 0}]
    optimizer = td.optim.SGD(executor, lr=0.25, weight_decay=1, groups=groups)
    with held_back(executor.arg_dict["a"]):
        optimizer.step()
        optimizer.lr, optimizer.groups[0]["lr"] = 0, 2
        optimizer.step()
    assert [array.item() for array in executor.arg_dict.values()] == [-2, 0.75, 0.5]


def test_adamw_decays_a_weight_outside_its_moments():
    executor = linear(w=[5, 0])
    td.optim.AdamW(executor, lr=0.1, weight_decay=0.5).step()
    assert_close(executor.arg_dict["w"], np.float32([0.85, 0.95]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [{"params": "a"}]}, "list of names"),
        ({"groups": [{"params": ["z"]}]}, "'z', which is no argument"),
        ({"groups": [{"params": ["a"]}, {"params": ["a"]}]}, "in groups 0 and 1"),
        ({"groups": [{"params": ["a"], "decay": 1}]}, "unknown setting 'decay'"),
        ({"groups": [{"params": ["a"], "lr": -1}]}, "group 0.*lr"),
        ({"clip_norm": -1}, "clip_norm"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        td.optim.AdamW(linear(a=[1]), **options)


def training(model, kind, **options):
    loss = td.sym.cross_entropy(model.symbol, Variable("labels"))
    batch = {"x": normal(4, 5), "labels": [0, 1, 2, 0]}
    executor = loss.bind({**model.params, **batch}, grad_req={"w": "write", "b": "write"})
    optimizer = kind(executor, **options)

    def train(steps):
        for step in steps:
            executor.forward(x=normal(4, 5, seed=step), is_train=True)
            executor.backward()
            optimizer.step()

    return optimizer, train


@pytest.mark.parametrize(("kind", "options"), [(td.optim.SGD, {"momentum": 0.9}), (td.optim.AdamW, {})])
def test_a_resumed_run_equals_an_uninterrupted_one(kind, options, tmp_path):
    model, groups = td.Model(LOGITS, w=normal(3, 5), b=normal(3)), [{"params": ["b"], "lr": 0.2}]
    optimizer, train = training(model, kind, lr=0.05, clip_norm=0.5, groups=groups, **options)
    train(range(3))
    state, generator = optimizer.state_dict(), td.random.get_state()
    model.save(tmp_path / "model.safetensors")
    train(range(3, 6))
    save_file(state, tmp_path / "optimizer.safetensors")

    resumed = td.load(tmp_path / "model.safetensors")
    other, train = training(resumed, kind, groups=[{"params": ["b"], "weight_decay": 1}])
    other.load_state_dict(load_file(tmp_path / "optimizer.safetensors"))
    td.random.set_state(generator)
    train(range(3, 6))
    for name, array in model.params.items():
        assert_same(resumed.params[name], array.numpy())
    np.testing.assert_equal(other.state_dict(), optimizer.state_dict())
    assert state["step"] == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mean.w": np.zeros(3)}, r"shape \(2,\) for 'mean.w'"),
        ({"square.w": None}, "lacks 'square.w'"),
        ({"betas": None}, "state of Adam"),
        ({"mean.other": np.zeros(2)}, "'mean.other'"),
        ({"groups.0.lr": 0.1}, "'groups.0.lr'"),
        ({"step": -1}, "count"),
        ({"lr": np.nan}, "lr"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(change, message):
    optimizer = td.optim.Adam(linear(w=[1, 2]))
    optimizer.step()
    changed = {key: x for key, x in (optimizer.state_dict() | change).items() if x is not None}
    optimizer.step()
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(changed)
    np.testing.assert_equal(optimizer.state_dict(), before)


def test_the_generator_refuses_what_is_not_its_state():
    with pytest.raises(ValueError, match="get_state"):
        td.random.set_state([1.5, 2])


def test_an_optimiser_that_has_stepped_follows_a_loaded_state_and_a_changed_group():
    executor = linear(a=[1.0], b=[1.0])
    optimizer = td.optim.SGD(executor, lr=1, momentum=0.5, groups=[{"params": ["a"], "lr": 0}])
    optimizer.step()
    optimizer.load_state_dict({**optimizer.state_dict(), "velocity.b": np.float32([10])})
    optimizer.step()
    assert executor.arg_dict["b"].numpy() == 1 - 1 - (5 + 1)
    optimizer.groups[0]["params"][:] = ["b"]
    optimizer.step()
    assert [executor.arg_dict[name].numpy() for name in "ab"] == [1 - 1.75, -6]


def test_a_weight_that_turns_read_only_between_steps_is_refused():
    weight = np.ones(2, "f4")
    executor = Variable("w").sum().bind({"w": td.NDArray(weight)}, grad_req="write")
    executor.forward(is_train=True)
    executor.backward()
    optimizer = td.optim.SGD(executor, lr=0.25)
    optimizer.step()
    assert executor.arg_dict["w"].tolist() == [0.75, 0.75]
    weight.flags.writeable = False
    with pytest.raises(ValueError, match="'w' has a gradient, but its array is read-only"):
        optimizer.step()
    weight.flags.writeable = True
    optimizer.step()
    assert executor.arg_dict["w"].tolist() == [0.5, 0.5]
