"""What confirms a dynamic size is what runs: arithmetic on sizes does not wrap, and constants do not go stale."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, compilations
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpasses import optimize
from jaxpasses.shapes import expressions


def test_the_number_of_pairs():
    def per_pair(x):
        return x.sum() / (x.shape[0] * (x.shape[0] - 1) // 2)

    result = optimize(per_pair, dynamic="n", verify=True)(np.ones(50_000, np.float32))
    np.testing.assert_allclose(result, 2 / 49_999, rtol=1e-5)


def test_resampling_four_seconds_of_audio():
    def resample(x):
        count = x.shape[0] * 16_000 // 44_100
        return x[(jnp.arange(count) * 441) // 160]

    x = np.arange(4 * 44_100, dtype=np.float32)
    np.testing.assert_array_equal(optimize(resample, dynamic="n", verify=True)(x), x[np.arange(64_000) * 441 // 160])


@pytest.mark.parametrize("power", [2, 5])
def test_a_size_that_no_integer_holds_runs_exactly(power):
    def fun(x):
        return x.sum() / jnp.asarray(x.shape[0] ** power * 1.0)

    with pytest.warns(UserWarning, match="compiles for each exact size"):
        result = optimize(fun, dynamic="n", verify=True)(np.ones(50_000, np.float32))
    np.testing.assert_allclose(result, 50_000.0 ** (1 - power), rtol=1e-5)


def test_bounds_do_not_wrap():
    assert expressions.parse("n^5").bounds({"n": 2**16}) == (1, 2**80)


SIZES = st.recursive(
    st.just("n"),
    lambda inner: st.one_of(
        st.builds("({} * {})".format, inner, st.sampled_from(["n", "(n - 1)", 3, 16_000, 44_100])),
        st.builds("({} // {})".format, inner, st.sampled_from([2, 1000, 44_100])),
        st.builds("({} + {})".format, inner, inner),
    ),
    max_leaves=3,
)


@pytest.mark.slow
@settings(max_examples=20)
@given(SIZES, st.sampled_from([7, 46_341, 65_537, 176_400]))
def test_random_arithmetic_on_large_sizes(size, n):
    def fun(x):
        value = eval(size, {"n": x.shape[0]})
        return x[: value % 1009 + 1].sum(), x[0] + value % 1_000_003, jnp.arange(value % 5 + 1)

    x = np.arange(n, dtype=np.float32) % 7
    with warnings.catch_warnings(action="ignore"):
        assert_close(optimize(fun, dynamic="n", verify=True)(x), jax.jit(fun)(x))


@pytest.mark.parametrize(
    "read",
    [
        lambda x, w: x @ w,
        lambda x, w: jax.jit(lambda x: x @ w)(x),
        lambda x, w: jax.lax.map(lambda row: row @ w, x),
        lambda x, w: x.sum(1) * w[:1].reshape(()),
    ],
)
def test_a_new_size_sees_a_numpy_array_that_changed(read):
    w = np.ones(3, np.float32)
    fast = optimize(lambda x: read(x, w), dynamic="n, _")
    assert fast(np.ones((5, 3), np.float32)).tolist() == [3] * 5
    w *= 2
    with compilations() as compiled:
        results = [fast(np.ones((n, 3), np.float32)) for n in (6, 7)]
    assert [result.tolist() for result in results] == [[6] * 6, [6] * 7] and len(compiled) == 1
