"""Compaction, narrowing and windows under explicit sharding."""

import contextlib
from unittest import mock

import decoders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, collectives, count, mesh, normal
from jax import P, lax
from jax.sharding import AxisType

from jaxpasses import explain, optimize, passes, targets

COMPACT, NARROW = passes.CompactLanes(chunk=2, max_share=0.5, min_gain=0), passes.NarrowSelects(min_gain=0)
WINDOW = passes.WindowAttention(windows=[8, 32])
X, W, FLAGS = normal(0, 32, 16), normal(1, 16, 16) / 4, np.arange(32) % 11 == 0


def check(one, fun, specs, *inputs, fires=True, is_set=True):
    """Returns the rewritten program, after comparing its results, shardings and collectives with jit's."""
    devices = mesh(AxisType.Explicit, (2, 2), ("i", "j"))
    inputs = [[jax.device_put(x, jax.NamedSharding(devices, spec)) for x, spec in zip(args, specs)] for args in inputs]
    with jax.set_mesh(devices) if is_set else contextlib.nullcontext():
        fast = optimize(lambda *args: fun(*args), passes=[one], verify=True)
        ours, plain = (jitted.lower(*inputs[0]).compile() for jitted in (fast, jax.jit(fun)))
        report = explain(fast)(*inputs[0])
    assert any(remark.applied for remark in report.remarks) == fires, report
    for args in inputs:
        got, want = ours(*args), plain(*args)
        assert_close(got, want)
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert not collectives(ours) - collectives(plain)
    return report.after


def gated(flags, x, w, other):
    return jnp.where(flags[:, None], jnp.tanh(jnp.sin(x) @ w), other)


@pytest.mark.parametrize("is_set", [True, False])
@pytest.mark.parametrize(
    "specs",
    [
        (P(), P(), P(), P()),
        (P(), P(), P(None, "j"), P(None, "j")),
        (P("i"), P("i"), P(None, "j"), P("i", "j")),
        (P(("j", "i")), P(("j", "i")), P(), P(("j", "i"))),
    ],
    ids=["nothing", "features", "lanes and features", "lanes over two axes"],
)
def test_compaction(specs, is_set):
    check(COMPACT, gated, specs, *((flags, X, W, X) for flags in (FLAGS, ~FLAGS, np.arange(32) < 9)), is_set=is_set)


def test_a_sum_over_devices_stays_outside():
    def fun(flags, x, w):
        summed = jnp.matmul(x, w, out_sharding=P())
        return jnp.where(flags[:, None], jnp.tanh(summed) @ W, 0), jnp.where(flags, x.sum(1), 0)

    after = check(COMPACT, fun, (P(), P(None, "j"), P("j")), (FLAGS, X, W), (~FLAGS, X, W))
    assert [eqn.primitive.name for eqn in after.eqns].count("dot_general") == 1


def test_a_value_that_all_devices_hold_is_cut_to_their_shards():
    def fun(flags, x, whole):
        return jnp.where(flags[:, None], jnp.tanh((x + whole) @ W), jax.sharding.reshard(whole * 2, P("i")))

    check(COMPACT, fun, (P("i"), P("i"), P()), (FLAGS, X, normal(2, 32, 16)))


def appended(xs):
    def step(carry, x):
        kept, at = carry
        written = lax.dynamic_update_slice(kept, x[None], [at])
        return (jnp.where(x > 0, written, kept), at + (x > 0)), None

    return lax.scan(step, (jnp.zeros_like(xs), (xs[0] > 99).astype(int)), xs)[0]


def test_narrowing():
    def fun(flags, x, i):
        return jnp.where(flags[:, None], lax.dynamic_update_slice_in_dim(x, -x[:, :2], i, 1), x)

    check(NARROW, fun, (P("i"), P("i"), P()), (FLAGS, X, 3), (~FLAGS, X, 15))
    check(NARROW, jax.vmap(appended), (P("i"),), (X,))


def decode(tokens, cache, start):
    def trip(carry, x):
        caches, y = decoders.step(carry[0], x, carry[1])
        return (caches, carry[1] + 1), y

    return lax.scan(trip, ([cache, -cache], start), tokens)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_windows_with_the_batch_and_the_heads_sharded(platform):
    cache, specs = normal(2, *decoders.CACHE), (P(None, "i", "j"), P("i", None, "j"), P())
    # One device alone must fall back.
    odd = decoders.TOKENS.copy()
    odd[3, 1, 0] = np.nan
    inputs = (decoders.TOKENS, cache, 0), (decoders.TOKENS, cache, 25), (odd, cache, 0)
    with mock.patch.dict(targets.model.platforms._TARGETS, cpu=targets.for_platform(platform)):
        after = check(WINDOW, decode, specs, *inputs)
    assert bool(count(after, "cond")) == (platform == "cpu")


def test_windows_in_a_loop_that_sums_over_the_heads():
    def fun(tokens, cache):
        def trip(carry, x):
            caches, y = decoders.step(carry[0], x, carry[1])
            return (caches, carry[1] + 1), y.sum(1)

        return lax.scan(trip, ([cache, -cache], 0), tokens)[1]

    check(WINDOW, fun, (P(None, None, "j"), P(None, None, "j")), (decoders.TOKENS, normal(2, *decoders.CACHE)))


def test_no_window_of_positions_that_are_sharded():
    def fun(q, cache, shown):
        weights = decoders.weigh(jnp.einsum("bhd,bshd->bhs", q, cache), shown)
        return jnp.einsum("bhs,bshd->bhd", weights, cache, out_sharding=P())

    args = decoders.TOKENS[0], normal(2, *decoders.CACHE), np.arange(decoders.LENGTH) < 5
    check(WINDOW, fun, (P(), P(None, "i"), P("i")), args, fires=False)
