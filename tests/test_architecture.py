"""Imports point one way."""

import ast
import graphlib
import pathlib

import pytest

import jaxpasses

ROOT = pathlib.Path(jaxpasses.__file__).parent
LAYERS = """
    ir context analysis targets emit rewriting passes pipeline staging shapes report optimize measure
    explain testing tune replace_jit __init__ __main__
""".split()
FILES = sorted(path.relative_to(ROOT) for path in ROOT.rglob("*.py"))


def imports(file):
    for node in ast.walk(ast.parse((ROOT / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("file", FILES, ids=str)
def test_imports(file):
    layer = file.with_suffix("").parts[0]
    for package, *path in imports(file):
        if package == "jaxpasses":
            assert LAYERS.index(path[0]) <= LAYERS.index(layer)
            if layer == path[0] == "passes" and file.stem != "__init__":
                assert path[1] == file.parts[1], "what passes on different subjects share belongs in emit"
        elif package == "jax" and any(part.startswith("_") for part in path):
            assert file.as_posix() == "ir/private.py"
        elif package == "jax" and path[:1] in (["extend"], ["interpreters"]):
            assert layer == "ir", "only ir knows JAX's lower levels"


def test_no_import_leads_back_to_its_own_file():
    def file_of(parts):
        candidates = pathlib.Path(*parts).with_suffix(".py"), pathlib.Path(*parts, "__init__.py")
        return next((file for file in candidates if file in FILES), None) or file_of(parts[:-1])

    needs = {file: {file_of(path) for package, *path in imports(file) if package == "jaxpasses"} for file in FILES}
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) == len(FILES)
