"""The rules of the source tree that import-linter cannot state."""

import ast
import collections
import configparser
import functools
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["api", "engine", "executor", "formats", "graph", "host", "kernels", "lowering", "ops", "subgraph"]


@functools.cache
def nodes_of(layer):
    """Return every syntax node of a layer, with its file."""
    paths = sorted((ROOT / layer).rglob("*.py"))
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]


def is_private(name):
    return re.match("_[^_]", name) is not None


@functools.cache
def defined_in(layer):
    """Return the names of a layer's functions, classes, variables and own attributes."""
    names = set()
    for _, node in nodes_of(layer):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                names.add(name)
            case ast.keyword(str(name)):  # as in `vars(self).update(_name=...)`
                names.add(name)
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self" | "cls"), name, ast.Store()):
                names.add(name)
    return names


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "host"])  # host sees no other
def test_a_layer_uses_no_underscored_name_of_another(layer):
    foreign = set(filter(is_private, set().union(*map(defined_in, LAYERS)) - defined_in(layer)))
    found = []
    for path, node in nodes_of(layer):
        match node:
            case ast.Attribute(attr=name) if name in foreign:
                found.append(f"{path}:{node.lineno}: {name}")
            case ast.ImportFrom(module, names, 0) if module.startswith("treadle."):
                source, *parts = module.split(".")[1:]
                if source in LAYERS and source != layer:
                    parts += [alias.name for alias in names]
                    found += [f"{path}:{node.lineno}: {name}" for name in parts if is_private(name)]
    assert found == []


def test_at_most_one_parameter_in_eight_is_typed_any():
    parameters = [node for layer in LAYERS for _, node in nodes_of(layer) if isinstance(node, ast.arg)]
    types = [ast.unparse(node.annotation) for node in parameters if node.annotation]
    assert sum("Any" in text.split(" | ") for text in types) <= len(types) / 8


def test_folders_and_files_stay_small():
    paths = [path for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]
    assert max(collections.Counter(path.parent for path in paths).items(), key=lambda item: item[1])[1] <= 22
    assert [path for path in paths if path.read_bytes().count(b"\n") > 500] == []


def test_every_folder_is_installed():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    folders = {path.parent.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")}
    names = {".".join(("treadle", *folder.parts)).replace("treadle.api", "treadle") for folder in folders}
    assert set(config["options"]["packages"].split()) == names
