"""`python -m jaxpasses`, beside `python` on the same script."""

import re
import subprocess
import sys
import zipapp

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
    assert "a gain in 1 of 1" in done.stderr and "step  FunctionalizeConds  tool.py:9" in done.stderr
    assert "became a cond" in (tmp_path / "out.html").read_text()


def test_a_script_may_import_jaxpasses_first_and_its_error_is_its_own(python):
    done = python("-m", "jaxpasses", "tool.py", "fail", script="from jaxpasses import explain" + GAINS)
    error, table = done.stderr.split("jaxpasses expects a gain in 1 of 1")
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


@pytest.mark.parametrize("target", ["app", "app.pyz"])
def test_a_folder_and_an_archive_run_as_under_python(python, tmp_path, target):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").write_text(ABOUT)
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")
    done = python("-m", "jaxpasses", target, "a")
    assert (done.returncode, done.stdout) == (0, python(target, "a").stdout)


def test_a_module_stays_main_after_its_last_line(python):
    script = "import atexit, pickle\nclass Point: pass\natexit.register(lambda: print(len(pickle.dumps(Point())) > 0))"
    assert python("-m", "jaxpasses", "-m", "tool", script=script).stdout == "True\n"


def test_optimize_works_while_the_interpreter_exits(python):
    """Finalizers have stopped by then, and no thread can start."""
    script = """
import atexit

@atexit.register
def last():
    print([int(optimize(lambda x: x * k)(2)) for k in range(6)], count(np.ones(500, np.int32)))

import numpy as np
from jaxpasses import optimize
count = optimize(lambda x: x.sum(), dynamic="n")
count(np.ones(2, np.int32))
"""
    done = python("tool.py", script=script)
    assert done.stdout == "[0, 2, 4, 6, 8, 10] 500\n", done.stderr


def test_private_modules_that_jax_lacks_cost_only_their_features(python):
    script = """
import importlib, jax.numpy as jnp
found = importlib.import_module

def without_private(name, *args):
    if name.startswith("jax.") and "._" in name:
        raise ImportError(name)
    return found(name, *args)

importlib.import_module = without_private
from jaxpasses import optimize
from jaxpasses.ir import private
x = jnp.ones((256, 256))
fun = optimize(lambda flag, x: jnp.where(flag, x @ x @ x, x))
print(private.checkify_rules, "stablehlo.case" in fun.lower(False, x).as_text(), fun(False, x).sum())
print(optimize(lambda x: 2 * x, dynamic="n")(x[0, :3]))
"""
    done = python("tool.py", script=script)
    assert done.stdout == "None True 65536.0\n[2. 2. 2.]\n", done.stderr


MEASURED = """
import functools, jax, jax.numpy as jnp

class Model:
    @functools.partial(jax.jit, static_argnums=0, donate_argnames="x")
    def step(self, flag, x):
        print("traced")
        return jnp.where(flag, jnp.tanh(x @ x) @ x / 99, x)

@jax.jit
def noisy(x):
    jax.debug.print("called")
    return jnp.sort(x @ x)

model, x = Model(), jnp.ones((256, 256))
for i in range(5):
    x = model.step(False, x=x)
print(noisy(x).sum())
"""


def test_measuring_changes_nothing_that_the_script_does(python, tmp_path):
    done = python("-m", "jaxpasses", "--measure", "--report", "out.html", "tool.py", script=MEASURED)
    assert (done.returncode, done.stdout) == (0, python("tool.py", script=MEASURED).stdout), done.stderr
    assert re.search(r"step at tool.py:17 +5 .* [\d.,]+x +agree", done.stderr), done.stderr
    assert "noisy was not raced: that would repeat the effect" in done.stderr
    assert "it took a shorter path in 1 of 1 run" in " ".join(done.stderr.split())
    assert re.fullmatch(r"The run (gained|lost) .* compiling, .* running, .* in Python\.", done.stderr.splitlines()[-1])
    assert "measured, by line" in (tmp_path / "out.html").read_text()
