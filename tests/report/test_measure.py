"""`explain(measure=True)`. No test here depends on a time."""

import dataclasses

import firing
import jax
import jax.numpy as jnp
import pytest
from helpers import X, assert_close, line_of, mesh, tower
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxpasses import explain, ir, optimize
from jaxpasses.measure import measuring
from jaxpasses.report.findings import Measurement, Spent


@pytest.fixture(autouse=True)
def short_races(monkeypatch):
    monkeypatch.setattr(measuring, "_SECONDS", 0.01)


def step(flag, x, repeats=1):
    for _ in range(repeats):
        x = jnp.where(flag, tower(x), x)
    return {"x": x}


def words(report):
    return [" ".join(shown.split()) for shown in (repr(report), report._repr_html_())]


def test_a_measured_report_has_times_and_memory_and_an_estimate_is_called_one():
    estimated, measured = explain(step)(False, X), explain(step, measure=True)(False, x=X)
    figures = measured.measured
    assert figures.agrees and figures.seconds > 0 and min(figures.bytes, figures.jit_bytes) >= 2 * X.nbytes
    assert figures.speed_up == figures.jit_seconds / figures.seconds
    assert all("The results agree" in shown and "Nothing was timed" not in shown for shown in words(measured))
    assert estimated.measured is None and all("Nothing was timed" in shown for shown in words(estimated))


def test_static_arguments_are_kept_and_donated_ones_spared():
    x = jnp.array(X)
    fun = optimize(step, static_argnames="repeats", donate_argnames="x")
    assert explain(fun, measure=True)(True, x, repeats=2).measured.agrees
    assert_close(x, X)


def test_sharded_arguments_and_dynamic_shapes():
    assert explain(step, measure=True)(True, jax.device_put(X, NamedSharding(mesh(), P("i")))).measured.agrees
    assert explain(optimize(step, dynamic={"x": "n, _"}), measure=True)(True, X[:37]).measured.agrees


def test_a_difference_is_named():
    def spoil(jaxpr, context):
        return jax.make_jaxpr(lambda flag, x: x + 1)(True, X)

    report = explain(optimize(step, passes=[spoil]), measure=True)(False, X)
    assert not report.measured.agrees and "['x']" in report.measured.difference
    assert all("THE RESULTS DIFFER" in shown for shown in words(report))


@pytest.mark.parametrize(("shift", "agrees"), [(1e-4, True), (1e-2, False)])
def test_a_difference_is_rounding_if_the_last_bits_of_the_arguments_make_as_much(shift, agrees):
    x = jnp.linspace(1, 2, 64)

    def shifted(jaxpr, context):
        return jax.make_jaxpr(lambda x: jnp.sin(1000 * x + shift))(x)

    report = explain(optimize(lambda x: jnp.sin(1000 * x), passes=[shifted]), measure=True)(x)
    assert report.measured.agrees == agrees


def test_what_cannot_be_measured_is_refused():
    with pytest.raises(ValueError, match="must be arrays"):
        explain(step, measure=True)(True, jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises(ValueError, match="cannot time a program for tpu"):
        explain(step, platform="tpu", measure=True)
    with pytest.raises(ValueError, match="would repeat the effect"):
        explain(lambda x: jax.debug.print("{}", x), measure=True)(X)


def test_without_a_rewrite_the_slowest_lines_come_with_their_obstacles():
    def kept(flag, x):
        y = jnp.tanh(x @ x.T) @ x
        z = jnp.where(flag, y, x)
        return z, y.sum()

    report = explain(kept)(True, jnp.tile(X, (8, 1)))
    shown, page = words(report)
    assert "No rewrite applies on cpu" in shown and "No rewrite applies on cpu" in page
    slowest = shown.partition("Where the time goes")[2]
    assert line_of(kept, "y = ").rpartition("/")[2] + " y = jnp.tanh(x @ x.T) @ x obstacle at" in slowest


def test_the_profile_has_each_line_and_operation_and_adds_up_to_a_call():
    def fun(x):
        y = jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ x.T) @ x, x)
        return jnp.sort(jnp.roll(y, 1, 0))

    report = explain(fun, measure=True)(jnp.tile(X, (4, 1)))
    found = {(one.source, one.operation) for one in report.measured.profile if one.seconds > 0}
    assert found >= {(line_of(fun, "fori_loop"), "dot_general"), (line_of(fun, "sort"), "sort")}
    assert "scan" not in {one.operation for one in report.measured.profile if one.seconds > report.measured.seconds / 2}
    assert sum(one.seconds for one in report.measured.jit_profile) == pytest.approx(report.measured.jit_seconds)
    assert all("measured" in shown and "an estimated" not in shown and "sort" in shown for shown in words(report))


def test_a_line_far_below_the_machines_limit_is_pointed_out():
    report = explain(step)(True, X)
    slow, fast = (Spent(ir.Place(f"model.py:{line}"), "sort", 0.5, limit) for line, limit in ((1, 0.005), (2, 0.4)))
    measured = Measurement(1.0, 1.0, 0, 0, jit_profile=[slow, fast], profile=[slow, fast])
    for shown in words(dataclasses.replace(report, measured=measured)):
        assert shown.count("as long as the machine needs") == 1 and "about 100x" in shown


@pytest.mark.parametrize("flag, path", [(False, "shorter path in 1 of 1 run"), (True, "skipped nothing")])
def test_a_branch_says_which_path_the_data_took(flag, path):
    assert all(path in shown for shown in words(explain(step, measure=True)(flag, X)))


@pytest.mark.parametrize("level, path", [(3, "shorter path in 1 of 1 run"), (8, "skipped nothing")])
def test_an_attempt_says_whether_the_original_ran_after_all(level, path):
    one, fun = firing.PROGRAMS["TrimPadding"]
    report = explain(optimize(fun, passes=[one]), measure=True)(level, jnp.tile(firing.ARGS[1], (64, 1)))
    (said,) = report.measured.paths.values()
    assert path in said


def test_measuring_inside_the_users_own_profile_leaves_that_running(tmp_path):
    with jax.profiler.trace(tmp_path):
        report = explain(step, measure=True)(False, X)
    assert report.measured.agrees and not report.measured.profile and list(tmp_path.rglob("*.xplane.pb"))
