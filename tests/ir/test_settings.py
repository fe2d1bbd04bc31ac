"""JAX's settings, layouts and reduced shardings mean under `optimize` what they mean under jit."""

import logging

import firing
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sized
from cases import SETTINGS
from helpers import X, assert_close, compilations, has_branch, mesh, normal, tower
from jax import lax
from jax.experimental.layout import Format, Layout, with_layout_constraint
from jax.sharding import AxisType

from jaxpasses import Context, explain, optimize, passes

COLUMNS = Layout((1, 0))


def by_columns():
    with jax.ensure_compile_time_eval():
        return Format(COLUMNS, jax.device_put(0, jax.devices()[0]).sharding)


@pytest.mark.parametrize("name", firing.PROGRAMS)
def test_a_pass_works_under_every_check_at_once(name):
    one, fun = firing.PROGRAMS[name]
    jaxpr = jax.make_jaxpr(fun)(*firing.ARGS)
    with (
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.transfer_guard("disallow_explicit"),
        jax.check_tracer_leaks(True),
        jax.enable_checks(True),
        jax.disable_jit(),
    ):
        assert one(jaxpr, Context("cpu", differentiable=False)) is not jaxpr


@pytest.mark.sweep
@pytest.mark.parametrize("name", firing.PROGRAMS)
def test_a_function_that_enables_64_bits_for_itself(name):
    one, fun = firing.PROGRAMS[name]

    def precise(level, x):
        with jax.enable_x64(True):
            return fun(level.astype(jnp.int64), x.astype(jnp.float64)).astype(jnp.float32)

    assert_close(optimize(precise, passes=[one], verify=True)(*firing.ARGS), jax.jit(precise)(*firing.ARGS))


@pytest.mark.parametrize("transform", [lambda fun: fun, jax.jit, jax.vmap, lambda fun: optimize(fun, dynamic="n")])
@pytest.mark.parametrize("check, value", [(jax.debug_nans, -1.0), (jax.debug_infs, 0.0)])
def test_a_nan_or_an_infinity_is_traced_to_its_operation(check, value, transform):
    with check(True), pytest.raises(FloatingPointError, match="encountered in log"):
        transform(optimize(lambda x: jnp.log(x) + 1))(jnp.full(3, value))


def test_padding_is_no_nan():
    with jax.debug_nans(True), jax.debug_infs(True):
        assert_close(optimize(lambda x: x / x, dynamic="n")(jnp.ones(5)), jnp.ones(5))


def test_refs_of_its_own_pass_jaxs_checks():
    def fun(x, unused):
        return jax.new_ref(x)[...], unused

    with jax.enable_checks(True):
        assert jax.jit(lambda x: optimize(fun)(x, x)[0])(1.0) == 1


def test_keys_are_followed_through_it():
    carry_on, draw = optimize(lambda key, x: (key, x + 1)), optimize(jax.random.bits)
    with jax.debug_key_reuse(True):
        drawn = jax.jit(lambda key: jax.random.bits(carry_on(key, 1.0)[0]))(jax.random.key(0))
        with pytest.raises(jax.errors.KeyReuseError):
            jax.jit(lambda key: draw(key) + draw(key))(jax.random.key(0))
    assert drawn == jax.random.bits(jax.random.key(0))


def test_a_new_shape_is_explained_as_one_cache_miss(caplog):
    fun = optimize(lambda x: lax.sin(x))
    with jax.explain_cache_misses(True), caplog.at_level(logging.WARNING):
        fun(normal(0, 3))
        caplog.clear()
        fun(normal(0, 4))
    assert caplog.text.count("TRACING CACHE MISS") == 1 and "re-defined" not in caplog.text


@pytest.mark.parametrize("options", [{}, {"dynamic": "n, _"}])
@pytest.mark.parametrize(
    "constrain",
    [lambda x: with_layout_constraint(x, COLUMNS), lambda x: lax.with_sharding_constraint(x, by_columns())],
)
def test_a_result_keeps_its_layout_constraint(constrain, options):
    def fun(x):
        return constrain(jnp.where(x[0, 0] > 0, tower(x), x))

    fast = optimize(fun, verify=True, **options)
    assert fast(X).format.layout.major_to_minor == (1, 0) and has_branch(fast, X)
    assert_close(fast(X), jax.jit(fun)(X))
    assert explain(fast)(X).is_optimized


@pytest.mark.parametrize("n", [5, 32])
def test_dynamic_takes_and_gives_layouts(n):
    x, form = normal(0, n, 8), by_columns()
    result = optimize(lambda x: x + 1, dynamic="n, _", in_shardings=form, out_shardings=form)(jax.device_put(x, form))
    np.testing.assert_array_equal(result, x + 1)
    assert result.format.layout.major_to_minor == (1, 0)


def test_reduced_and_unreduced_shardings():
    def fun(flag, weight, x):
        return jax.grad(lambda weight: jnp.where(flag, jnp.tanh(weight @ x), x).sum())(weight)

    eager = [passes.FunctionalizeConds(min_gain=0), *passes.DEFAULT]
    with jax.set_mesh(mesh(AxisType.Explicit)):
        weight = jax.device_put(normal(0, 8, 8), jax.P(reduced={"i"}))
        x = jax.device_put(normal(1, 8, 4), jax.P(None, "i"))
        for flag in (False, True):
            got, want = (run(fun)(flag, weight, x) for run in (optimize(passes=eager, verify=True), jax.jit))
            assert got.sharding == want.sharding
            assert_close(jax.reshard(got, jax.P()), jax.reshard(want, jax.P()))


@pytest.mark.parametrize("name", ["ends", "gather", "gather_by_rows", "scatter_windows", "sort", "iota", "attention"])
def test_dynamic_sizes_share_a_program_under_x64(name):
    fun = sized.FUNCTIONS[name]
    with jax.enable_x64(True):
        fast, calls = optimize(fun, dynamic="n, _", verify=True), [normal(n, n, 3) for n in (13, 14)]
        with compilations() as compiled:
            results = [fast(x) for x in calls]
        assert len(compiled) == 1
        assert_close(results[1], jax.jit(fun)(calls[1]))


def test_under_x64_a_cast_of_the_users_own_still_counts():
    def fun(x):
        return (x.astype(jnp.int32) if x.shape[0] == 3 else x).astype(float)

    with jax.enable_x64(True), pytest.warns(UserWarning, match="differs from that of other sizes"):
        assert optimize(fun, dynamic="n")(np.full(3, 2**32 + 1))[0] == 1


@pytest.mark.parametrize("name", SETTINGS)
def test_dynamic_shapes_under_each_setting(name):
    def fun(x):
        return lax.rev(x, [0]) - x.max(0, keepdims=True)

    x = jax.device_put(normal(0, 5, 3))
    with SETTINGS[name]():
        result = optimize(fun, dynamic="n, _", verify=True)(x)
    assert_close(result, fun(x))
