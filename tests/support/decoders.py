"""A small decoder, in the spellings that libraries use."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal
from jax import lax

BATCH, LENGTH, HEADS, DIM = 2, 128, 4, 16
CACHE = (BATCH, LENGTH, HEADS, DIM)
TOKENS = normal(0, 40, BATCH, HEADS, DIM)
LOWEST = np.finfo(np.float32).min

WRITES = {
    "slice": lambda cache, x, i: lax.dynamic_update_slice(cache, x[:, None], (0, i, 0, 0)),
    "scatter": lambda cache, x, i: cache.at[:, i].set(x),
    "per_row": lambda cache, x, i: cache.at[jnp.arange(len(x)), i - jnp.arange(len(x)) * (i > 0)].set(x),
    "vmapped": lambda cache, x, i: jax.vmap(lambda c, x, i: lax.dynamic_update_slice(c, x[None], (i, 0, 0)))(
        cache, x, jnp.full(len(x), i)
    ),
}


def weigh(scores, visible):
    return jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(scores.dtype).min))


def einsums(q, k, v, visible, weigh=weigh):
    return jnp.einsum("bhs,bshd->bhd", weigh(jnp.einsum("bhd,bshd->bhs", q, k) / 4, visible), v)


def matmuls(q, k, v, visible):
    scores = q[:, :, None] @ k.transpose(0, 2, 3, 1)
    return (weigh(scores, visible) @ v.swapaxes(1, 2))[:, :, 0]


def grouped(spread):
    return lambda q, k, v, visible: einsums(spread(q, 1), spread(k, 2), spread(v, 2), visible)[:, :HEADS]


def built_in(q, k, v, visible):
    queries = jnp.concatenate([q, -q], 1)[:, None]
    return jax.nn.dot_product_attention(queries, k, v, mask=visible[None, None, None])[:, 0, ::2]


READS = {
    "einsums": einsums,
    "matmuls": matmuls,
    "repeated_heads": grouped(lambda x, axis: jnp.repeat(x, 2, axis)),
    "tiled_heads": grouped(lambda x, axis: jnp.tile(x, (2,) + (1,) * (x.ndim - 1 - axis))),
    "dot_product_attention": built_in,
}


def step(caches, x, i, write=WRITES["slice"], read=einsums):
    caches = [write(caches[0], x, i), write(caches[1], jnp.sin(x), i)]
    return caches, read(x, *caches, jnp.arange(caches[0].shape[1]) <= i)


def generate(tokens, step=step, caches=None):
    caches = caches or [jnp.zeros((tokens.shape[1], LENGTH, *tokens.shape[2:]), tokens.dtype)] * 2
    return lax.scan(lambda caches, x: step(caches, *x), caches, (tokens, jnp.arange(len(tokens))))
