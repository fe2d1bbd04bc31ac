"""`tune`, on a clock that the tests control."""

import importlib
import re

import decoders
import jax
import jax.numpy as jnp
import pytest
from helpers import X, assert_close, line_of, tower
from jax.experimental import io_callback

from jaxpasses import optimize, passes, tune
from jaxpasses.measure import racing
from jaxpasses.optimize import unwrap

tuning = importlib.import_module("jaxpasses.tune")
FLAGS = jnp.arange(64) < 2


def per_lane(flags, x):
    return jnp.where(flags[:, None], tower(x), x)


@pytest.fixture
def pretend(monkeypatch):
    """Runs stay real, but each takes the time that `seconds(its passes)` says, and nothing else takes any."""

    def install(seconds):
        now, real_runner = [0.0], tuning._Search._runner

        def runner(self, candidate):
            def run():
                took = seconds(unwrap(candidate)[1]["passes"])
                now[0] += took
                return real_runner(self, candidate)()[0], took

            return run

        monkeypatch.setattr(tuning._Search, "_runner", runner)
        for module in (tuning, racing):
            monkeypatch.setattr(module, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
        return now

    return install


def test_it_finds_the_fastest_chunk_and_prints_as_code(pretend, capsys):
    pretend(lambda chosen: 0.1 if passes.CompactLanes(chunk=4) in chosen else 0.3 if chosen else 1.0)
    best = tune(per_lane)(FLAGS, x=X)
    assert passes.CompactLanes(chunk=4) in best and len(best) == len(passes.DEFAULT)
    assert tuple(eval(repr(best))) == best
    assert_close(optimize(per_lane, passes=best)(FLAGS, X), jax.jit(per_lane)(FLAGS, X))
    progress = capsys.readouterr().err
    assert "jax.jit takes 1 s" in progress
    assert "CompactLanes(chunk=4): 100 ms against 300 ms for the best so far, 3.00x" in progress
    assert "TransposeKVCache(order" not in progress.rpartition("the fastest")[0], "equal programs are timed once"


def test_plain_jit_can_win(pretend):
    pretend(lambda chosen: 1.0 if chosen else 0.5)
    assert repr(tune(per_lane, budget=15)(FLAGS, X)) == "[]"


def test_it_tries_cache_orders_and_windows(pretend):
    wanted = [passes.TransposeKVCache(order="bhds"), passes.WindowAttention(windows=[64, 256, 1024, 4096])]
    pretend(lambda chosen: 0.5 ** sum(one in chosen for one in wanted))
    start = [passes.WindowAttention(), passes.TransposeKVCache()]
    assert tune(optimize(decoders.generate, passes=start))(decoders.TOKENS) == tuple(wanted[::-1])


def test_it_keeps_to_the_budget(pretend, capsys):
    now = pretend(lambda chosen: 1.0)
    tune(per_lane, budget=20)(FLAGS, X)
    assert 9 < now[0] <= 20 and "the budget is spent" in capsys.readouterr().err


def test_a_candidate_with_other_results_is_rejected(pretend, monkeypatch, capsys):
    pretend(lambda chosen: 0.1 if chosen else 1.0)
    wrong = jax.make_jaxpr(lambda flags, x: x + 1)(FLAGS, X)
    monkeypatch.setattr(passes.CompactLanes, "rewrite", lambda *_: wrong)
    assert tune(lambda *args: per_lane(*args), passes=[passes.CompactLanes()])(FLAGS, X) == ()
    assert "rejected" in capsys.readouterr().err


def test_options_are_kept_and_donated_arguments_spared():
    @optimize(static_argnames="repeats", donate_argnames="x")
    def step(flag, x, repeats):
        for _ in range(repeats):
            x = jnp.where(flag, tower(x), x)
        return x

    x = jnp.array(X)
    assert set(tune(step, budget=0.01)(False, x, repeats=2)) in (set(), set(passes.DEFAULT))
    assert_close(x, X)


def printing(x):
    return jax.lax.cond(x > 0, lambda: jax.debug.print("positive"), lambda: None)


def test_it_refuses_effects_before_running_anything(capsys):
    ref = jax.new_ref(jnp.zeros(()))
    with pytest.raises(
        ValueError, match=f"repeat the effect of debug_print at {re.escape(line_of(printing, 'debug'))}"
    ):
        tune(printing)(1.0)
    with pytest.raises(ValueError, match="io_callback"):
        tune(lambda x: io_callback(print, None, x))(1.0)
    with pytest.raises(ValueError, match="addupdate"):
        tune(lambda ref: jax.ref.addupdate(ref, ..., 1.0))(ref)
    with pytest.raises(ValueError, match="addupdate"):
        tune(lambda x: jax.ref.addupdate(ref, ..., x))(1.0)
    assert ref[...] == 0 and not capsys.readouterr().out


def test_its_own_refs_are_no_effect():
    def fun(x):
        ref = jax.new_ref(x)
        ref[...] += 1
        return ref[...]

    assert tune(fun, budget=0.01)(X) == passes.DEFAULT


@pytest.mark.parametrize("budget", [0, -1, "60", None, float("nan")])
def test_a_bad_budget(budget):
    with pytest.raises(ValueError, match="positive number of seconds"):
        tune(per_lane, budget=budget)


def test_forgetting_the_arguments():
    with pytest.raises(TypeError, match=re.escape("passes=tune(fun)(*args)")):
        optimize(tower, passes=tune(tower))(X)
