"""Type checkers see the decorated function's signature."""

import pathlib
import re

import pytest
from mypy import api

PROGRAM = """
from jaxpasses import optimize

@optimize
def bare(x: int) -> str: ...

@optimize(dynamic={"x": "n"})
def padded(x: int) -> str: ...

class Model:
    @optimize(static_argnums=0)
    def method(self, x: int) -> str: ...

good: str = bare(1) + padded(x=1) + Model().method(1)
bare.lower(1), padded.precompile(1)
bare("wrong")
padded(y=1)
Model().method("wrong")
"""


@pytest.mark.slow
def test_wrong_calls_are_the_only_errors(monkeypatch, tmp_path):
    monkeypatch.chdir(pathlib.Path(__file__).parents[2])
    # Not `-c`, whose module `__main__` joins an import cycle wherever IPython is installed.
    (file := tmp_path / "user.py").write_text(PROGRAM)
    report = api.run(["--config-file=", "--follow-imports=silent", "--disable-error-code=empty-body", str(file)])[0]
    assert re.findall(r"user.py:(\d+): error", report) == ["16", "17", "18"], report
