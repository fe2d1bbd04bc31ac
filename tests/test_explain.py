import logging

import jax
import jax.numpy as jnp
import pytest
from absl import logging as absl_logging
from helpers import X, count, line_of, mesh, tower
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxpasses import Context, Remark, explain, optimize, passes


def step(flag, x):
    kept = tower(x)
    y = jnp.where(flag, tower(x + 1), x)
    z = jnp.where(x[0, 0] > 0, kept, x)
    return y, z, kept.sum()


def test_remarks_give_the_pass_the_reason_and_the_line():
    applied, missed = sorted(explain(step)(True, X).remarks, key=lambda remark: not remark.applied)
    assert (applied.pass_name, applied.applied, applied.source) == ("FunctionalizeConds", True, line_of(step, "y = "))
    assert "became a cond" in applied.message and "when false" in applied.message
    assert (missed.applied, missed.source) == (False, line_of(step, "z = "))
    assert "reduce_sum" in missed.message


def test_lines_inside_bodies_and_inner_jits():
    @jax.jit
    def inner(flag, x):
        return jnp.where(flag, tower(x), x)

    def fun(flags, x):
        return lax.scan(lambda x, flag: (inner(flag, x), None), x, flags)[0]

    assert {remark.pass_name: remark.source for remark in explain(fun)(X[0] > 0, X).remarks} == {
        "FunctionalizeConds": line_of(inner.__wrapped__, "where"),
        "ExitEarly": line_of(fun, "scan"),
    }


def test_text_and_jaxprs(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    report = explain(step)(True, x=jax.ShapeDtypeStruct(X.shape, X.dtype))
    line = line_of(step, "y = ").rpartition("/")[2]
    assert f"applied  FunctionalizeConds  {line}  1 select" in str(report)
    assert (count(report.before, "cond"), count(report.after, "cond")) == (0, 1)
    assert "No rewrite applies" in str(explain(jnp.sin)(X))


def test_does_not_run_the_function():
    calls = []
    explain(lambda x: jax.debug.callback(calls.append, x))(X)
    jax.effects_barrier()
    assert calls == []


def test_an_optimized_function_keeps_its_options():
    def gate(flag, x, depth):
        return flag * (tower(x) if depth else x)

    def outcomes(**options):
        return [
            r.applied for r in explain(optimize(gate, static_argnames="depth", **options))(True, X, depth=4).remarks
        ]

    assert (outcomes(), outcomes(strict=True), outcomes(passes=[])) == ([True], [False], [])


def test_a_method():
    class Model:
        @optimize(static_argnums=0)
        def apply(self, flag, x):
            return step(flag, x)

    assert any(remark.applied for remark in explain(Model().apply)(True, X).remarks)


def test_reports_on_nested_functions_with_options_of_their_own():
    inner = optimize(step, strict=True)
    assert any(remark.applied for remark in explain(lambda flag, x: inner(flag, x + 1))(True, X).remarks)


def test_platform():
    assert not any(remark.applied for remark in explain(step, platform="cuda")(True, X).remarks)
    with pytest.raises(ValueError, match="platform must be"):
        explain(step, platform="abacus")


def test_a_users_pass_reports_under_its_own_name_and_sees_the_devices():
    def my_pass(jaxpr, context):
        context.missed(jaxpr.eqns[0], f"{context.device_count} devices")
        return jaxpr

    def fun(x):
        return x + 1

    rows = jax.NamedSharding(mesh(), P("i"))
    expected = [Remark("my_pass", False, "4 devices", line_of(fun, "x + 1"))]
    assert explain(optimize(fun, passes=[my_pass]))(jax.device_put(X, rows)).remarks == expected
    assert explain(optimize(fun, passes=[my_pass], in_shardings=rows))(X).remarks == expected


def test_a_pass_run_alone_reports_to_its_context_and_to_absl(caplog):
    context, verbosity = Context(), absl_logging.get_verbosity()
    absl_logging.set_verbosity(1)
    try:
        with caplog.at_level(logging.DEBUG, logger="absl"):
            passes.FunctionalizeConds()(jax.make_jaxpr(step)(True, X), context)
    finally:
        absl_logging.set_verbosity(verbosity)
    assert {remark.pass_name for remark in context.remarks} == {"FunctionalizeConds"}
    assert "applied FunctionalizeConds" in caplog.text


def test_a_fallback_keeps_its_reason():
    def fun(flags, x):
        return jnp.where(flags[:, None], jnp.cumsum(tower(x), 0), x)

    assert [remark.applied for remark in explain(fun)(X[:, 0] > 0, X).remarks] == [True, False]


def test_says_when_the_function_is_not_optimized():
    outside = jax.jit(jax.grad(lambda x, flag: optimize(step)(flag, x)[0].sum()))
    for fun, is_optimized in ((outside, False), (optimize(outside), True)):
        report = explain(fun)(X, True)
        assert report.is_optimized == is_optimized and report.after is not report.before
        assert all(("is not optimized" in form) != is_optimized for form in (str(report), report._repr_html_()))
