"""Work that only looks independent of its position or its lane, and zeros that are none. Settings are the defaults."""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import W, X, assert_close, line_of, mesh, normal, tower
from jax import lax
from jax.sharding import AxisType

from jaxpasses import explain, optimize
from jaxpasses.passes import DropFinishedLanes

pytestmark = pytest.mark.filterwarnings("error:jaxpasses")


def assert_as_under_jit(fun, *args, **options):
    assert_close(optimize(fun, **options)(*args), jax.jit(fun)(*args))


def fired(fun, *args):
    return {remark.pass_name for remark in explain(fun)(*args).remarks if remark.applied}


@pytest.mark.parametrize("draw", [jax.random.gamma, jax.random.loggamma, jax.random.chisquare, jax.random.poisson])
def test_a_draw_depends_on_its_position(draw):
    assert_as_under_jit(lambda key, a: draw(key, a)[300:304], jax.random.key(1), np.full(400, 1.5, np.float32))


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_the_flags_of_a_scan_are_drawn_as_the_scan_draws_them(impl):
    def fun(key):
        def step(x, key):
            return jnp.where(jax.random.uniform(key) < 0.1, jnp.sin(x @ W) + 1, x), None

        return lax.scan(step, X, jax.random.split(key, 60))[0]

    fast, plain = optimize(fun), jax.jit(fun)
    for seed in range(5):
        assert_close(fast(key := jax.random.key(seed, impl=impl)), plain(key))


@pytest.mark.parametrize(
    "across",
    [lambda x: lax.pmean(x, "lanes"), lambda x: lax.pmax(x, "lanes"), lambda x: eqxi.unvmap_max(x.astype(int))],
    ids=["pmean", "pmax", "unvmap_max"],
)
def test_lanes_that_have_ended_or_are_discarded_still_count_for_the_others(across):
    def lane(trips, row):
        def step(state):
            i, total = state
            return i + 1, total / 2 + across(9 * row[i] + total)

        return jnp.where(trips != 5, lax.while_loop(lambda state: state[0] < trips, step, (0, 0.0))[1], 0)

    assert_as_under_jit(jax.vmap(lane, axis_name="lanes"), np.arange(8), X[:8, :8])


def test_an_inner_loop_is_not_given_a_counter_past_its_lanes_limit():
    def halvings(n):
        return lax.while_loop(lambda s: s[0] != 0, lambda s: (s[0] >> 1, s[1] + 1), (n, 0))[1]

    def lane(limit):
        def step(state):
            i, log = state
            return i + 1, log.at[i].set(halvings(halvings(limit - i)))

        return lax.while_loop(lambda state: state[0] < limit, step, (0, jnp.zeros(6, int)))[1]

    # It would never end on a negative number, so the test reads the remarks and does not run it.
    remarks = explain(optimize(jax.vmap(lane), passes=[DropFinishedLanes(chunk=1)]))(np.array([1, 6])).remarks
    outer = [one.message for one in remarks if one.applied and one.source == line_of(lane, "while_loop")]
    assert outer and not any("counter" in message for message in outer)


def test_a_cache_holds_no_value_that_a_later_division_could_spoil():
    def sample(table, tokens):
        def step(tokens, i):
            x = table[tokens]
            keys = x @ W
            scores = x @ keys.mT / jnp.abs(keys).sum(-1)[:, None] * jnp.tri(48)
            logits = (scores @ x @ table.T)[:, i - 1]
            return tokens.at[:, i].set(logits.argmax(-1)), logits

        return lax.scan(step, tokens, jnp.arange(2, 48))

    args = X / 4, np.arange(96).reshape(2, 48) % 64
    assert "DeriveKVCache" in fired(sample, *args)
    assert_as_under_jit(sample, *args)


def test_a_later_row_reads_the_sign_of_its_own_zero():
    def fun(gains):
        return lax.scan(lambda x, gain: (x + gain[:, None] * tower(x), jnp.copysign(1.0, gain)), X, gains)

    assert_as_under_jit(fun, normal(0, 60, 64) * (np.arange(60) < 5)[:, None])


