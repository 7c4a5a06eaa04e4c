"""The subcommands that work on models. `main.py` declares their options, and imports this only to run one."""

import contextlib
import statistics
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from treadle import _quantize, engine, formats
from treadle._errors import blaming
from treadle._loading import load
from treadle._model import Inputs, Model
from treadle.dask import _imported
from treadle.executor.arguments import with_free_batches
from treadle.executor.executor import segment_graphs
from treadle.graph import Graph, Node, TensorType, bodies_of, infer, quote
from treadle.graph.names import names_of
from treadle.kernels import cache_folder
from treadle.kernels.jit import store
from treadle.kernels.jit.batch import showing_progress

from . import Result
from .array_files import (
    check_not_read,
    check_target,
    input_files,
    pair_with_targets,
    read_arrays,
    read_inputs,
    write_outputs,
)
from .input_shapes import InputShape, input_shapes, random_inputs, shape_advice


def _showing_compilation(options: Namespace) -> contextlib.AbstractContextManager[None]:
    """Count the kernels as they are compiled. With a warm cache, show nothing."""
    return showing_progress(delay=1e-6, mininterval=0, disable=options.json)


def _table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _described(
    types: Iterable[tuple[str, Any]], declared: Mapping[str, TensorType] | None = None
) -> list[dict[str, Any]]:
    """Return inputs or outputs for JSON, with the names of sizes that their `declared` types have."""
    names = {name: names_of(type.shape) for name, type in (declared or {}).items()}
    return [
        {"name": name, "dtype": getattr(x.dtype, "name", None), "shape": x.shape}
        | ({"size_names": names[name]} if any(names.get(name, ())) else {})
        for name, x in types
    ]


def _declaration(declared: TensorType, shown: TensorType) -> str:
    """Return a note with the names of sizes, if the type that is shown lacks some."""
    return f"declared as {declared}" if any(names_of(declared.shape)) and str(declared) != str(shown) else ""


def _summary(array: np.ndarray) -> list[str]:
    if not array.size:
        return [""] * 3
    with np.errstate(all="ignore"):
        return [f"{float(x):.6g}" for x in (array.min(), array.mean(dtype=np.float64), array.max())]


def _results(
    model: Model, batches: Iterable[tuple[str, Inputs]], options: Namespace
) -> Generator[list[np.ndarray], None, None]:
    """Run named batches in order, here or on a cluster."""
    if options.scheduler is not None:
        yield from _imported("predict").predict(model, batches, options.scheduler, None, options.backend)
        return
    executor = None
    for name, batch in batches:
        with blaming(name), _showing_compilation(options):
            inputs = model._complete(batch, {})
            executor = executor or model._bound_to(inputs, options.backend)
            results = executor.run(inputs)
        yield results


def _load(options: Namespace) -> tuple[Model, list[Path]]:
    """Return the model, and all the files that it and the --input options are read from."""
    with formats.listing_reads() as files:
        model = load(options.model, options.params)
    return model, [*files, *input_files(getattr(options, "input", []))]


def run(options: Namespace) -> Result:
    """Run a model once, or once for each of many files."""
    model, read = _load(options)
    inputs = read_inputs(options.input, model.input_names)
    if options.fetch:
        model = model._part(tuple(options.fetch))
        inputs = {name: array for name, array in inputs.items() if name in model.input_names}
    if options.each:
        return _run_each(model, inputs, read, options)
    batch = model._complete(inputs, {})
    if options.output:
        check_target(options.output, model.output_names)
        check_not_read([options.output], read)
    (results,) = _results(model, [(", ".join(options.input) or options.model, batch)], options)
    outputs = list(zip(model.output_names, results, strict=True))
    rows = [(quote(name), TensorType(array.dtype, array.shape), *_summary(array)) for name, array in outputs]
    text = _table([("output", "type", "min", "mean", "max"), *rows])
    if options.output:
        write_outputs(options.output, outputs)
        text += f"\nwrote {options.output}"
    return Result(text, {"outputs": _described(outputs), "file": options.output and str(options.output)})


def _run_each(
    model: Model, shared: Mapping[str, np.ndarray], read: Sequence[Path], options: Namespace
) -> Result:
    """Write each file's outputs to a file of the same stem. `shared` goes into every run."""
    if options.output is None:
        raise ValueError("--each needs --output FOLDER, for a file of outputs from each run")
    if not (wanted := [name for name in model.input_names if name not in shared]):
        raise ValueError("--each has no input left to give; --input is for those that all runs share")
    sources = pair_with_targets(options.each, options.output)
    check_not_read(sources, [*read, *sources.values()])
    options.output.mkdir(parents=True, exist_ok=True)
    batches = ((str(path), {**shared, **read_arrays(path, wanted)}) for path in sources.values())
    with (
        contextlib.closing(_results(model, batches, options)) as results,
        tqdm(results, total=len(sources), unit=" files", leave=False, disable=options.json) as progress,
    ):
        for target, arrays in zip(sources, progress, strict=True):
            write_outputs(target, list(zip(model.output_names, arrays, strict=True)))
    files = [{"input": str(source), "output": str(target)} for target, source in sources.items()]
    return Result(f"wrote {len(files):,} file{'s' * (len(files) > 1)} to {options.output}", {"files": files})


