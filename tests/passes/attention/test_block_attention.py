import attending
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attending import BATCH, HIDINGS, LENGTH, MASKS, WIDTH, attend, valid
from helpers import assert_agree, call, count, find, mesh, normal, per_branch, refusal, rewritten
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxpasses import explain, ir
from jaxpasses.passes import BlockAttention

EAGER, LATE = BlockAttention(block=3), {"differentiable": False}
X, W = normal(0, BATCH, LENGTH, WIDTH), normal(1, WIDTH, WIDTH)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def with_gradient(fun):
    return jax.value_and_grad(lambda *args: sum(jnp.sin(y).sum() for y in jax.tree.leaves(fun(*args))), (0, 1))


def has_all_scores(jaxpr):
    return any(ir.shape(exp.outvars[0])[-2:] == (LENGTH, LENGTH) for exp in find(jaxpr, "exp"))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "mask, hiding", [("causal", "select"), ("band", "bias"), ("documents", "scaled"), ("strictly_before", "select")]
)
def test_forward_and_backward(mask, hiding):
    """The first row of the last mask sees nothing, and must keep its even weights."""
    fun = with_gradient(lambda x, w, n: attend(x, w, MASKS[mask](valid(n), n), hiding, dropout=True) @ w)
    assert not has_all_scores(rewritten(EAGER, fun, X, W, 1, **LATE))
    assert_agree(EAGER, fun, *((X, W, n) for n in (-1, 1, 3)), **LATE)


def test_hidden_blocks_are_not_read():
    def fun(q, v):
        return jax.nn.softmax(jnp.where(MASKS["band"](0, 0), q @ q.mT, -jnp.inf)) @ v

    spoiled = np.where(np.arange(LENGTH)[:, None] == 0, np.nan, X)
    (result,) = call(rewritten(EAGER, fun, X, spoiled, **LATE), X, spoiled)
    np.testing.assert_array_equal(np.isnan(result[0, :, 0]), np.arange(LENGTH) < 6)


def test_weights_and_the_gradient_of_a_bias_come_out_whole():
    def fun(bias, x):
        weights = jax.nn.softmax(HIDINGS["select"](x @ x.mT + bias, np.tri(LENGTH, dtype=bool)))
        return weights @ x, weights

    args = normal(2, LENGTH, LENGTH), X
    assert not has_all_scores(rewritten(EAGER, with_gradient(fun), *args, **LATE))
    assert_agree(EAGER, with_gradient(fun), args, **LATE)


def test_scores_as_low_as_the_mask_weigh_as_they_did():
    def fun(scores, v):
        return jax.nn.softmax(jnp.where(np.tri(LENGTH, dtype=bool), scores @ v.mT, -1e9)) @ v

    assert_agree(EAGER, fun, (X, X), (-1e10 * np.abs(X), np.abs(X)))


def test_code_does_not_grow_with_the_number_of_blocks():
    def size(length):
        def fun(q):
            return jax.nn.dot_product_attention(q, q, q, is_causal=True)

        after = explain(fun)(floats(1, length, 4, 64)).after
        assert count(after, "while")
        return count(after, "dot_general")

    assert size(1024) == size(8192)


def test_a_short_attention_with_an_unknown_mask_keeps_the_original_for_dense_data():
    def fun(q, documents):
        return jax.nn.dot_product_attention(q, q, q, mask=(documents[:, None] == documents)[None, None])

    after = explain(fun)(floats(2, 512, 4, 64), jax.ShapeDtypeStruct((512,), jnp.int32)).after
    assert [count(branch, "while") > 0 for branch in find(after, "cond")[0].params["branches"]] == [False, True]


