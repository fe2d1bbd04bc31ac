"""Random chains of work on an array of three axes, of which random parts are read."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax


def fixed(*shape):
    return np.cos(np.arange(np.prod(shape), dtype=np.float32) ** 2).reshape(shape)


def _along(axis, value, default):
    return [value if i == axis else default for i in range(3)]


def _product(x, axis, k):
    size = x.shape[axis]
    return jnp.moveaxis(jnp.tanh(jnp.tensordot(x, fixed(size, size + k % 2) / size**0.5, (axis, 0))), -1, axis)


def _convolution(x, axis, k):
    options = {"lhs_dilation": (1 + k // 4, 1), "rhs_dilation": (1 + k % 2, 1)}
    kernel, padding = fixed(1, 1, 3, 2).astype(x.dtype) / 2, [(2, 2), (k % 2, 1)]
    image = jnp.moveaxis(x, axis, 1)[:, None]
    return jnp.moveaxis(lax.conv_general_dilated(image, kernel, (1 + k // 2 % 2, 1), padding, **options)[:, 0], 1, axis)


def _flat(x, axis, k):
    rows = x.reshape(-1, x.shape[2]) if k % 2 else x.reshape(x.shape[0], -1)
    return jnp.sin(rows @ fixed(rows.shape[1], rows.shape[1]) / 4).reshape(x.shape)


def _scanned(x, axis, k):
    def step(state, row):
        new = jnp.sin(state + row)
        return new, new if k % 2 else state * row

    rows = jnp.moveaxis(x, axis, 0)
    return jnp.moveaxis(lax.scan(step, rows[0], rows, reverse=k > 2)[1], 0, axis)


def _scaled(x, axis, k):
    offset = (k - 2) * (x.shape[axis] > 3)
    matrix = jnp.diag(fixed(x.shape[axis] - abs(offset)) + x[0, 0, 0], offset)
    return jnp.moveaxis(jnp.tensordot(x, matrix, (axis, k % 2)), -1, axis)


# Each takes an axis and a number from 0 to 5.
WORK = {
    "product": _product,
    "convolution": _convolution,
    "flat": _flat,
    "scan": _scanned,
    "scaled": _scaled,
    "residual": lambda x, axis, k: x + jnp.sin(jnp.roll(x, k - 2, axis)),
    "softmax": lambda x, axis, k: jax.nn.softmax(x, axis) * x.shape[axis] / 2,
    "pad": lambda x, axis, k: lax.pad(x, x.dtype.type(k % 2), _along(axis, (k, 2, k // 4), (0, 0, 0))),
    "concatenate": lambda x, axis, k: jnp.concatenate([jnp.cos(x), lax.slice_in_dim(x, 0, 1, axis=axis), -x], axis),
    "reverse": lambda x, axis, k: jnp.flip(x, axis),
    "transpose": lambda x, axis, k: jnp.moveaxis(x, axis, k % 3),
    "pool": lambda x, axis, k: lax.reduce_window(
        x, 0.0, lax.add, _along(axis, 3, 1), _along(axis, 1 + k % 2, 1), "SAME"
    ),
    "sort": lambda x, axis, k: jnp.sort(x, axis, descending=k > 2),
    "table": lambda x, axis, k: x * jnp.sin(lax.broadcasted_iota(x.dtype, x.shape, axis) + k),
    "cond": lambda x, axis, k: lax.cond(k > 2 + jnp.zeros((), int), jnp.sin, lambda x: jnp.cos(x.cumsum(axis)), x),
    "window": lambda x, axis, k: lax.slice_in_dim(x, x.shape[axis] // 4, None, 1 + k % 2, axis),
}


def _paired(x, axis, k, n):
    rows = jnp.moveaxis(x, axis, 0)
    return rows[jnp.arange(len(rows)), (jnp.arange(len(rows)) * k + n) % (rows.shape[1] + 1)]


# `n` is known only at run time, and may be out of range.
READERS = {
    "first": lambda x, axis, k, n: lax.slice_in_dim(x, 0, min(1 + k, x.shape[axis]), axis=axis),
    "last": lambda x, axis, k, n: lax.index_in_dim(x, -1, axis),
    "strided": lambda x, axis, k, n: lax.slice_in_dim(x, k % x.shape[axis], None, 3 + k, axis),
    "window": lambda x, axis, k, n: lax.dynamic_slice_in_dim(x, n * k, min(1 + k % 3, x.shape[axis]), axis),
    "rows": lambda x, axis, k, n: jnp.take(
        x, n * jnp.arange(-1, 2) * k, axis, mode=["clip", "fill"][k % 2], fill_value=1
    ),
    "flat_rows": lambda x, axis, k, n: x.reshape(-1, x.shape[2])[jnp.stack([n * k, n + 7])],
    "paired": _paired,
    "diagonal": lambda x, axis, k, n: jnp.diagonal(x, k - 2, axis, (axis + 1) % 3),
    "trace": lambda x, axis, k, n: jnp.trace(x, k - 2, axis, (axis + 2) % 3),
}


def _steps(table, most):
    return st.lists(
        st.tuples(st.sampled_from(list(table)), st.integers(0, 2), st.integers(0, 5)), min_size=1, max_size=most
    )


statements = st.tuples(st.just("parts"), _steps(WORK, 4), _steps(READERS, 2))


def run(vector, n, work, readers):
    """A vector like the one given, which depends on every element that is read and on its position."""
    x = jnp.sin(jnp.resize(vector, (3, 13, 8)) + 3 * fixed(3, 13, 8))
    for name, axis, k in work:
        x = WORK[name](x, axis, k)
    read = jnp.concatenate([READERS[name](x, axis, k, n).ravel() for name, axis, k in readers])
    return jnp.sin(read @ fixed(len(read), len(vector)) / max(len(read), 1) ** 0.5)
