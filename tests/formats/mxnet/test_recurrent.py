"""What MXNet's RNN does only on a GPU, and what is refused. The rest is among the operators' cases."""

import json

import numpy as np
import pytest
from model_helpers import in_numpy, operator_cases
from support import assert_close_to_scale, normal

import treadle as td


def changed(folder, word, more=(), **attrs):
    """Load the case that has `word` in its line, with other attributes and more inputs for its RNN."""
    case = next(case for case in operator_cases() if word in case.line)
    graph = json.loads(json.dumps(case.graph))
    (layer,) = [node for node in graph["nodes"] if node["op"] == "RNN"]
    layer["attrs"].update(attrs)
    for name in more:
        layer["inputs"].append([len(graph["nodes"]), 0])
        graph["nodes"].append({"op": "null", "name": name, "inputs": []})
    (folder / "case-symbol.json").write_text(json.dumps(graph))
    return td.load(folder / "case-symbol.json", case.params), case.inputs


@pytest.mark.parametrize("word", ['mode="gru"', 'mode="lstm", bidirectional'])
def test_each_sequence_is_run_as_if_it_were_alone_and_cut_to_its_length(word, tmp_path):
    whole, inputs = changed(tmp_path, word)
    model, _ = changed(tmp_path, word, ["lengths"], use_sequence_length="True")
    y, *states = model.run(inputs | {"lengths": np.int32([2, 3])})
    for row, length in enumerate([2, 3]):
        alone = {name: array[:, row : row + 1] for name, array in inputs.items()}
        expected = in_numpy(whole, alone | {"a": alone["a"][:length]})
        for result, wanted in zip([y[:length], *states], expected, strict=True):
            assert_close_to_scale(result[:, row : row + 1], wanted)
        assert not y[length:, row].any()


def test_the_cell_state_is_clipped(tmp_path):
    bounds = {"lstm_state_clip_min": "-0.125", "lstm_state_clip_max": "0.25"}
    model, inputs = changed(tmp_path, 'mode="lstm", bidirectional', **bounds)
    y, _, c = model.run(inputs)
    assert (c.min(), c.max()) == (-0.125, 0.25)
    assert np.tanh(-0.125) <= y.min() and y.max() <= np.tanh(0.25)


def test_a_gluon_export_takes_any_batch_and_packs_its_weights_ahead_of_the_run(tmp_path):
    model, _ = changed(tmp_path, 'gluon_rnn("GRU"')
    executor = model.symbol.bind({**model.params, "a": normal(6, 5, 2)})
    assert executor.run()[0].shape == (6, 5, 3)
    steps = executor._planner.bound.program.steps
    assert not [step for step in steps if step.op == "concatenate" or "pack" in repr(step.kernel)]


@pytest.mark.parametrize(
    ("word", "attrs", "message"),
    [
        ("gru", {"projection_size": "2"}, "only for lstm"),
        ("gru", {"use_sequence_length": "True"}, "expected 4 inputs, got 3"),
        ("gru", {"num_layers": "0"}, "at least 1"),
        ("gru", {"num_layers": "99999999999"}, "at most 1024 layers"),
        ("lstm", {"lstm_state_clip_min": "0"}, "both lstm_state_clip_min and lstm_state_clip_max"),
        (
            "lstm",
            {f"lstm_state_clip_{end}": "1" for end in ("min", "max", "nan")},
            "lstm_state_clip_nan is not",
        ),
    ],
)
def test_what_cannot_run_is_refused_at_load(word, attrs, message, tmp_path):
    with pytest.raises(td.ModelFileError, match=message):
        changed(tmp_path, f'mode="{word}"', **attrs)


def test_data_that_does_not_fit_the_parameters_is_refused(tmp_path):
    model, inputs = changed(tmp_path, 'mode="rnn_tanh"')
    with pytest.raises(ValueError, match="expected 16 parameters for 4 features, got 14"):
        model.run(inputs | {"a": normal(4, 2, 4)})