def test_refusals():
    def causal(x):
        return attend(x, W, MASKS["causal"](0, 0))

    assert "strict=True" in refusal(EAGER, causal, X, strict=True, **LATE)
    assert "several devices" in refusal(EAGER, causal, X, device_count=2, **LATE)
    assert not refusal(BlockAttention(), causal, X, **LATE)
    assert not refusal(EAGER, lambda x: attend(x, W, jnp.tri(LENGTH, k=9, dtype=bool)[None]), X, **LATE)
    assert not refusal(EAGER, lambda x: jax.nn.softmax(x @ x.mT - 30 * jnp.tri(LENGTH).T) @ x, X, **LATE)

    def with_logits(x):
        scores = HIDINGS["select"](x @ x.mT, np.tri(LENGTH, dtype=bool))
        shifted = scores - lax.stop_gradient(scores.max(-1, keepdims=True))
        return jnp.exp(shifted) @ x, shifted.min()

    assert "reduce_min at" in refusal(EAGER, with_logits, X, **LATE)


def test_the_pass_alone_keeps_derivatives():
    def fun(x):
        scores = HIDINGS["select"](x @ x.mT, attending.MASKS["band"](0, 0))
        return jnp.exp(scores - scores.max(-1, keepdims=True)) @ x

    after = rewritten(EAGER, fun, X)
    got = jax.jit(jax.grad(lambda x: jnp.sin(ir.evaluate(after, [x])[0]).sum()))(X)
    np.testing.assert_allclose(got, jax.grad(lambda x: jnp.sin(fun(x)).sum())(X), atol=1e-4)


ON_GPU = {"platform": "gpu", **LATE}


@pytest.mark.parametrize("mask, hiding", [("causal", "select"), ("band", "bias"), ("strictly_before", "select")])
def test_on_a_gpu_a_fixed_mask_needs_a_loop_only_to_fall_back(mask, hiding):
    def forward(x, w):
        return attend(x, w, MASKS[mask](valid(1), 1), hiding, dropout=True) @ w

    after = rewritten(EAGER, forward, X, W, **ON_GPU)
    assert (count(after, "while"), count(after, "cond")) == (1, 1) and not has_all_scores(after)
    assert per_branch(find(after, "cond")[0], "while") == [1, 0]
    assert_agree(EAGER, with_gradient(forward), (X, W), **ON_GPU)


def force_groups(groups, monkeypatch):
    """With two blocks of keys each, which is too few for a causal mask."""

    def cut(work, seen, *_):
        return [np.argsort(~run, axis=1, kind="stable")[:, :2] for run in np.array_split(seen, groups)]

    monkeypatch.setattr("jaxpasses.targets.prices.blocks.groups", cut)


@pytest.mark.parametrize("scores_vary", [True, False])
def test_groups_in_a_shard_map(scores_vary, monkeypatch):
    def fun(x, v):
        return jax.nn.softmax(jnp.where(np.tri(LENGTH, dtype=bool), x @ x.mT, -1e9)) @ v

    force_groups(2, monkeypatch)
    sharded = jax.shard_map(fun, mesh=mesh(), in_specs=(P("i") if scores_vary else P(), P("i")), out_specs=P("i"))
    args = normal(0, 4 if scores_vary else 1, LENGTH, WIDTH), normal(1, 4, LENGTH, WIDTH)
    assert count(rewritten(EAGER, sharded, *args, **ON_GPU), "optimization_barrier") == scores_vary
    assert_agree(EAGER, sharded, args, **ON_GPU)


@pytest.mark.parametrize("groups, block", [(1, 3), (2, 4), (3, 3)])
def test_groups_give_whole_weights_and_survive_low_scores_and_a_wrong_sample(groups, block, monkeypatch):
    def fun(bias, x):
        weights = jax.nn.softmax(jnp.where(np.tri(LENGTH, dtype=bool), x @ x.mT + bias, -1e9))
        return weights @ x, weights

    force_groups(groups, monkeypatch)
    one, bias = BlockAttention(block=block), normal(2, LENGTH, LENGTH)
    low = np.where(np.arange(LENGTH)[:, None] == 1, np.float32(-1e10), bias)
    assert not has_all_scores(rewritten(one, with_gradient(fun), bias, X, **ON_GPU))
    assert_agree(one, with_gradient(fun), (bias, X), (low, X), **ON_GPU)
