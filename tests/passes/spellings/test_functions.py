"""Elementwise functions that are spelled without the C library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import count, normal, refusal
from jax import lax

from jaxpasses import explain, optimize, passes

ODD = [0.0, -0.0, np.inf, -np.inf, np.nan, -1.0, -2.5, 1.0]
each_dtype = pytest.mark.parametrize("dtype", ["float32", "float64"])


def assert_same_bits(got, want):
    got, want = (np.where(np.isnan(x), np.nan, x) for x in (got, want))
    np.testing.assert_array_equal(got.view(f"i{got.itemsize}"), want.view(f"i{want.itemsize}"))


@each_dtype
def test_a_remainder_has_the_bits_of_fmod(dtype):
    rng, size = np.random.default_rng(0), 200_000
    y = (rng.normal(size=size) * 2.0 ** rng.integers(-30, 30, size)).astype(dtype)
    quotients = rng.uniform(-1, 1, size) * 2.0 ** rng.integers(-3, np.finfo(dtype).nmant - 1, size)
    quotients[::2] = quotients[::2].round()
    x = np.nextafter((quotients * y).astype(dtype), rng.choice([-np.inf, np.inf], size).astype(dtype))
    x[::3], x[:5] = (quotients * y)[::3], ODD[:5]
    with jax.enable_x64(dtype == "float64"):
        fast, plain = optimize(lax.rem, passes=passes.Respell(prefer="exact_remainder")), jax.jit(lax.rem)
        assert count(explain(fast)(x, y).after, "cond") == 1
        assert_same_bits(fast(x, y), plain(x, y))
        for odd_x, odd_y in [(1e30, 1.1), (1.0, 0.0), (1.0, np.inf), (1.0, np.nan), (3e38, 2e38), (1e-35, 3e-37)]:
            x[9], y[9] = odd_x, odd_y
            assert_same_bits(fast(x, y), plain(x, y))


def test_a_periodic_boundary_is_respelled_by_default():
    fun, x = lambda x: jnp.mod(x + 4, 8.1) - 4, 30 * normal(0, 100_000)
    assert "exact_remainder" in explain(fun)(x).remarks[0].message
    assert_same_bits(optimize(fun)(x), jax.jit(fun)(x))


@each_dtype
@pytest.mark.parametrize("power", [-1.5, -4.5, -4.0, -2.5, -1.0, -0.5, 0.5, 1.5, 3.0, 4.5])
@pytest.mark.sweep
def test_a_power_is_accurate_over_the_whole_range(power, dtype):
    info = np.finfo(dtype)
    x = np.concatenate([ODD, np.geomspace(float(info.tiny), float(info.max) / 2, 50_001)]).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        fast = optimize(lambda x: x**power, passes=passes.Respell(prefer="power_by_roots"))
        assert count(explain(fast)(x).after, "pow") == 0
        got = np.asarray(fast(x))
    with np.errstate(all="ignore"):
        want = np.power(x.astype(np.longdouble), np.full(len(x), power)).astype(dtype)
    np.testing.assert_allclose(got, want, rtol=4 * info.eps, atol=4 * info.tiny)
    np.testing.assert_array_equal(np.signbit(got[:4]), np.signbit(want[:4]))


@pytest.mark.parametrize("fun", [lambda x: x**0.3, lambda x: x**12.0, lambda x: x**x, lambda x: x.astype(int) % 3])
def test_other_powers_and_remainders_stay(fun):
    refusal(passes.Respell(min_gain=0), fun, normal(0, 1000))
