"""Hold the table of ATen ops to eager on torch's own sample inputs, results and gradients alike.

    python benchmarks/torch_operators.py [NAME ...] [--dtypes DTYPE ...] [--dynamic] [--kernels]

It needs torch and expecttest. A sample is left out if torch itself cannot trace it, or if what torch traces
does not give eager's results when torch runs it.
"""

import argparse
import collections
import fnmatch
import logging
import sys
import warnings
from pathlib import Path

import torch
from torch._functorch.aot_autograd import aot_function, make_boxed_func

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch_cases

from treadle.formats.torch import Unsupported

UNSET = "*empty*"  # whose results are whatever the memory held
WITHOUT_TIES = torch.float32, torch.float64  # torch does not say which of equal elements it picks


def torch_agrees(function, tensors, dynamic):
    """Return whether torch gives eager's results when it traces a function and runs the graphs itself."""
    try:
        expected = torch_cases.results_and_gradients(function, tensors)
        traced = aot_function(
            function,
            lambda module, _: make_boxed_func(module),
            dynamic=dynamic,
        )
        torch_cases.assert_close(torch_cases.results_and_gradients(traced, tensors), expected)
    except Exception:
        return False
    return True


def outcome(function, tensors, options):
    """Return "passed", "refused", "left out" or "failed", and the reason."""
    try:
        torch_cases.check(function, *tensors, dynamic=options.dynamic, kernels=options.kernels)
    except Unsupported as error:
        return "refused", str(error)
    except Exception as error:
        if not torch_agrees(function, tensors, options.dynamic):
            return "left out", repr(error)[:200] if options.verbose else ""
        return "failed", f"{function.__doc__}: {' '.join(repr(error).split())[:300]}"
    return "passed", ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=["*"], help="operators, as shell patterns")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "int64"])
    parser.add_argument("--samples", type=int, default=8, help="the most for each operator and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dynamic", action="store_true", help="trace with symbolic sizes")
    parser.add_argument("--kernels", action="store_true", help="run kernels, and not the ops' references")
    parser.add_argument("--verbose", action="store_true", help="say why samples are left out")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    totals, operators = collections.Counter(), collections.Counter()
    for name, info in sorted(torch_cases.operator_infos().items()):
        if fnmatch.fnmatch(name, UNSET) or not any(fnmatch.fnmatchcase(name, each) for each in options.names):
            continue
        dtypes = [getattr(torch, dtype) for dtype in options.dtypes]
        found = [
            outcome(*sample, options)
            for dtype in dtypes
            if dtype in info.supported_dtypes("cpu")
            and (name not in ("topk", "kthvalue") or dtype in WITHOUT_TIES)
            for sample in torch_cases.samples_of(info, dtype, options.samples, options.seed)
        ]
        counts = collections.Counter(kind for kind, _ in found)
        totals += counts
        operators[next((kind for kind in ("failed", "refused", "passed") if counts[kind]), "left out")] += 1
        for kind, reason in dict(reversed(found)).items():
            if reason:
                print(f"{name}: {counts[kind]} of {len(found)} {kind}: {reason}", flush=True)
    print(f"samples: {dict(totals)}\noperators, by their worst sample: {dict(operators)}")
    return int(totals["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