def _all_nodes(graph: Graph) -> list[Node]:
    """Return a graph's nodes, with those in the bodies of its branches and loops."""
    return [
        *graph.nodes,
        *[n for node in graph.nodes for body in bodies_of(node).values() for n in _all_nodes(body)],
    ]


def inspect(options: Namespace) -> Result:
    """Describe a model, and how it runs if its inputs' shapes are known."""
    model = load(options.model, options.params)
    given = read_inputs(options.input, model.input_names)
    settled, memory, segments = input_shapes(model.input_types, options.shape, given), None, None
    types = {name: shape.type for name, shape in settled.items()}
    if advice := shape_advice(settled):
        shapes = {name: type.shape for name, type in types.items() if type.known}
        symbol = with_free_batches(model.symbol, shapes)
        symbol = infer(symbol, model._stated(symbol, shapes, {}))
    else:
        with _showing_compilation(options):
            executor = model.bind({name: type.shape for name, type in types.items()}, options.backend)
            # Only a run plans a graph that is cut. On made-up values, a loop might never end.
            if segment_graphs(executor) is not None:
                if missing := [name for name in types if name not in given]:
                    advice = " ".join(f"--input {name}=FILE" for name in missing)
                    advice += ", since this graph is planned as it runs"
                else:
                    executor.run(given)
                    segments = segment_graphs(executor)
        symbol, memory = executor.symbol, None if advice else executor.memory

    regions = [n for graph in segments or [symbol] for n in _all_nodes(graph) if n.subgraph is not None]
    inner = [each for n in _all_nodes(symbol) for each in ([n] if n.subgraph is None else n.subgraph.nodes)]
    scope = f" of the largest of {len(segments)} segments" if segments else ""
    kinds = Counter((node.attrs["by"], " ".join(each.op for each in node.subgraph.nodes)) for node in regions)
    count = sum(value.size for value in model.params.values())
    size = sum(value.nbytes for value in model.params.values())
    outputs = list(zip(model.output_names, [value.type for value in symbol.outputs], strict=True))
    declared_inputs, declared_outputs = model.input_types, model.output_types
    ends = [("input", quote(n), t, _declaration(declared_inputs[n], t)) for n, t in types.items()]
    ends += [("output", quote(n), t, _declaration(declared_outputs[n], t)) for n, t in outputs]
    sections = [
        str(symbol),
        _table(ends),
        f"{len(inner):,} ops, {len(regions):,} regions, {count:,} parameters in {size / 1e6:,.2f} MB",
        kinds and _table([("regions", "by", "ops"), *[(n, *kind) for kind, n in kinds.most_common()]]),
        f"for regions and the memory plan, add {advice}" if memory is None else f"memory{scope}: {memory}",
    ]
    fields = ("arena_bytes", "lower_bound_bytes", "unshared_bytes")
    data = {
        "inputs": _described(types.items(), declared_inputs),
        "outputs": _described(outputs, declared_outputs),
        "parameters": count,
        "parameter_bytes": size,
        "ops": Counter(node.op for node in inner),
        "regions": [{"by": n.attrs["by"], "ops": [each.op for each in n.subgraph.nodes]} for n in regions],
        "memory": memory and {field: getattr(memory, field) for field in fields},
        "graph": sections[0],
    }
    return Result("\n\n".join(str(section) for section in sections if section), data)


