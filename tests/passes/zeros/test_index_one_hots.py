import jax
import jax.numpy as jnp
import masked
import numpy as np
import pytest
from helpers import assert_agree, assert_close, call, count, find, normal, refusal, rewritten
from jax import lax

from jaxpasses import explain, ir
from jaxpasses.passes import IndexOneHots

EAGER = IndexOneHots(min_gain=0)
SMALL = normal(0, masked.BATCH, masked.LENGTH, masked.WIDTH), normal(1, masked.WIDTH, masked.WIDTH)
TABLE, IDS = normal(2, 2000, 16), np.tile([3, -1, 1999, 2000, 3, 0, -2000, 77], (8, 1))


def lookup(table, ids):
    return jax.nn.one_hot(ids, len(table)) @ table


def test_a_lookup_and_its_gradient_are_a_gather_and_a_scatter():
    fun = jax.value_and_grad(lambda *args: jnp.sin(lookup(*args)).sum())
    after = rewritten(IndexOneHots(), fun, TABLE, IDS)
    assert [count(after, name) for name in ("dot_general", "eq", "scatter-add")] == [0, 0, 1]
    assert_agree(IndexOneHots(), fun, (TABLE, IDS))


def test_an_id_out_of_range_gives_zeros():
    (rows,) = call(rewritten(EAGER, lookup, TABLE, IDS), np.full_like(TABLE, np.inf), IDS)
    np.testing.assert_array_equal(rows[..., 0], np.where((IDS >= 0) & (IDS < 2000), np.inf, 0))


@pytest.mark.parametrize("use", masked.HOT_USES)
def test_each_use(use):
    def fun(x, w, n):
        return masked.one_hot(x, w, n, use, 1, "uint8")

    after = rewritten(EAGER, fun, *SMALL, 1)
    masks = [eqn for eqn in find(after, "eq") if ir.size(eqn.outvars[0]) > masked.BATCH]
    assert len(masks) == (use == "other_rows")
    assert_agree(EAGER, fun, *((*SMALL, n) for n in range(3)))


def test_positions_from_numpy_or_from_outside_a_loop():
    def fun(cache, at):
        positions = jnp.arange(2000)[:, None]
        cache = lax.fori_loop(0, 3, lambda i, cache: jnp.where(positions == at + i, 1.0 * i, cache), cache)
        return (np.arange(2000) == at).astype(float) @ cache

    after = rewritten(IndexOneHots(), fun, TABLE, 5)
    assert (count(after, "scatter"), count(after, "dot_general")) == (1, 0)
    assert_agree(IndexOneHots(), fun, *((TABLE, at) for at in (5, -1, 1998)))


def test_a_body_with_two_callers_knows_the_positions_of_each():
    @jax.checkpoint
    def read(positions, table, at):
        return (positions == at).astype(float) @ table

    def fun(table, at):
        return read(jnp.arange(2000), table, at), read(jnp.arange(2000)[::-1], table, at)

    assert count(rewritten(EAGER, fun, TABLE, 5), "dot_general") == 1
    assert_agree(EAGER, fun, (TABLE, 5))


def test_the_cache_passes_see_a_blend_as_a_write():
    def decode(x, cache, at):
        def step(i, state):
            x, cache = state
            hot = jax.nn.one_hot(at + i, 512)[:, :, None, None]
            cache = cache * (1 - hot) + x[:, None] * hot
            scores = jnp.where(jnp.arange(512) <= (at + i)[:, None, None], jnp.einsum("bhd,bshd->bhs", x, cache), -1e30)
            return jnp.einsum("bhs,bshd->bhd", jax.nn.softmax(scores), cache), cache

        return lax.fori_loop(0, 16, step, (x, cache))

    remarks = explain(decode)(jnp.ones((4, 4, 64)), jnp.ones((4, 512, 4, 64)), jnp.arange(4)).remarks
    assert {"IndexOneHots", "TransposeKVCache", "WindowAttention"} <= {r.pass_name for r in remarks if r.applied}


def test_narrow_floats_are_summed_as_float32():
    def fun(ids, x):
        return jax.nn.one_hot(ids, 8, dtype=x.dtype).T @ x

    args = np.zeros(1024, np.int32), jnp.ones((1024, 2), jnp.bfloat16)
    assert_close(call(rewritten(EAGER, fun, *args), *args)[0][0], jnp.full(2, 1024, jnp.bfloat16))


def test_strict_keeps_products_and_takes_selects():
    assert "strict=True" in refusal(EAGER, lookup, TABLE, IDS, strict=True)
    after = rewritten(EAGER, lambda x, at: jnp.where(jnp.arange(2000)[:, None] == at, x[0], x), TABLE, 5, strict=True)
    assert count(after, "scatter") == 1


@pytest.mark.parametrize(
    "mask",
    [
        lambda ids: ids[:, None] != jnp.arange(8),
        lambda ids: ids[:, None] <= jnp.arange(8),
        lambda ids: ids[:, None] == jnp.arange(8) // 2,
        lambda ids: ids[:, None] + ids == jnp.arange(8),
    ],
)
def test_masks_that_are_not_one_hot(mask):
    assert not refusal(EAGER, lambda ids: mask(ids).astype(float) @ TABLE[:8], IDS[0])


def test_refusals():
    assert "several devices" in refusal(EAGER, lookup, TABLE, IDS, device_count=2)
    assert "slow to index" in refusal(IndexOneHots(), lookup, TABLE, IDS, platform="tpu")
    assert not refusal(IndexOneHots(), lookup, TABLE[:4], IDS)
