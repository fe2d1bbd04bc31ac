"""Which NaNs may vanish, with default settings. All others are where jit has them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, normal, tower
from jax import lax

from jaxpasses import explain, optimize

pytestmark = pytest.mark.filterwarnings("error:jaxpasses")

ROWS, HEAD = normal(0, 256, 128), normal(1, 128, 1024) / 10
FEW = (np.arange(256) % 16 == 0).astype(np.float32)
# Row 3 is masked out.
OVERFLOWED = np.where(np.arange(256)[:, None] == 3, np.inf, ROWS)


def losses(head, x):
    return jax.nn.logsumexp(x @ head, -1)


def mean_loss(head, x, mask):
    return (mask * losses(head, x)).sum() / mask.sum()


def remarks(fun, *args, applied=True):
    return {one.pass_name: one.message for one in explain(fun)(*args).remarks if one.applied == applied}


def assert_as_under_jit(fun, *calls):
    fast, plain = optimize(fun), jax.jit(fun)
    for args in calls:
        assert_close(fast(*args), plain(*args))


def test_a_nan_inside_the_masked_values_may_vanish():
    gradient = jax.grad(mean_loss)
    assert_close(optimize(gradient)(HEAD, OVERFLOWED, FEW), gradient(HEAD, ROWS, FEW))


GUARDS = {
    "isfinite": lambda g: jnp.isfinite(g).all(),
    "isnan": lambda g: jnp.isnan(g).sum(),
    "isinf_of_a_norm": lambda g: jnp.isinf(optax.tree.norm(g)) | jnp.isnan(optax.tree.norm(g)),
    "equals_itself": lambda g: (g == g).all(),
    "below_infinity": lambda g: jnp.abs(g).max() < jnp.inf,
    "skips_the_step": lambda g: jnp.where(jnp.isfinite(g).all(), HEAD - g, HEAD),
    "in_a_branch": lambda g: lax.cond(jnp.isfinite(g.sum()), lambda: 1, lambda: 0),
    "in_a_loop": lambda g: lax.fori_loop(0, 2, lambda _, c: (g, c[1] + jnp.isnan(c[0]).any()), (0 * HEAD, 0))[1],
    "in_an_optimized_call": optimize(lambda g: jnp.isnan(g).any(), verify=True),
    "apply_if_finite": lambda g: (one := optax.apply_if_finite(optax.sgd(1.0), 2)).update(g, one.init(g))[0],
}


@pytest.mark.parametrize("name", GUARDS)
def test_a_guard_sees_the_nans_of_masked_rows(name):
    def fun(head, x, mask):
        return GUARDS[name](jax.grad(mean_loss)(head, x, mask))

    assert_as_under_jit(fun, (HEAD, OVERFLOWED, FEW))
    assert "would see a NaN" in remarks(fun, HEAD, ROWS, FEW, applied=False)["SkipZeros"]


@pytest.mark.parametrize(
    "hidden",
    [
        lambda flags, x: flags[0] * tower(x),
        lambda flags, x: flags[:, None] * tower(x),
        lambda flags, x: jax.nn.one_hot(flags.astype(int), 256) @ x,
        lambda flags, x: lax.scan(lambda h, on: (h + on * tower(x + h), None), 0 * x, flags[:40])[0],
    ],
    ids=["gate", "lanes", "one_hot", "scan"],
)
def test_a_guard_sees_through_each_kind_of_zero(hidden):
    spoiled = np.where(np.arange(256)[:, None] == 3, np.nan, ROWS)
    assert optimize(lambda *args: jnp.isnan(hidden(*args)).any())(np.zeros(256, bool), spoiled)


@pytest.mark.parametrize("repair", [jnp.nan_to_num, lambda x: jnp.logaddexp(x, 0), lambda x: jax.nn.logsumexp(x, 0)])
def test_a_test_that_mends_its_own_value_is_no_guard(repair):
    assert "FunctionalizeConds" in remarks(lambda flag, x: repair(flag * tower(x)), False, ROWS)


def test_a_guard_holds_back_only_the_work_behind_it():
    assert "SkipZeros" in remarks(lambda *args: (jax.grad(mean_loss)(*args), jnp.isnan(args[1]).any()), HEAD, ROWS, FEW)


@pytest.mark.parametrize("check", [jax.debug_nans, jax.debug_infs])
def test_jaxs_own_checks_imply_strict_even_after_a_call(check):
    fast = optimize(lambda flag, x: 1 / (flag * tower(x) + 1))
    spoiled = jnp.full_like(ROWS, np.nan)
    assert not np.isnan(fast(False, spoiled)).any()
    with check(True):
        if check is jax.debug_infs:
            assert np.isnan(fast(False, spoiled)).all()
        else:
            with pytest.raises(FloatingPointError):
                fast(False, spoiled)


BESIDE = {
    "mean": mean_loss,
    "mean_of_each_sequence": lambda head, x, mask: (
        (losses(head, x).reshape(8, 32) * mask.reshape(8, 32)).sum(1) / mask.reshape(8, 32).sum(1)
    ).sum(),
    "root_of_the_sum": lambda head, x, mask: jnp.sqrt((mask * losses(head, x)).sum()),
    "flags": lambda head, x, mask: ((mask > 0) * losses(head, x)).sum() / (mask > 0).sum(),
    "one_flag": lambda head, x, mask: (mask[0] > 0) * losses(head, x).sum() / mask.sum(),
    "labels": lambda head, x, mask: (
        -(jax.nn.one_hot(jnp.where(mask > 0, 5, -100), 1024) * jax.nn.log_softmax(x @ head)).sum() / mask.sum()
    ),
}


@pytest.mark.parametrize("name", BESIDE)
def test_the_gradient_of_an_empty_batch_is_nan(name):
    gradient = jax.grad(BESIDE[name], (0, 1))
    # XLA itself turns a product with booleans into a select.
    assert name in ("flags", "one_flag", "labels") or np.isnan(optimize(gradient)(HEAD, ROWS, 0 * FEW)[0]).all()
    assert_as_under_jit(gradient, (HEAD, ROWS, FEW), (HEAD, ROWS, 0 * FEW))


@pytest.mark.parametrize("name", ["mean", "root_of_the_sum", "flags"])
def test_testing_the_cotangent_does_not_cost_the_rewrite(name):
    assert "SkipZeros" in remarks(jax.grad(BESIDE[name]), HEAD, ROWS, FEW)


@pytest.mark.parametrize(
    "fun",
    [
        lambda flags, x, w: (flags[:, None] * x) @ w,
        lambda flags, x, w: flags[:, None] * jnp.broadcast_to(w.sum(0), (256, 1024)),
        lambda flags, x, w: jnp.pad(x[:, :8], ((0, 0), (0, 120))) @ w,
        lambda flags, x, w: jnp.diag(x[0]) @ w,
    ],
    ids=["masked_rows", "shared_row", "padding", "diagonal"],
)
def test_a_nan_in_shared_weights_is_kept(fun):
    spoiled = np.where(np.arange(128)[:, None] == 100, np.nan, HEAD)
    assert_as_under_jit(fun, (FEW > 0, ROWS, spoiled), (FEW < 0, ROWS, spoiled))


def attend(q, k, bias):
    return jax.nn.softmax(q @ k.mT + bias) @ jnp.tanh(k)


def test_a_finite_bias_does_not_shorten_a_cache():
    def fun(q, k, filled):
        return attend(q, k, jnp.where(jnp.arange(4096) < filled, 0, -1e9))

    q, k = np.ones((8, 1, 64), np.float32), normal(0, 8, 4096, 64)
    k[:, 3000, 0] = 3e9
    assert_close(optimize(fun)(q, k, 10), np.tanh(k[:, 3000:3001]))
    assert "could outweigh" in remarks(fun, q, k, 10, applied=False)["WindowAttention"]


def test_a_bias_from_outside_hides_only_with_the_lowest_number():
    q, k = np.ones((8, 1, 64), np.float32), normal(0, 8, 4096, 64)
    k[:, 3000, 0] = 3e30
    shown = np.arange(4096) < 10
    assert "WindowAttention" in remarks(attend, q, k, np.float32(shown))
    assert_as_under_jit(attend, *((q, k, np.where(shown, 0, low).astype(np.float32)) for low in (-1e30, -np.inf)))


def test_blocks_under_a_finite_bias_are_skipped_while_the_scores_are_moderate():
    def fun(q, k):
        at = jnp.arange(1024)
        return attend(q, k, jnp.where(abs(at[:, None] - at) < 32, 0, -1e9))

    q, k = np.abs(normal(0, 2, 1024, 32)), normal(1, 2, 1024, 32)
    assert "BlockAttention" in remarks(fun, q, k)
    assert_as_under_jit(fun, (q, k), (q, np.where(np.arange(1024)[:, None] == 900, 1e9, k).astype(np.float32)))
