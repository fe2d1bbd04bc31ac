"""Programs that repeat one step, to any size."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir, passes

X, W = jax.ShapeDtypeStruct((64, 128), jnp.float32), jax.ShapeDtypeStruct((128, 128), jnp.float32)
ROWS = np.arange(64)
# Rolled, these programs would leave the other passes one step to look at.
UNROLLED = [one for one in passes.DEFAULT if not isinstance(one, passes.RollLoops)]


def dear(x, w):
    return jnp.tanh(jnp.tanh(x @ w) @ w)


def chain(step):
    def fun(steps, level, x, w):
        for i in range(steps):
            x = step(i, steps, level, x, w)
        return x

    return fun


def decoder(steps, position, x, w):
    def token(_, state):
        x, caches = state[0], []
        for k, v in state[1]:
            k, v = (cache.at[:, position].set(x.reshape(8, 8, 128)) for cache in (k, v))
            scores = jnp.where(jnp.arange(256) <= position, jnp.einsum("bhd,bshd->bhs", k[:, 0], k), -jnp.inf)
            x = jnp.einsum("bhs,bshd->bhd", jax.nn.softmax(scores), v).reshape(x.shape) @ w
            caches.append((k, v))
        return x, caches

    return lax.fori_loop(0, 4, token, (x, [(jnp.zeros((8, 256, 8, 128)),) * 2] * steps))[0]


PROGRAMS = {
    "no_choices": chain(lambda i, n, level, x, w: dear(x, w) + x),
    "selects_on_one_flag": chain(lambda i, n, level, x, w: jnp.where(level > 0, dear(x, w), x) @ w),
    "selects_on_many_flags": chain(lambda i, n, level, x, w: jnp.where(level > i, dear(x, w), x)),
    "flags_used_far_apart": chain(lambda i, n, level, x, w: jnp.where(level > i % (n // 2), dear(x, w), x)),
    "nested_selects": chain(lambda i, n, level, x, w: jnp.where(level > i, dear(x, w), w[:64])),
    "cheap_nested_selects": chain(lambda i, n, level, x, w: jnp.where(level > i, x + 1, w[:64])),
    "conds_on_one_flag": chain(lambda i, n, level, x, w: lax.cond(level > 0, dear, lambda x, w: x, x, w) + 1),
    "conds_on_many_flags": chain(lambda i, n, level, x, w: lax.cond(level > i, dear, lambda x, w: x, x, w)),
    "selects_per_lane": chain(lambda i, n, level, x, w: jnp.where(x[:, :1] > i, dear(x, w), x)),
    "selected_writes": chain(lambda i, n, level, x, w: jnp.where(x[:, :1] > 0, x.at[ROWS, ROWS + i].set(1), x)),
    "decoder_layers": decoder,
}


def traced(fun, equations):
    """The program with about that many equations."""

    def trace(steps):
        return jax.make_jaxpr(lambda *args: fun(steps, *args))(0, X, W)

    per_step = sum(map(ir.code_size, trace(20).eqns)) / 20
    return trace(max(2, round(equations / per_step)))
