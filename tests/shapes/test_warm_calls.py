"""What serves a size once it is known: buckets by cost, programs for frequent sizes, and the short way to both."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, compilations, normal

from jaxpasses import explain, optimize
from jaxpasses.shapes import frequent
from jaxpasses.staging import calls
from jaxpasses.targets.prices import sized
from jaxpasses.testing import assert_equivalent

ROWS = {"x": "n, _"}
WEIGHT = normal(0, 3, 3)


def centre(w, x):
    return jax.tree.map(lambda w: (x - x.mean(0)) @ w, w)


def rows(n):
    return normal(n, n, 3)


def summary(fast, *args):
    (remark,) = (remark for remark in explain(fast)(*args).remarks if remark.pass_name == "EraseShapes")
    return remark.message


@pytest.fixture
def cheap_compilations(monkeypatch):
    monkeypatch.setattr(sized, "compiling", lambda jaxpr: 2e-4)


def calls_until_exact(fast, x, most=200):
    want = jax.jit(centre)(WEIGHT, x)
    for count in range(most):
        assert_close(fast(WEIGHT, x), want)
        if fast.describe((WEIGHT, x), {})[0] is None:
            return count
    return None


@pytest.mark.usefixtures("cheap_compilations")
def test_a_frequent_size_gets_its_own_program_on_the_same_call_in_every_run():
    runs = [optimize(centre, dynamic=ROWS) for _ in range(2)]
    first, second = (calls_until_exact(fast, rows(21)) for fast in runs)
    assert first == second > 1
    x = rows(21)
    with compilations() as compiled:
        runs[0](WEIGHT, x)
    assert not compiled
    assert "of its own" in summary(runs[0], WEIGHT, x) and "padding" in summary(runs[0], WEIGHT, rows(22))
    assert len(explain(runs[0])(WEIGHT, x).compilations) == 2


@pytest.mark.usefixtures("cheap_compilations")
def test_only_so_many_are_kept(monkeypatch):
    monkeypatch.setattr(frequent, "MOST_KEPT", 2)
    fast = optimize(centre, dynamic=ROWS)
    assert all(calls_until_exact(fast, rows(n)) for n in (21, 22, 23))
    assert ["of its own" in summary(fast, WEIGHT, rows(n)) for n in (21, 22, 23)] == [False, True, True]


@pytest.mark.usefixtures("cheap_compilations")
def test_given_buckets_and_precompiled_ones_stay():
    given, precompiled = optimize(centre, dynamic=ROWS, buckets=[32]), optimize(centre, dynamic=ROWS)
    precompiled.precompile(WEIGHT, rows(21))
    assert calls_until_exact(given, rows(21)) is None and calls_until_exact(precompiled, rows(21)) is None


@pytest.mark.usefixtures("cheap_compilations")
def test_a_frequent_size_keeps_the_globals_that_it_first_read():
    scale = [2.0]
    fast, x = optimize(lambda x: x * scale[0], dynamic=ROWS), rows(21)
    want, scale[0] = fast(x), 3.0
    for _ in range(200):
        assert_close(fast(x), want)


def test_costlier_programs_get_finer_buckets():
    def bucket(width):
        fast = optimize(lambda w, x: jnp.tanh(x @ w).mean(0), dynamic=ROWS)
        return summary(fast, *(jax.ShapeDtypeStruct((n, width), np.float32) for n in (width, 37))).split(",")[0]

    assert bucket(2) == "n = 37 runs as n = 128"
    assert bucket(1024) == "n = 37 runs as n = 64"


def test_a_short_input_borrows_a_bucket_only_among_long_ones():
    def bucket_after(sizes):
        fast, w = optimize(lambda w, x: jnp.tanh(x @ w).mean(0), dynamic=ROWS), normal(0, 256, 256)
        for n in (*sizes, 9):
            x = normal(n, n, 256)
            assert_close(fast(w, x), jnp.tanh(x @ w).mean(0))
        return int(summary(fast, w, x).split(",")[0].split()[-1])

    assert bucket_after([60]) <= 32 < bucket_after([1000, 60])


def test_a_call_at_its_exact_size_leaves_its_leaves_to_jit(monkeypatch):
    fast, x = optimize(centre, dynamic=True), rows(21)
    fast(WEIGHT, x)
    with monkeypatch.context() as patched:
        patched.setattr(calls.Parameters, "split", None)
        assert_close(fast(WEIGHT, x), jax.jit(centre)(WEIGHT, x))
    assert_close(fast(WEIGHT, rows(22)), jax.jit(centre)(WEIGHT, rows(22)))
    assert "padding" in summary(fast, WEIGHT, rows(22))


def test_the_other_arguments_may_change_between_warm_calls():
    fast, x = optimize(centre, dynamic=ROWS), rows(21)
    weights = WEIGHT, WEIGHT[:, :2], {"a": WEIGHT}, [WEIGHT, WEIGHT[0]], jnp.int32(4 * WEIGHT)
    for w in weights * 2 * 3:
        for _ in range(2):
            assert_close(fast(w, x), jax.jit(centre)(w, x))
    with pytest.raises(TypeError, match="str"):
        fast("weights", x)


def test_assert_equivalent_pads_or_says_why_not():
    assert_equivalent(centre, WEIGHT, rows(21), dynamic=ROWS)
    with pytest.raises(AssertionError, match="nothing is padded"):
        assert_equivalent(lambda x: x / len(x), rows(21), dynamic=ROWS)
    with pytest.raises(ValueError, match="needs specs"):
        assert_equivalent(centre, WEIGHT, rows(21), dynamic=True)