def test_a_type_without_a_zero_ends_a_gate():
    assert_as_under_jit(lambda flag: tower((flag * jnp.abs(X)).astype(jnp.float8_e8m0fnu).astype(float)) * 1e38, False)


def test_a_product_with_an_algorithm_still_rounds_its_operands():
    def fun(ids, table):
        return lax.dot(jax.nn.one_hot(ids, 1024), table, precision=lax.DotAlgorithmPreset.F16_F16_F16)

    assert_as_under_jit(fun, np.arange(128), 100 * normal(0, 1024, 64))


def test_a_one_hot_mask_that_is_padded_along_its_classes():
    def fun(ids, table):
        return jnp.pad(2 * jax.nn.one_hot(ids, 512), ((0, 0), (0, 512))) @ table

    assert_as_under_jit(fun, np.arange(64), normal(0, 1024, 64), verify=True)


def test_the_search_for_the_last_trip_takes_little_memory():
    def fun(x, lengths):
        return lax.scan(
            lambda x, t: (jnp.where((t < lengths)[:, None], jnp.sin(x @ W), x), None), x, jnp.arange(2**17)
        )[0]

    args = normal(0, 2048, 128), np.arange(2048) % 7
    assert "ExitEarly" in fired(fun, *args)
    assert optimize(fun).lower(*args).compile().memory_analysis().temp_size_in_bytes < 2**24


def test_a_constant_mask_is_not_left_for_xla_to_fold():
    band = np.abs(np.arange(1024)[:, None] - np.arange(1024)) < 32
    fun = optimize(lambda x: jax.nn.softmax(jnp.where(band, x @ x.mT, -jnp.inf)) @ x)
    assert "optimization_barrier" in fun.lower(normal(0, 2, 1024, 32)).as_text()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_nested_windows_with_narrow_starts(dtype):
    def fun(x, first, second):
        return lax.dynamic_slice_in_dim(lax.dynamic_slice_in_dim(x, first, 200), second, 2), tower(X)[-1]

    start = np.iinfo(dtype).max - 60
    window, _ = optimize(fun)(np.arange(600), dtype(start), dtype(100))
    np.testing.assert_array_equal(window, [start + 100, start + 101])


def test_a_symbolic_export_of_a_rewritten_program():
    def fun(rows):
        return tower(X)[0], rows.at[:, 1:].set(rows[:, :-1])

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 128"), jnp.float32)
    assert_close(jax.export.export(optimize(fun))(shape).call(X), fun(jnp.asarray(X)))


def test_gradients_under_an_explicit_mesh():
    def per_example(w, x):
        return jax.vmap(jax.grad(lambda w, row: jnp.sin(row @ w).sum()), (None, 0))(w, x).sum(0)

    of_one_row = jax.grad(lambda w, x: tower(x, w)[:1].sum())
    with jax.set_mesh(mesh(AxisType.Explicit, (1,))):
        assert_as_under_jit(per_example, W, X, verify=True)
        assert "ComputeParts" in fired(of_one_row, W, normal(0, 512, 128))


@pytest.mark.parametrize("fun", [jax.scipy.special.ndtr, jnp.sinc, lambda x: jnp.empty_like(x).at[:].set(x)])
def test_new_primitives_share_a_program_among_sizes(fun):
    assert_as_under_jit(lambda x: fun(x), X[0, :5], dynamic="n")


@pytest.mark.parametrize(
    "first, second, axis",
    [((64, 64, 2), (16, 64, 64, 2), 3), ((8, 20000), (2, 8, 20000), 1), ((1, 20000, 3), (3, 1, 3), 2)],
)
def test_a_sum_of_products_that_jit_can_get_wrong(first, second, axis):
    shared, own = normal(0, *first), normal(1, *second)
    got = optimize(lambda shared, own: jnp.tanh((shared * own).sum(axis)))(shared, own)
    assert_close(got, np.tanh((shared * own).sum(axis)))
