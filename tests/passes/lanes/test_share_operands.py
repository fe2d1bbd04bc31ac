import functools

import jax
import jax.numpy as jnp
import pytest
from helpers import W, X, assert_agree, assert_close, count, find, normal, refusal, rewritten, tower
from jax import lax

from jaxpasses import explain, ir
from jaxpasses.passes import ShareOperands

SHARE = ShareOperands()
LANES = X[:12]
FLAGS = LANES[:, 0] > 0

ARMS = {
    "products": (tower, W),
    "transposed_and_scaled": (lambda x, w: (2 * w.T.astype(jnp.bfloat16)).astype(x.dtype) @ x, W),
    "weights_alone": (lambda x, w: x @ (w @ w), W),
    "recurrence": (lambda x, w: lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ w), x), W),
    "while": (lambda x, w: lax.while_loop(lambda x: x @ x > 1, lambda x: x @ w / 2, x), W),
    "stacked_layers": (
        lambda x, ws: lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, ws)[0],
        normal(2, 3, 128, 128) / 11,
    ),
    "lookup": (lambda x, w: w[(x[0] * 9).astype(jnp.int32)], W),
    "convolution": (lambda x, k: lax.conv(x.reshape(1, 16, 8), k, (1,), "SAME").ravel(), normal(3, 16, 16, 3)),
}


def vmapped_cond(arm):
    return jax.vmap(lambda flag, x, weight: lax.cond(flag, arm, lambda x, _: x, x, weight), (0, 0, None))


def largest(jaxpr):
    return max(ir.size(var) for eqn in ir.walk(jaxpr) for var in eqn.outvars)


@pytest.mark.parametrize("name", ARMS)
def test_no_copy_per_lane_remains(name):
    arm, weight = ARMS[name]
    after = rewritten(SHARE, vmapped_cond(arm), FLAGS, LANES, weight, differentiable=False)
    assert largest(after) < len(LANES) * weight.size and count(after, "stop_gradient") == 0
    assert_agree(SHARE, vmapped_cond(arm), (FLAGS, LANES, weight), differentiable=False)


def test_a_batched_product_is_one_matmul_again():
    after = rewritten(SHARE, vmapped_cond(tower), FLAGS, LANES, W, differentiable=False)
    assert {eqn.params["dimension_numbers"][1] for eqn in find(after, "dot_general")} == {((), ())}


def test_nested_vmaps():
    fun = jax.vmap(vmapped_cond(tower), (1, 1, None))
    args = FLAGS.reshape(3, 4), LANES.reshape(3, 4, -1), W
    assert largest(rewritten(SHARE, fun, *args, differentiable=False)) <= W.size
    assert_agree(SHARE, fun, args, differentiable=False)


def test_guards_stay_while_a_derivative_may_need_them():
    fun = jax.vmap(lambda x: lax.cond(x > 0, jnp.sqrt, jnp.negative, x))
    refusal(SHARE, fun, LANES[0])
    gradient = jax.grad(lambda x: fun(x).sum())
    after = explain(gradient)(LANES[0]).after
    assert_close(ir.evaluate(after, [LANES[0]])[0], gradient(LANES[0]))
    assert jnp.isfinite(gradient(LANES[0])).all()


def test_refuses_operands_that_differ_between_lanes():
    refusal(SHARE, jax.vmap(lambda x, w: x @ (w * x[0]), (0, None)), LANES, W, differentiable=False)
    refusal(SHARE, lambda x: x @ jnp.broadcast_to(x[0], (128, 128)), LANES, differentiable=False)
    refusal(SHARE, lambda m, x: jnp.where(m, lax.stop_gradient(-x), x), LANES > 0, LANES, differentiable=False)


def test_a_copy_that_a_loop_changes_stays():
    def fun(x):
        start = x, jnp.broadcast_to(W, (12, 128, 128))
        step = jax.vmap(lambda x, w: (x @ w, w * x[0]))
        return lax.fori_loop(0, 2, lambda _, carry: step(*carry), start)[0]

    refusal(SHARE, fun, LANES, differentiable=False)


def test_an_empty_batch():
    refusal(SHARE, lambda x, i: jnp.take_along_axis(x, i, 1), jnp.ones((0, 5)), jnp.zeros((0, 2), int))


@pytest.mark.parametrize("repeat", [lambda k: jnp.repeat(k, 4, 2), lambda k: jnp.tile(k, (4, 1))])
def test_repeated_heads_on_both_sides_of_a_product(repeat):
    def fun(k):
        return jnp.einsum("bshd,bthd->bhst", (repeated := repeat(k)), repeated)

    rewritten(SHARE, fun, normal(0, 2, 16, 3, 8))
    assert_agree(SHARE, fun, (normal(0, 2, 16, 3, 8),))


def test_a_loop_is_rebuilt_once_for_all_its_weights():
    def arm(x, weights):
        return lax.fori_loop(0, 3, lambda _, x: functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x), x)

    def deepest_traceback(weights):
        after = rewritten(SHARE, vmapped_cond(arm), FLAGS, LANES, [W] * weights, differentiable=False)
        assert largest(after) < len(LANES) * W.size
        return max(len(eqn.source_info.traceback.frames) for eqn in ir.walk(after))

    assert deepest_traceback(12) == deepest_traceback(2)


def convolve(x, w):
    return lax.conv(x.reshape(1, 2, 8, 8), w[:32, :50].reshape(32, 2, 5, 5), (4, 4), "SAME").ravel()


@pytest.mark.parametrize("arm", [lambda x, w: jnp.tanh(x @ w) @ w.T, convolve, lambda x, w: w[x.argmax()] * x])
def test_the_gradient_of_shared_weights_is_not_built_for_each_lane(arm):
    def loss(w, x):
        return jnp.sin(jax.vmap(lambda p, x: lax.cond(p, arm, lambda x, w: jnp.zeros_like(x), x, w))(FLAGS, x)).sum()

    after = rewritten(SHARE, jax.grad(loss), W, LANES, differentiable=False)
    assert all(eqn.params["batch_group_count"] == 1 for eqn in find(after, "conv_general_dilated"))
    if arm is not convolve:
        made = [eqn.outvars[0] for eqn in ir.walk(after) if eqn.primitive.name in ("dot_general", "scatter-add")]
        assert max(map(ir.size, made)) == W.size
    # A NaN in a lane that takes the other arm stays out of the sum.
    spoiled = jnp.where(FLAGS[:, None], LANES, jnp.nan)
    assert_agree(SHARE, jax.grad(loss), (W, LANES), (W, spoiled), differentiable=False)


def test_gradients_that_are_also_read_for_each_lane_stay():
    def fun(x):
        each = jnp.einsum("bi,bj->bij", x, x)
        return each.sum(0), each.max()

    assert not refusal(SHARE, fun, LANES)
