"""What importing jaxops does, and what an editor sees."""

import ast
import importlib
import inspect
import pathlib
import sys

import pytest
from support import run_script

import jaxops
import jaxops.testing

IMPORT = """
import sys
import jax
from jax._src import xla_bridge

settings, modules = dict(jax.config.values), set(sys.modules)
import jaxops

assert dict(jax.config.values) == settings
assert not xla_bridge.backends_are_initialized()
loaded = {name.partition(".")[0] for name in set(sys.modules) - modules}
assert loaded - sys.stdlib_module_names <= {"jax", "jaxlib", "jaxops", "numpy"}, loaded
"""


def test_import_needs_only_jax_and_changes_nothing():
    run_script(IMPORT)


def test_nothing_imports_private_jax():
    sources = list(pathlib.Path(jaxops.__file__).parent.rglob("*.py"))
    assert sources
    assert [path for path in sources if "._src" in path.read_text(encoding="utf-8")] == []


def test_imports_point_down_the_layout():
    """Imports under `if TYPE_CHECKING` do not count."""
    stages = [f"_bridge.{stage}" for stage in ("declare", "trace", "backends", "run")]
    layers = [("mxnet", "torch", "testing"), "_extension", "_ops", *stages, "_bridge", "_core"]

    def depth(module):
        name = module.removeprefix("jaxops.")
        return next((i for i, layer in enumerate(layers) if name.startswith(layer)), 0)

    def imports(node):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            for child in ast.iter_child_nodes(node):
                yield from imports(child)

    root = pathlib.Path(jaxops.__file__).parent
    upward = [
        (path.name, name)
        for path in root.rglob("*.py")
        for name in imports(ast.parse(path.read_text(encoding="utf-8")))
        if name.partition(".")[0] == "jaxops"
        and depth(name) < depth(".".join(path.relative_to(root).parts))
    ]
    assert upward == []


@pytest.mark.parametrize("name", jaxops.__all__)
def test_public_names_have_a_docstring_and_a_signature(name):
    public = getattr(jaxops, name)
    assert inspect.getdoc(public)
    if not inspect.isclass(public):
        for parameter in inspect.signature(public).parameters.values():
            assert parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            assert parameter.annotation is not parameter.empty


def test_testing_without_chex_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "chex", None)
    monkeypatch.delitem(sys.modules, "jaxops.testing")
    with pytest.raises(ImportError, match="pip install chex"):
        importlib.import_module("jaxops.testing")
