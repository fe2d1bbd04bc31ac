import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attending import BATCH, ENDS, LENGTH, MASKS, WIDTH, model, padded, valid
from helpers import assert_agree, assert_close, call, normal, refusal, rewritten

from jaxpasses import optimize
from jaxpasses.passes import Simplify, TrimPadding

EAGER, LATE = TrimPadding(lengths=[7]), {"differentiable": False}
X, W = normal(0, BATCH, LENGTH, WIDTH), normal(1, WIDTH, WIDTH)
SPOILED = np.where(np.arange(LENGTH)[:, None] < 7, X, np.nan)


def program(mask="keys", work="dense", form="two", end="pooled"):
    return lambda x, w, n: padded(x, w, n, mask, "bias", work, form, end)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {"end": "first"},
        {"end": "masked", "work": "flat", "form": "dropout"},
        {"mask": "causal", "end": "last"},
        {"mask": "causal_and_keys", "end": "next_token"},
        {"mask": "both", "end": "flat_loss"},
    ],
    ids=str,
)
def test_a_model_and_its_gradient_read_no_padding(options):
    # The sine of a large loss would magnify its rounding.
    fun = jax.value_and_grad(lambda *args: jnp.sin(program(**options)(*args) / 8).sum(), (0, 1))
    after = rewritten(EAGER, fun, X, W, 1, **LATE)
    fast, plain = jax.jit(lambda *args: call(after, *args)), jax.jit(lambda *args: jax.tree.leaves(fun(*args)))
    assert_close(fast(SPOILED, W, 1), plain(X, W, 1))
    # With 3 there is no padding, and with -1 a row is empty.
    for n in (3, -1):
        assert_close(fast(X, W, n), plain(X, W, n))


def test_rows_that_see_nothing_stay_right_where_the_batch_mixes():
    fun = program("both", "batch_norm")
    assert_agree(EAGER, fun, (X, W, 1))
    assert np.isnan(call(rewritten(EAGER, fun, X, W, 1, **LATE), SPOILED, W, 1)[0]).any()


def test_a_read_of_the_padding_takes_the_original():
    def fun(x, at):
        return model(x, W, MASKS["keys"](valid(0), 0) | (at < -9), "select", "none", "two")[:, at]

    assert_agree(EAGER, fun, *((X, at) for at in (2, 6, 7, -1, 99)))


def test_scores_as_low_as_the_mask_take_the_original():
    def fun(x, shown):
        x = x @ W
        return (jax.nn.softmax(jnp.where(shown[:, None], -((x @ x.mT) ** 2), -1e9)) @ x + x)[:, 0]

    assert_agree(EAGER, fun, (X, valid(1)), (1e4 * X, valid(1)))


@pytest.mark.parametrize(
    "options, reason",
    [
        ({"end": "all"}, "gives a result for them too"),
        ({"end": "mean"}, "reduce_sum at attending.py"),
        ({"work": "norm_of_positions"}, "counts them too"),
        ({"work": "reversed", "form": "one"}, "rev at attending.py"),
    ],
    ids=str,
)
def test_a_proof_that_fails_names_the_line(options, reason):
    assert reason in refusal(EAGER, program(**options), X, W, 1, **LATE)


def test_refusals():
    assert "strict=True" in refusal(EAGER, program(), X, W, 1, strict=True, **LATE)
    assert "several devices" in refusal(EAGER, program(), X, W, 1, device_count=2, **LATE)
    assert not refusal(TrimPadding(), program(), X, W, 1, **LATE)

    def masked_loss_without_padding(x, weights):
        return ENDS["masked"](model(x, W, jnp.arange(LENGTH)[None, None] >= 0, "select", "none", "two"), weights)

    assert not refusal(EAGER, masked_loss_without_padding, X, valid(1), **LATE)


def test_lengths_are_checked():
    assert TrimPadding(np.array([64, 32])).lengths == (32, 64)
    with pytest.raises(ValueError, match="TrimPadding: lengths must be positive whole numbers"):
        TrimPadding([0.5])


def test_a_trained_table_of_positions_leaves_each_row_its_own_padding():
    def loss(params, x, real):
        w, table = params
        x = jnp.tanh((x + table[jnp.arange(x.shape[1])]) @ w)
        x += jax.nn.softmax(jnp.where(real[:, :, None] & real[:, None], x @ x.mT, -1e9)) @ x
        return (x[:, 0] ** 2).sum()

    params, x, real = (
        (normal(0, 4, 4), normal(1, 16, 4)),
        normal(2, 3, 16, 4),
        np.arange(16) < np.array([[3], [7], [5]]),
    )
    fast = optimize(jax.grad(loss), passes=[Simplify(), TrimPadding(lengths=[8])], verify=True)
    spoiled = np.where(np.arange(16)[:, None] < 8, x, np.nan)
    assert_close(fast(params, spoiled, real), jax.grad(loss)(params, x, real))