def bench(options: Namespace) -> Result:
    """Time a model, from NumPy arrays to NumPy arrays. The planning that a new shape needs is timed too."""
    start = time.perf_counter()
    model, read = _load(options)
    if options.profile:
        formats.check_folder(Path(options.profile))
        check_not_read([Path(options.profile)], read)
    given = read_inputs(options.input, model.input_names)
    shapes = input_shapes(model.input_types, options.shape, given)
    if advice := shape_advice(shapes):
        raise ValueError(f"the model does not state the shapes of its inputs: add {advice}")
    stream = (given | drawn for drawn in random_inputs({n: s for n, s in shapes.items() if n not in given}))
    inputs, varies = next(stream), any(shape.drawn for shape in shapes.values())
    with _showing_compilation(options):
        executor = model._bound_to(inputs, options.backend)
        executor.run(inputs)
    first, times = time.perf_counter() - start, list[float]()
    seen: set[object] = set()
    end = time.perf_counter() + options.duration
    with tqdm(total=options.runs, desc="timing", unit=" runs", leave=False, disable=options.json) as bar:
        while len(times) < (options.runs or 1) or (not options.runs and time.perf_counter() < end):
            inputs = next(stream) if varies else inputs
            seen.add(tuple(array.shape for array in inputs.values()))
            start = time.perf_counter()
            executor.run(inputs)
            times.append(time.perf_counter() - start)
            bar.update()

    workers, median = engine.get().workers, statistics.median(times)
    spans = {"median": median, "mean": statistics.fmean(times), "fastest": min(times), "slowest": max(times)}
    spans["first_result"], lowerings = first, executor.statistics().lowerings
    shapes |= {name: InputShape(TensorType(array.dtype, array.shape), {}) for name, array in given.items()}
    rows = [
        *[(f"input {quote(name)}", shapes[name]) for name in inputs],
        ("workers", workers),
        ("runs", f"{len(times):,}"),
        *[("shapes", f"{len(seen):,}"), ("lowerings", f"{lowerings:,}")] * varies,
        *[(name.replace("_", " "), f"{seconds * 1e3:,.3f} ms") for name, seconds in spans.items()],
    ]
    text = _table(rows)
    described = _described((name, shapes[name].type) for name in inputs)
    for record in described:
        if drawn := shapes[record["name"]].drawn:
            record["ranges"] = [
                {"axis": axis, "low": d.sizes[0], "high": d.sizes[-1]} for axis, d in drawn.items()
            ]
    data = {"inputs": described, "workers": workers, "runs": len(times), "shapes": len(seen)}
    data["lowerings"] = lowerings
    data |= {f"{name}_ms": seconds * 1e3 for name, seconds in spans.items()}
    if options.profile or options.nodes:
        inputs = next(stream)
        with engine.profile() as profile:
            executor.run(inputs)
        text += "\n\n" + profile.table("node" if options.nodes else "op")
        data["profile"] = [asdict(row) for row in profile.rows("node" if options.nodes else "op")]
    if options.profile:
        with formats.replacing(Path(options.profile)) as draft:
            profile.save(draft)
        text += f"\nwrote {options.profile}"
    return Result(text, data)


def convert(options: Namespace) -> Result:
    """Write a model in Treadle's own format."""
    model, read = _load(options)
    check_not_read([Path(options.out)], read)
    model.save(options.out)
    size = Path(options.out).stat().st_size
    return Result(f"wrote {options.out} ({size:,} bytes)", {"file": options.out, "bytes": size})


def quantize(options: Namespace) -> Result:
    """Write a model with packed weights, and show each one's size and error."""
    model, read = _load(options)
    check_not_read([Path(options.out)], read)
    formats.check_folder(Path(options.out))
    layers: list[_quantize.QuantizedLayer] = []
    choices = {"block": options.block, "keep": options.keep, "activations": options.activations}
    _quantize.quantize(model, options.to, report=layers.append, **choices).save(options.out)
    rows = [
        (quote(x.name), x.shape, x.format, f"{x.original_bytes:,}", f"{x.packed_bytes:,}", f"{x.error:.2%}")
        for x in layers
    ]
    shown = (
        _table([("parameter", "shape", "format", "bytes", "packed", "error"), *rows])
        if rows
        else "no weights to pack"
    )
    size = Path(options.out).stat().st_size
    data = {"file": options.out, "bytes": size, "layers": [*map(asdict, layers)]}
    return Result(f"{shown}\nwrote {options.out} ({size:,} bytes)", data)


def cache(options: Namespace) -> Result:
    """Show the kernel cache, or clear it and the saved plans. Other files in its folder are left alone."""
    folder, files, sizes = cache_folder(), Counter[str](), Counter[str]()
    for path in folder.glob("*.kernel"):
        with contextlib.suppress(FileNotFoundError):  # another process is clearing it
            kind = path.stem.rpartition("_")[0]
            sizes[kind] += path.stat().st_size
            files[kind] += 1
    total = f"{files.total():,} kernels, {sizes.total():,} bytes"
    data = {"folder": str(folder), "kernels": files.total(), "bytes": sizes.total()}
    if options.action == "clear":
        store.clear()
        return Result(f"removed {total} from {folder}", {**data, "cleared": True})
    rows = [("kind", "kernels", "bytes"), *[(k, files[k], f"{size:,}") for k, size in sizes.most_common()]]
    return Result(f"{folder}: {total}" + (f"\n{_table(rows)}" if files else ""), data)
