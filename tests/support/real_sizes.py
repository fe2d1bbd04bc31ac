"""Programs for any size, each as a function and the shapes of its arguments."""

import jax
import jax.numpy as jnp
from jax import lax


def floats(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def flags(*shape):
    return jax.ShapeDtypeStruct(shape, bool)


def layers(x, w, count=2):
    for _ in range(count):
        x = jnp.tanh(x @ w)
    return x


def scalar_select(rows, width):
    return lambda p, x, w: jnp.where(p, layers(x, w), x), flags(), floats(rows, width), floats(width, width)


def lane_select(rows, width, others=0):
    def fun(p, x, w):
        return layers(jnp.where(p[:, None], layers(x, w), x), w, others)

    return fun, flags(rows), floats(rows, width), floats(width, width)


def nested_lane_select(depth):
    fun, *args = lane_select(1024, 256)

    def nested(level, p, x, w):
        def at(i):
            return fun(p, x, w) if i == depth else lax.cond(level[i], lambda: at(i + 1), lambda: x)

        return at(0)

    return nested, flags(depth), *args


def chained_conds(size):
    def fun(p, x):
        return lax.cond(p, jnp.sin, jnp.abs, lax.cond(p, jnp.cos, jnp.exp, x) + 1)

    return fun, flags(), floats(size)


def selected_write(rows, length, per_row=True):
    def fun(p, buffer, i):
        return jnp.where(p[:, None], buffer.at[jnp.arange(rows) if per_row else ..., i].set(1), buffer)

    return fun, flags(rows), floats(rows, length), floats(*[rows] if per_row else [], dtype=jnp.int32)


def restacking(size):
    def fun(stack):
        return lax.fori_loop(0, 9, lambda _, s: jnp.stack([s[1] + 1, s[0] / 2]), stack)

    return fun, floats(2, size)


def tied_head(rows, width):
    return lambda x, w: x @ w.T, floats(rows, width), floats(width, width)


def decoder(batch, length):
    def fun(x):
        def step(i, state):
            k, v = (cache.at[:, i].set(state[0]) for cache in state[1:])
            mask = (jnp.arange(length) <= i)[None, None, None]
            return jax.nn.dot_product_attention(state[0][:, None], k, v, mask=mask)[:, 0], k, v

        return lax.fori_loop(0, length, step, (x, *[jnp.zeros((batch, length, *x.shape[1:]))] * 2))[0]

    return fun, floats(batch, 8, 64)


def vmapped_cond(rows, width):
    def one(p, x, w):
        return lax.cond(p, lambda: x @ w, lambda: -x)

    return jax.vmap(one, (0, 0, None)), flags(rows), floats(rows, width), floats(width, width)


def last_row(rows, width):
    return lambda x, w: layers(x, w)[-1], floats(rows, width), floats(width, width)


def smallest(rows, length):
    return lambda x: jnp.argsort(x)[:, :4], floats(rows, length)


def iteration(rows, width):
    return lambda x, w: lax.fori_loop(0, 1000, lambda _, x: layers(x, w), x), floats(rows, width), floats(width, width)


def uneven_loop(rows, width):
    def one(x, w):
        return lax.while_loop(lambda x: x[0] > 0, lambda x: layers(x, w), x)

    return jax.vmap(one, (0, None)), floats(rows, width), floats(width, width)


def escape_times(points):
    """The test is a large part of each trip."""

    def one(point):
        return lax.while_loop(lambda z: jnp.abs(z) < 2, lambda z: z * z + point, point)

    return jax.vmap(one), jax.ShapeDtypeStruct((points,), jnp.complex64)


def swaps(rows):
    def fun(x):
        return lax.fori_loop(0, 100, lambda i, x: x.at[i].set(x[7 * i]).at[7 * i].set(x[i]), x)

    return fun, floats(rows, 16)


def cross_attention(width):
    def fun(x, memory, stack):
        def token(_, x):
            return lax.scan(lambda x, w: (jnp.tanh(x + x @ layers(memory, w)), None), x, stack)[0]

        return lax.fori_loop(0, 8, token, x)

    return fun, floats(8, width), floats(width, width), floats(4, width, width)


def masked_training(rows, width):
    def loss(w, x, mask):
        return (layers(x, w).sum(1) * mask).sum()

    return jax.grad(loss), floats(width, width), floats(rows, width), flags(rows)


def one_hot_lookup(rows, words):
    return lambda ids, table: jax.nn.one_hot(ids, words) @ table, floats(rows, dtype=jnp.int32), floats(words, 512)


def attend(x, w, shown):
    return x + jax.nn.softmax(jnp.where(shown, (x @ w) @ x.mT, -1e30)) @ x


def banded(batch, length):
    def fun(x, w):
        return attend(x, w, jnp.abs(jnp.arange(length)[:, None] - jnp.arange(length)) < length // 16)

    return fun, floats(batch, length, 64), floats(64, 64)


def padded_batch(batch, length, width, depth=64):
    def fun(x, w, shown):
        return jnp.einsum("bs,bsd->bd", shown.astype(x.dtype), attend(layers(x, w, depth), w, shown[:, None]))

    return fun, floats(batch, length, width), floats(width, width), flags(batch, length)


def sampler(length, width):
    def fun(x, w):
        def step(i, x):
            return x.at[:, i].set(attend(layers(x, w), w, jnp.tri(length, dtype=bool))[:, i - 1])

        return lax.fori_loop(1, length, step, x)

    return fun, floats(1, length, width), floats(width, width)
