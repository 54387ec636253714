"""Data flows one way through the package, and its imports follow."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tvm_tf_frontend

PACKAGE = tvm_tf_frontend.__name__
ROOT = Path(tvm_tf_frontend.__file__).parent
LAYERS = [
    "errors",
    "runtime",
    "packaging",
    "serving",
    "graph",
    "tf",
    "tir",
    "symbolic",
    "dialect",
    "emit",
    "rules",
    "convert",
    "compiler",
    "api",
    "cli",
]
# What a layer must not import, beyond the layers after it.
FORBIDDEN = {
    "runtime": {"tvm"},
    "packaging": {"tvm", "tvm_ffi"},
    "serving": {"tvm", "tvm_ffi"},
    "graph": {"tvm", "tvm_ffi", "runtime"},
    "compiler": {"graph", "tf", "rules", "convert"},
}
FILES = [path for path in sorted(ROOT.rglob("*.py")) if path.relative_to(ROOT).parts[0][0] != "_"]


def imports(path):
    """The outside packages and our own layers that a file imports, at its top or within a function."""
    package = ".".join(path.parent.relative_to(ROOT.parent).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        yield from (name.removeprefix(f"{PACKAGE}.").split(".")[0] for name in names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_before_it(layer):
    forbidden = {*LAYERS[LAYERS.index(layer) + 1 :], *FORBIDDEN.get(layer, ())}
    if layer != "tf":
        forbidden |= {"tensorflow", "keras", "tf_keras"}
    files = [path for path in FILES if Path(path.relative_to(ROOT).parts[0]).stem == layer]
    assert files
    assert [(str(path), name) for path in files for name in imports(path) if name in forbidden] == []


def test_every_file_is_in_a_layer():
    assert {Path(path.relative_to(ROOT).parts[0]).stem for path in FILES} <= set(LAYERS)


def test_every_public_name_resolves():
    assert all(getattr(tvm_tf_frontend, name) for name in tvm_tf_frontend.__all__)
