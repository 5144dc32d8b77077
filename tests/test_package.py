"""What importing jaxops does, and what an editor sees."""

import importlib
import inspect
import pathlib
import subprocess
import sys

import pytest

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
    done = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_nothing_imports_private_jax():
    sources = list(pathlib.Path(jaxops.__file__).parent.rglob("*.py"))
    assert sources
    assert [path for path in sources if "._src" in path.read_text(encoding="utf-8")] == []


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
