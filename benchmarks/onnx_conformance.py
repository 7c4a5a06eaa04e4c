"""Run ONNX's own node test cases through td.onnx_backend, and count what passes and what is refused."""

import argparse
import collections
import re
import warnings

import numpy as np
import onnx
from harness import table
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from tqdm import tqdm

import treadle as td
from treadle.formats import ModelFileError


def as_array(value) -> np.ndarray | list | None:
    """Return a tensor as an array, a sequence as a list of them, and an empty optional as None."""
    if value is None or isinstance(value, list):
        return value and [as_array(item) for item in value]
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def flattened(values) -> list[np.ndarray]:
    """Spell out each sequence after its length. ONNX's runner cannot compare the scalars in one."""
    groups = ([np.array(len(x)), *x] if isinstance(x, list) else [x] for x in values)
    return [np.array(None) if x is None else x for group in groups for x in group]


def outcome(case) -> tuple[str, str]:
    """Return "passed", "refused", "wrong" or "failed", and the reason."""
    try:
        prepared = td.onnx_backend.prepare(case.model)
        for inputs, outputs in case.data_sets:
            results = prepared.run([as_array(value) for value in inputs])
            expected = flattened(map(as_array, outputs))
            Runner.assert_similar_outputs(expected, flattened(results), case.rtol, case.atol)
    except ModelFileError as error:
        return "refused", str(error)
    except Exception as error:
        return "wrong" if isinstance(error, AssertionError) else "failed", " ".join(repr(error).split())
    return "passed", ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="run the cases whose names match")
    parser.add_argument("--refusals", action="store_true", help="list the refused cases too")
    options = parser.parse_args()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # making the cases overflows on purpose
        cases = [case for case in load_model_tests(kind="node") if re.search(options.pattern, case.name)]
    outcomes = {case.name: outcome(case) for case in tqdm(cases, disable=None, leave=False)}

    counts = collections.Counter(kind for kind, _ in outcomes.values())
    kinds = ["passed", "refused", "wrong", "failed"]
    table(["onnx", "cases", *kinds], [[onnx.__version__, len(cases), *(counts[kind] for kind in kinds)]])
    shown = kinds[1:] if options.refusals else kinds[2:]
    if rows := [(name, kind, reason[:200]) for name, (kind, reason) in outcomes.items() if kind in shown]:
        table(["case", "outcome", "reason"], rows)
    raise SystemExit(bool(counts["wrong"] or counts["failed"]))


if __name__ == "__main__":
    main()
