"""Programs that make a large value only to reduce it. Each builder takes its number of rows, and its width."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal
from jax import lax
from jax.experimental.sparse import BCOO


def ids(most, *shape):
    return np.random.default_rng(most).integers(most, size=shape).astype(np.int32)


def cross_entropy(rows, width):
    def loss(w, x, labels):
        logits = x @ w
        return (jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]).mean()

    return jax.value_and_grad(loss, (0, 1)), normal(0, 2, width), normal(1, rows, 2), ids(width, rows)


def indexed_cross_entropy(rows, width):
    def loss(w, x, labels):
        return -jax.nn.log_softmax(x @ w)[np.arange(len(x)), labels].mean()

    return jax.value_and_grad(loss, (0, 1)), *cross_entropy(rows, width)[1:]


def merged_batch(rows, width):
    fun, w, x, labels = cross_entropy(3 * rows, width)
    return lambda w, x, labels: fun(w, x.reshape(-1, 2), labels.ravel()), w, x.reshape(3, -1, 2), labels.reshape(3, -1)


def normalized_loss(rows, width):
    """The backward pass needs a sum over all rows first."""

    def loss(w, x):
        return jnp.log(jnp.tanh(x @ w).sum() ** 2 + 1)

    return jax.grad(loss, (0, 1)), normal(0, 2, width) / width, normal(1, rows, 2) / rows


def attention(rows, width):
    def loss(q, k, v, is_shown):
        return jnp.sin(jax.nn.dot_product_attention(q, k, v, mask=is_shown[None, None, None])).sum()

    q, k, v = (normal(seed, 1, length, 1, 2) for seed, length in enumerate([rows, width, width]))
    return jax.value_and_grad(loss, (0, 1, 2)), q, k, v, np.arange(width) % 3 > 0


def forces(rows, width):
    def energy(a, b):
        squares = ((a[:, None] - b) ** 2).sum(-1)
        is_other = lax.broadcasted_iota(int, squares.shape, 0) != lax.broadcasted_iota(int, squares.shape, 1)
        return jnp.where(is_other, 1 / (1 + squares), 0).sum()

    return jax.grad(energy, (0, 1)), normal(0, rows, 2), normal(1, width, 2)


def neighbours(rows, width):
    def fun(a, b):
        scores = a @ b.T
        return lax.top_k(scores, 2), scores.argmin(1), scores.max(0), (scores > 3).any(0)

    return fun, normal(0, rows, 2), normal(1, width, 2)


def clipped_gradients(rows, width):
    def fun(w, x):
        each = jax.vmap(jax.grad(lambda w, x: jnp.sin(jnp.tanh(x @ w[0]) @ w[1]).sum()), (None, 0))(w, x)
        norms = jnp.sqrt(sum((one**2).sum((1, 2)) for one in each))
        return [(one / jnp.maximum(norms, 1)[:, None, None]).sum(0) for one in each]

    side = int(width**0.5) + 8
    return fun, (normal(0, side, side) / side, normal(1, side, side - 1) / side), normal(2, rows, side)


def messages(rows, width):
    def fun(h, senders, receivers):
        sent = jnp.tanh(h[senders] - h[receivers])
        return jax.ops.segment_sum(sent, receivers, 5), jax.ops.segment_max(sent, senders, 5)

    return fun, normal(0, 5, width), ids(5, rows), ids(7, rows)


def sparse_product(rows, width):
    return lambda data, at, x: BCOO((data, at), shape=(5, 5)) @ x, normal(0, rows), ids(5, rows, 2), normal(1, 5, width)


def differences(rows, width):
    def fun(a, b):
        x = jnp.sin(a * b)
        return jnp.abs(jnp.diff(x, 2, axis=0)).sum(0), jnp.square(jnp.diff(x, axis=1)).sum(), (x[3:] * x[:-3]).max(1)

    return fun, normal(0, rows, 1), normal(1, width)


KINDS = [cross_entropy, indexed_cross_entropy, merged_batch, normalized_loss, attention, forces, neighbours]
KINDS += [clipped_gradients, messages, sparse_product, differences]
