"""`python -m jaxpasses`, beside `python` on the same script."""

import subprocess
import sys

import pytest

GAINS = """
import os, sys
os.environ["JAX_ENABLE_X64"] = "1"
os.chdir("..")
from jax import jit, numpy as jnp

@jit
def step(flag, x):
    return jnp.where(flag, jnp.tanh(x @ x) @ x, x)

print(step(True, jnp.ones((256, 256))).sum().dtype)
step(True, jnp.ones(())) if sys.argv[1:] else sys.exit(3)
"""
ABOUT = """
import sys
print(sys.argv, __name__, __file__, sys.path[0], sys.modules["__main__"].__dict__ is globals(), "jax" in sys.modules)
"""


@pytest.fixture
def python(tmp_path):
    def run(*args, script=ABOUT):
        (tmp_path / "my tools").mkdir(exist_ok=True)
        for path in ("tool.py", "my tools/run.py"):
            (tmp_path / path).write_text(script)
        return subprocess.run([sys.executable, *args], cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run


def test_a_script_is_rewritten_and_keeps_its_settings_and_status(python, tmp_path):
    done = python("-m", "jaxpasses", "--report", "out.html", "tool.py", script=GAINS)
    assert (done.returncode, done.stdout) == (3, "float64\n")
    assert "rewrote 1 of 1" in done.stderr and "step  FunctionalizeConds  tool.py:9" in done.stderr
    assert "became a cond" in (tmp_path / "out.html").read_text()


def test_a_script_may_import_jaxpasses_first_and_its_error_is_its_own(python):
    done = python("-m", "jaxpasses", "tool.py", "fail", script="from jaxpasses import explain" + GAINS)
    error, table = done.stderr.split("jaxpasses rewrote 1 of 1")
    assert done.returncode == 1 and "FunctionalizeConds" in table
    assert error.count('tool.py", line') == 2 and "ValueError" in error
    assert "__main__.py" not in error and "deferring.py" not in error and "runpy" not in error


@pytest.mark.parametrize("target", [["my tools/run.py"], ["-m", "tool"]])
@pytest.mark.parametrize("args", [[], ["--report", "x", "-m", "-h", "a b"], ["--", "-1"]])
def test_the_arguments_and_the_module_are_as_under_python(python, target, args):
    done = python("-m", "jaxpasses", *target, *args)
    assert (done.returncode, done.stdout) == (0, python(*target, *args).stdout)
    assert "JAX was never imported" in done.stderr


@pytest.mark.parametrize("script", ["def f():\n    1 / 0\nf()", "def (", "raise KeyboardInterrupt", "exit('why')"])
def test_a_failure_reads_as_under_python(python, script):
    done, plain = python("-m", "jaxpasses", "tool.py", script=script), python("tool.py", script=script)
    assert done.returncode == plain.returncode != 0 and done.stderr.startswith(plain.stderr)


@pytest.mark.parametrize(
    "args, cause",
    [
        ([], "name a script"),
        (["missing.py"], "no file 'missing.py'"),
        (["-m", "missing"], "No module named missing"),
        (["--report", "missing/out.html", "tool.py"], "a folder that exists"),
        (["--report", "tool.py", "tool.py"], "overwrite the script"),
    ],
)
def test_bad_commands_name_the_cause(python, args, cause):
    done = python("-m", "jaxpasses", *args)
    assert done.returncode != 0 and cause in done.stderr and not done.stdout
