import functools
import pickle
import sys
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import X, assert_close, has_branch, line_of, tower

from jaxpasses import explain, passes, replace_jit

JAX_JIT = jax.jit


def step(flag, x):
    return jnp.where(flag, tower(x), x)


def fresh(fun=step):
    """JAX lowers a function only once."""
    return functools.wraps(fun)(lambda *args, **kwargs: fun(*args, **kwargs))


def fired(summary):
    return {remark.pass_name for report in summary.reports for remark in report.remarks if remark.applied}


@pytest.mark.parametrize(
    "spelling",
    [
        lambda f: jax.jit(f),
        lambda f: jax.jit(keep_unused=True)(f),
        lambda f: functools.partial(jax.jit, inline=True)(f),
    ],
)
def test_jit_means_optimize_until_it_is_restored(spelling):
    with replace_jit():
        inside = spelling(step)
    assert jax.jit is JAX_JIT
    assert has_branch(inside, True, X) and not has_branch(spelling(step), True, X)
    assert_close(inside(True, X), JAX_JIT(step)(True, X))


def test_it_reaches_a_module_that_has_imported_jit(monkeypatch):
    early, late = types.ModuleType("early"), types.ModuleType("late")
    for module in (early, late):
        monkeypatch.setitem(sys.modules, module.__name__, module)
    early.jit = early.kept_for_comparison = jax.jit
    replacement = replace_jit()
    try:
        late.jit = held = jax.jit
        assert has_branch(early.jit(step), True, X) and early.kept_for_comparison is JAX_JIT
        assert pickle.loads(pickle.dumps(held)) is held
    finally:
        replacement.restore()
    replacement.restore()
    assert early.jit is late.jit is jax.jit is JAX_JIT
    assert not has_branch(held(step), True, X)


def test_the_latest_replacement_gives_the_options():
    with replace_jit():
        with replace_jit(passes=[passes.PruneSwitches()]):
            assert not has_branch(jax.jit(step), True, X)
        assert has_branch(jax.jit(step), True, X)
    with pytest.raises(TypeError, match="strict must be"):
        replace_jit(strict="yes")
    assert jax.jit is JAX_JIT


def test_explain_still_compares_with_the_real_jit():
    with replace_jit():
        report = explain(step, details=True)(True, X)
    assert not report.is_optimized and "stablehlo.case" not in report.compiled_before.stablehlo


@pytest.mark.parametrize("args, options", [((3,), {}), ((step,), {"dynamic": True}), ((step, None), {})])
def test_bad_calls_fail_in_jits_words(args, options):
    with pytest.raises(TypeError) as expected:
        jax.jit(*args, **options)
    with replace_jit(), pytest.raises(TypeError) as got:
        jax.jit(*args, **options)
    assert str(got.value) == str(expected.value)


def test_the_summary_lists_what_was_rewritten_and_saves_all(tmp_path):
    def odd(x):
        return tower(x)

    odd.__name__ = "<b>odd</b>"
    with replace_jit() as summary:
        assert "no function was compiled" in repr(summary)
        jitted = jax.jit(fresh())
        for x in (X, X[:32], X[:0]):
            jitted(True, x)
        jax.jit(odd)(X)
    jax.jit(fresh())(True, X)
    headline, row, *_ = repr(summary).splitlines()
    assert headline == "jaxpasses expects a gain in 1 of 2 compiled functions."
    assert row.split()[:3] == ["step", "FunctionalizeConds", line_of(step, "where").rpartition("/")[2]]
    assert [report.name for report in summary.reports] == ["step", "<b>odd</b>"]
    summary.save(tmp_path / "all.html")
    for html in (summary._repr_html_(), (tmp_path / "all.html").read_text()):
        assert "became a cond" in html and "&lt;b&gt;odd" in html and "<b>odd" not in html


def test_equinox_is_reached_though_it_has_jitted_that_name_before():
    expected = eqx.filter_jit(step)(jnp.array(True), X)
    with replace_jit() as summary:
        assert_close(eqx.filter_jit(step)(jnp.array(True), X), expected)
    assert "FunctionalizeConds" in fired(summary)
    assert not has_branch(eqx.filter_jit(step), jnp.array(True), X)


def test_nnx_updates_its_state():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def run():
        model = nnx.Sequential(nnx.Linear(128, 128, rngs=nnx.Rngs(0)), nnx.BatchNorm(128, rngs=nnx.Rngs(1)))
        return nnx.jit(lambda model, flag: step(flag, model(X)))(model, True), model.layers[1].mean[...]

    with replace_jit() as summary:
        results = run()
    assert_close(results, run())
    assert "FunctionalizeConds" in fired(summary)


def test_numpyro_samples_as_under_jit():
    numpyro = pytest.importorskip("numpyro", exc_type=ImportError)

    def sample():
        def model():
            numpyro.sample("w", numpyro.distributions.Normal())

        kernel = numpyro.infer.HMC(
            model, num_steps=3, trajectory_length=None, adapt_step_size=False, adapt_mass_matrix=False
        )
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=5, progress_bar=False)
        mcmc.run(jax.random.key(0), init_params={"w": np.float32(0)})
        return mcmc.get_samples()

    with replace_jit() as summary:
        samples = sample()
    assert_close(samples, sample())
    assert summary.reports


def test_the_summary_leads_with_the_largest_gain_and_folds_tidying_away():
    def tidy(flag, x):
        return jax.lax.cond(flag, lambda: jnp.where(flag, tower(x), x), lambda: tower(-x))

    def slight(flag, x):
        return tower(tower(jnp.where(flag, tower(x), x)))

    with replace_jit() as summary:
        for fun in (tidy, slight, fresh()):
            jax.jit(fun)(True, X)
    headline, *rows, last = (line for line in repr(summary).splitlines() if not line.startswith(" "))
    assert "2 of 3" in headline and [row.split()[0] for row in rows] == ["step", "slight"]
    assert last == "Only tidied, with no gain to expect: tidy."


def test_pmap_is_reached():
    def scaled(flag, x, scale):
        return jax.lax.psum(step(flag, x) * scale, "devices")

    args, real = (np.array([True, False]), np.stack([X, -X]), 2), jax.pmap
    with replace_jit() as summary:
        got = jax.pmap(scaled, "devices", static_broadcasted_argnums=2)(*args)
    assert jax.pmap is real and "scaled  FunctionalizeConds" in repr(summary)
    assert_close(got, jax.pmap(scaled, "devices", static_broadcasted_argnums=2)(*args))


def test_the_summary_names_a_loop_that_ran_outside_any_jit():
    def run():
        return jax.lax.scan(lambda x, _: (tower(x) + 3, None), X, length=2)

    with replace_jit() as summary:
        run()
    assert f"outside any jit, at {line_of(run, 'scan').rpartition('/')[2]}" in " ".join(repr(summary).split())
