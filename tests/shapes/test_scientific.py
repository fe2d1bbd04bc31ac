"""Linear algebra, searches and signals share one program among sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scientific
from helpers import assert_close, compilations, normal

from jaxpasses import optimize
from jaxpasses.testing import assert_equivalent

FUNCTIONS = scientific.MATRICES | scientific.SIGNALS
LENGTH = {"t": "n"}


def assert_shared(fun, inputs):
    fast = optimize(fun, dynamic=LENGTH, buckets=[8, 16], verify=True)
    with compilations() as compiled:
        results = [fast(t) for t in inputs]
    assert len(compiled) == 1
    assert_close(results[0], jax.jit(fun)(inputs[0]))


@pytest.mark.sweep
@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    def summed(t):
        results = FUNCTIONS[name](t)
        return sum(jnp.sin(leaf * 0.5).mean() for leaf in jax.tree.leaves(results)), results

    assert_shared(lambda t: jax.grad(summed, has_aux=True)(t), [np.asarray(normal(n, n)) for n in (11, 16)])


@pytest.mark.parametrize("method", ["scan", "scan_unrolled", "sort", "compare_all"])
def test_searches_agree_on_ties_nans_and_items_out_of_order(method):
    items = np.float32([1, -0.0, np.nan, 0, 1, np.inf, -2, 1, -np.inf, 3, 0])

    def fun(t):
        queries = np.append(items, np.float32(0.5))
        return [jnp.searchsorted(a, queries, side, method=method) for a in (t, t.sort()) for side in ("left", "right")]

    assert_shared(fun, [items, items[:9]])


def test_matrices_that_have_no_factor_give_what_jit_gives():
    def fun(t):
        singular = jnp.outer(t, t)
        return jnp.linalg.cholesky(-singular), jnp.linalg.slogdet(singular)

    assert_shared(fun, [np.ones(n, np.float32) for n in (11, 16)])


@pytest.mark.parametrize(
    "fun", [lambda t: jnp.linalg.eigvalsh(scientific.covariance(t)), lambda t: jax.lax.linalg.lu(jnp.stack([t, t**2]))]
)
def test_other_factorizations_compile_for_the_exact_size(fun):
    t = normal(0, 11)
    with pytest.warns(UserWarning, match="compiles for each exact size"):
        assert_close(optimize(fun, dynamic=LENGTH)(t), jax.jit(fun)(t))


def test_jax_is_left_as_it_was():
    before = jax.random.choice
    assert_equivalent(FUNCTIONS["choice_of_an_index"], normal(0, 11), dynamic=LENGTH)
    assert jax.random.choice is before
