"""The backward pass of a part."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_agree, find, normal, refusal, run_pass
from jax import lax

from jaxpasses import ir
from jaxpasses.passes import ComputeParts

PARTS = ComputeParts(min_gain=0)
X, W = normal(0, 4, 32, 8), normal(1, 8, 8) / 3
INDICES = [np.int32(row) for row in ([5, 9, 2, 20], [0, 31, -1, 31], [32, -33, 99, 7], [31, 3, 3, 3])]
INPUTS = [(X, W, index) for index in INDICES]

READERS = {
    "last": lambda y, i: y[:, -1],
    "strided": lambda y, i: y[1:3, 2::5],
    "run_time": lambda y, i: lax.dynamic_slice_in_dim(y, i[0], 3, 1),
    "rows": lambda y, i: y[:, i],
    "clipped_rows": lambda y, i: y.at[:, i].get(mode="clip"),
    "filled_rows": lambda y, i: jnp.take(y, i, 1, fill_value=7),
    "one_per_batch": lambda y, i: y[jnp.arange(4), i],
    "along_axis": lambda y, i: jnp.take_along_axis(y, jnp.stack([i, i[::-1]], 1)[..., None], 1, mode="clip"),
    "pairs": lambda y, i: y[i % 2, i],
    "flattened": lambda y, i: y.reshape(-1, 8)[i * 3],
    "split": lambda y, i: jnp.split(y, 4, 1)[1],
    "neighbours": lambda y, i: y[:, 3] * y[:, 4],
}
MODELS = {
    "layers": lambda x, w: jax.nn.gelu(x @ w + w[0]) @ w,
    "normalized": lambda x, w: jax.nn.standardize(x @ w + x) @ w.T,
    "flattened": lambda x, w: jnp.tanh(jnp.tanh(x.reshape(-1, 8) @ w) @ w).reshape(x.shape),
}


def largest_operand(jaxpr, name):
    return max(ir.size(atom) for eqn in find(jaxpr, name) for atom in eqn.invars)


def gradient_of(fun):
    return jax.value_and_grad(lambda *args: jnp.sin(fun(*args)).sum(), (0, 1))


@pytest.mark.sweep
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("reader", READERS)
def test_both_passes_run_on_the_part(reader, model):
    fun = gradient_of(lambda x, w, i: READERS[reader](MODELS[model](x, w), i))
    _, after, _ = run_pass(PARTS, fun, *INPUTS[0], differentiable=False)
    assert largest_operand(after, "dot_general") <= X.size // 4
    assert_agree(PARTS, fun, *INPUTS, differentiable=False)


@pytest.mark.parametrize("reader", ["last", "rows", "one_per_batch", "pairs"])
def test_attention(reader):
    def attend(x, w):
        return jnp.tanh(jnp.exp(jnp.einsum("bqd,bkd->bqk", x @ w, x) / 9) @ x / 32) @ w

    assert_agree(PARTS, gradient_of(lambda x, w, i: READERS[reader](attend(x, w), i)), *INPUTS, differentiable=False)


@pytest.mark.parametrize("strides", [(1, 1), (2, 1)])
@pytest.mark.parametrize("rows", [slice(0, 2), slice(9, 11), slice(-2, None)])
def test_a_crop_of_convolutions(rows, strides):
    fun = gradient_of(lambda x, k: lax.conv(jnp.tanh(lax.conv(x, k, (1, 1), "SAME")), k, strides, "SAME")[:1, :, rows])
    args = normal(2, 2, 3, 48, 8), normal(3, 3, 3, 3, 3) / 4
    _, after, _ = run_pass(PARTS, fun, *args, differentiable=False)
    assert largest_operand(after, "conv_general_dilated") <= args[0].size // 4
    assert_agree(PARTS, fun, args, differentiable=False)


def test_the_gradient_of_a_trace():
    fun = gradient_of(lambda a, b: jnp.diagonal(a @ b, 1))
    assert_agree(PARTS, fun, (X[0], X[1].T), differentiable=False)


def test_strict_keeps_the_nan_that_meets_a_zero():
    fun, x = gradient_of(lambda x, w: (x @ w)[:, 0]), X.copy()
    x[0, 5, 0] = np.nan
    _, after, remarks = run_pass(PARTS, fun, x, W, strict=True)
    assert any("strict=True" in remark.message for remark in remarks)
    assert np.isnan(ir.evaluate(after, [x, W])[2]).any()
    assert_agree(PARTS, fun, (x, W), strict=True)


def test_zeros_that_do_not_last():
    def padded(x):
        return jnp.pad(x[0, :2], [(0, 30), (0, 0)])

    refusal(PARTS, lambda x, w: jnp.exp(padded(x)) @ w, X, W)
    refusal(PARTS, lambda x, w: (padded(x) / x[1]) @ w, X, W)
    refusal(PARTS, lambda x, w: (padded(x) + x[1]) @ w, X, W)
    refusal(PARTS, lambda x, w: jnp.pad(x[0, :2], [(0, 30), (0, 0)], constant_values=1) @ w, X, W)
