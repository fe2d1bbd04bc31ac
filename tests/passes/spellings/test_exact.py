"""Sorts, searches, scatters and random bits are jit's bit for bit, on random shapes with ties and odd numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import count, normal, refusal
from jax import lax

from jaxpasses import explain, optimize, passes
from jaxpasses.passes.spellings.registry import SPELLINGS

# Zeros and NaNs of both signs, another NaN, infinities, and subnormal numbers.
ODD = np.array([0, 2**31, 0x7FC00000, 0xFFC00000, 0x7FC00123, 0x7F800000, 0xFF800000, 1, 2**31 + 5], np.uint32)
ODD = ODD.view(np.float32)
SEEDS = pytest.mark.parametrize("seed", range(9))


def only(name):
    return passes.Respell(prefer=name, avoid=[one.name for one in SPELLINGS if one.name != name])


def datasets(rng, shape, dtype):
    """Without ties, with ties, with the odd numbers that have no equals, and with all."""
    if jnp.issubdtype(dtype, jnp.integer):
        info = np.iinfo(dtype)
        yield rng.integers(info.min, info.max, shape, dtype, endpoint=True)
        yield rng.choice(np.array([info.min, 0, 1, 2, info.max], dtype), shape)
        return
    for odd in ([], [1.0, -2.0], ODD[[0, 2, 5, 6]], ODD):
        x = rng.normal(size=shape).astype(np.float32)
        with np.errstate(invalid="ignore"):
            yield (np.where(rng.random(shape) < 0.6, rng.choice(odd, shape), x) if len(odd) else x).astype(dtype)


def assert_same_bits(name, fun, each_args, is_arithmetic=False):
    fast, plain = optimize(fun, passes=only(name), verify=True), jax.jit(fun)
    for args in each_args:
        assert any(f"({name})" in remark.message and remark.applied for remark in explain(fast)(*args).remarks)
        for got, want in zip(jax.tree.leaves(fast(*args)), jax.tree.leaves(plain(*args)), strict=True):
            assert got.dtype == want.dtype
            got, want = (np.where(np.isnan(x), np.nan, x) if is_arithmetic else np.asarray(x) for x in (got, want))
            np.testing.assert_array_equal(np.atleast_1d(got).view(np.uint8), np.atleast_1d(want).view(np.uint8))


def shape_around(rng, length):
    others = list(rng.integers(1, 6, rng.integers(3)))
    axis = int(rng.integers(len(others) + 1))
    return (*others[:axis], length, *others[axis:]), axis


@SEEDS
@pytest.mark.sweep
def test_integer_keys_and_selection(seed):
    rng, dtype = np.random.default_rng(seed), [np.float32, np.float64][seed % 2]
    length = int(rng.choice([3, 5, 12, 17, 32, 33, 300]))
    (shape, axis), first = shape_around(rng, length), int(rng.integers(length - 2))
    sort = functools.partial(lax.sort, dimension=axis, is_stable=seed % 3 > 0)
    data = [[x] for x in datasets(rng, shape, dtype)]
    with jax.enable_x64(dtype == np.float64):
        assert_same_bits("integer_keys", sort, data)
        assert_same_bits("selection", lambda x: lax.slice_in_dim(sort(x), first, first + 3, axis=axis), data)
        assert_same_bits("selection", lambda x: jnp.median(x, axis), data, is_arithmetic=True)


@pytest.mark.parametrize("length", range(2, 13))
def test_the_network_sorts_all_rows_of_zeros_and_ones(length):
    rows = (np.arange(2**length)[:, None] >> np.arange(length) & 1).astype(np.float32)
    fun = lambda x: [jnp.sort(x + 0 * k)[:, k : k + 2] for k in range(0, length, 2)]  # noqa: E731
    assert_same_bits("selection", fun, [[rows]])


@SEEDS
@pytest.mark.sweep
@pytest.mark.parametrize("name", ["packed_pairs", "ranks_by_counting"])
def test_sorts_of_several_operands(name, seed):
    rng = np.random.default_rng(seed)
    dtype = [np.float32, jnp.bfloat16, np.int32, np.uint32, np.int8, np.float16][seed % 6]
    shape, axis = shape_around(rng, int(rng.integers(2, 20 if name == "ranks_by_counting" else 500)))
    keys = 1 + (name == "ranks_by_counting" and seed % 2)

    def fun(x, y):
        return lax.sort((x, y), axis, num_keys=keys), jnp.argsort(x, axis, descending=True)

    data = zip(datasets(rng, shape, dtype), reversed(list(datasets(rng, shape, np.float32))))
    assert_same_bits(name, fun, data, is_arithmetic=dtype == jnp.bfloat16)


@SEEDS
@pytest.mark.sweep
def test_an_unstable_sort_keeps_xlas_order_of_ties(seed):
    rng = np.random.default_rng(seed)
    shape, axis = shape_around(rng, int(rng.integers(2, 33)))
    data = [[x] for x in datasets(rng, shape, np.float32)]
    assert_same_bits("ranks_by_counting", lambda x: lax.sort(x, axis, is_stable=False), data)


@pytest.mark.parametrize("name", ["packed_pairs", "ranks_by_counting"])
def test_an_unstable_sort_of_pairs_stays(name):
    refusal(only(name), lambda x: lax.sort((x, -x), is_stable=False), normal(0, 100, 8))


def test_a_sort_that_is_read_in_many_places_is_not_a_selection():
    refusal(only("selection"), lambda x: jnp.quantile(x, jnp.array([0.1, 0.9])), normal(0, 1000))
    refusal(only("selection"), lambda x, i: jnp.sort(x)[i], normal(0, 1000), 3)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.uint8])
@pytest.mark.parametrize("invert", [False, True])
def test_members(dtype, invert):
    rng = np.random.default_rng(0)
    data = zip(datasets(rng, (30, 7), dtype), datasets(rng, (2, 3), dtype))
    assert_same_bits("sorted_members", functools.partial(jnp.isin, invert=invert), data)


@SEEDS
@pytest.mark.sweep
def test_searches_of_even_and_uneven_grids(seed):
    rng = np.random.default_rng(seed)
    count, start, step = int(rng.integers(4, 300)), rng.normal() * 10, 10 ** rng.uniform(-3, 2)
    even = start + step * np.arange(count)
    jittered = [even + step * size * rng.uniform(-1, 1, count) for size in (0.1, 0.45, 3)]
    grids = [even, *jittered, even[::-1], np.zeros(count), np.append(even[1:], np.inf), np.append(np.nan, even[1:])]

    def queries(grid):
        near = [np.nextafter(grid, np.float32(side)) for side in (-np.inf, np.inf)]
        return np.concatenate([grid, *near, ODD, start + step * rng.uniform(-9, count + 9, 300)], dtype=np.float32)

    search = functools.partial(jnp.searchsorted, side=["left", "right"][seed % 2])
    assert_same_bits("even_grid", search, [(grid, queries(grid)) for grid in map(np.float32, grids)])
    assert_same_bits("even_grid", search, [(np.arange(count, dtype=np.int32) * 3, np.arange(-9, 999, dtype=np.int32))])


def test_interp_gets_no_branch_on_its_lanes():
    report = explain(lambda x, y: jnp.interp(x, jnp.linspace(-4, 4, 1000), y))(normal(0, 200_000), normal(1, 1000))
    assert [remark.pass_name for remark in report.remarks if remark.applied] == ["Respell"]


@pytest.mark.parametrize("mode", ["clip", "drop"])
@pytest.mark.parametrize("method", ["set", "add", "multiply", "max"])
@pytest.mark.sweep
def test_scatters_with_repeated_and_stray_indices(method, mode):
    rng = np.random.default_rng(0)
    x, y = (list(datasets(rng, shape, np.float32))[2].round() for shape in [(40, 6), (40, 4)])
    wild = rng.integers(-9, 9, (40, 4))

    def write(x, indices, y):
        return getattr(x.at[..., indices], method)(y, mode=mode)

    assert_same_bits("few_bins", jax.vmap(write), [(x, wild, y)], is_arithmetic=True)
    assert_same_bits("updates_in_turn", jax.vmap(write), [(x, wild, y)], is_arithmetic=True)
    for indices in ([5, 0, 3, 1], [2, 2, 7, -8]):
        fixed = functools.partial(lambda indices, x, y: write(x, np.array(indices), y), indices)
        assert_same_bits("gathered_updates", fixed, [(x, y)], is_arithmetic=True)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("total", [lax.cumsum, lax.cumprod, lax.cummax, lax.cummin])
def test_running_totals_of_integers(total, reverse):
    data = [[x] for x in datasets(np.random.default_rng(0), (3, 70, 9), np.int32)]
    assert_same_bits("running_rows", functools.partial(total, axis=1, reverse=reverse), data)


def test_a_long_running_sum_stays_accurate():
    x = np.full((20_000, 8), 0.1, np.float32)
    got = optimize(lambda x: jnp.cumsum(x, 0), passes=only("running_rows"))(x)
    np.testing.assert_allclose(got, np.cumsum(x, 0, np.float64), rtol=4e-6)


DRAWS = {
    "bits": lambda key, i: [jax.random.bits(key, (3, 7), dtype) for dtype in ("uint8", "uint16", "uint32")],
    "one": lambda key, i: jax.random.bits(key),
    "split": lambda key, i: jax.vmap(jax.vmap(jax.random.bits))(jax.random.split(key, (2, 3))),
    "fold_in": lambda key, i: jax.random.bits(jax.random.fold_in(key, i)),
}


@pytest.mark.parametrize("is_partitionable", [False, True])
@pytest.mark.parametrize("draw", DRAWS)
def test_the_generator(draw, is_partitionable):
    keys, numbers = jax.random.split(jax.random.key(5), 4), np.arange(3, dtype=np.uint32) - 1
    batched = jax.vmap(jax.vmap(DRAWS[draw]), (0, None))
    with jax.threefry_partitionable(is_partitionable):
        assert_same_bits("straight_threefry", DRAWS[draw], [(keys[0], numbers[0])])
        assert_same_bits(
            "straight_threefry", batched, [(jax.vmap(lambda key: jax.random.split(key, 3))(keys), numbers)]
        )


def test_another_generator_stays():
    refusal(only("straight_threefry"), lambda key: jax.random.bits(key, (9999,)), jax.random.key(0, impl="rbg"))


def test_a_hundred_dropouts_add_no_more_code_than_they_repay():
    def fun(key, x, w):
        for own in jax.random.split(key, 100):
            x = jnp.tanh(x @ w) * jax.random.bernoulli(own, 0.9, x.shape)
        return x

    unrolled = optimize(fun, passes=[passes.Simplify(), passes.Respell()])
    report = explain(unrolled)(jax.random.key(0), normal(0, 256, 256), normal(1, 256, 256))
    assert count(report.after, "random_bits") == 100


SAMPLERS = {
    "gamma": jax.random.gamma,
    "loggamma": jax.random.loggamma,
    "beta": lambda key, a: jax.random.beta(key, a, 2.0),
    "lanes": lambda key, a: jax.vmap(jax.random.gamma)(jax.random.split(key, 100), a.reshape(100, -1)),
    "poisson": jax.random.poisson,
    "binomial": lambda key, a: jax.random.binomial(key, 9.0, a / (a + 9)),
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.sweep
def test_rejection_samplers_are_opened_to_the_passes_for_lanes(name):
    key, small = jax.random.key(0), np.exp(normal(0, 30_000) / 3)
    fast, plain = optimize(SAMPLERS[name], verify=True), jax.jit(SAMPLERS[name])
    applied = {remark.pass_name for remark in explain(fast)(key, small).remarks if remark.applied}
    assert applied & {"CompactLanes", "DropFinishedLanes"}
    for parameter in (small, small**8):
        np.testing.assert_allclose(fast(key, parameter), plain(key, parameter), rtol=2e-5, atol=1e-5)
