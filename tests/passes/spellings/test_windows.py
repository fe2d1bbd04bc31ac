"""Convolutions and poolings of every geometry, under each spelling that is legal for them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax import lax
from spelled import assert_alike, forced
from workloads import random_windows

from jaxpasses import explain, optimize, passes
from jaxpasses.passes.spellings.convolutions.layers import layer
from jaxpasses.passes.spellings.registry import SPELLINGS


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(45))
def test_random_geometries(seed):
    rng = np.random.default_rng(seed)
    fun = random_windows.draw(rng, is_tiny=True)
    with jax.enable_x64(fun.dtype == "float64"):
        image, kernel = fun.arguments(rng)
        # Small whole numbers give ties, and sums that no rounding changes.
        args = jnp.round(image), jnp.round(kernel)
        want, fired = jax.jit(fun)(*args), 0
        for spelling in SPELLINGS:
            fast = optimize(fun, passes=forced(spelling), verify=True)
            if any(remark.applied for remark in explain(fast)(*args).remarks):
                assert_alike(fast(*args), want)
                fired += 1
        assert fired or (fun.operation, fun.derivative) in [("max", "none"), ("min", "none")]


@pytest.mark.parametrize("combine, start", [(lax.max, -np.inf), (lax.min, np.inf)])
@pytest.mark.parametrize("size, stride", [(2, 2), (3, 2), (3, 1), (2, 3)])
def test_ties_nans_and_padding_go_where_xla_sends_them(combine, start, size, stride):
    def fun(x):
        pooled, backward = jax.vjp(
            lambda x: lax.reduce_window(x, start, combine, (size, size), (stride,) * 2, "SAME"), x
        )
        return pooled, backward(jnp.arange(1.0, pooled.size + 1).reshape(pooled.shape))

    x = np.random.default_rng(0).choice(np.float32([0, -0.0, 1, 1, start, start, -start, np.nan]), (25, 26))
    got = optimize(fun, passes=passes.Respell(prefer=["pool_of_slices", "gradient_to_winners"]))(x)
    jax.tree.map(np.testing.assert_array_equal, got, jax.jit(fun)(x))


@pytest.mark.parametrize("dtype, spacing", [("float32", 1), ("float32", 2), ("float64", 1)])
def test_an_infinite_weight_meets_padding_and_holes_as_it_does_in_xla(dtype, spacing):
    example = layer((2, 40, 1), (3, 1, 1), spacing=spacing)
    with jax.enable_x64(dtype == "float64"):
        args = jnp.asarray(normal(0, 2, 40, 1), dtype), jnp.ones((3, 1, 1), dtype).at[0].set(jnp.inf)
        fast = optimize(example.fun, passes=passes.Respell(prefer="shifted_products"))
        np.testing.assert_array_equal(fast(*args), jax.jit(example.fun)(*args))
