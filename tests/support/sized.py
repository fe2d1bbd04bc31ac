"""Functions of one array with a dynamic leading axis, which between them use every masking rule."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

KEY = jax.random.key(0)
TABLE = np.linspace(-1, 1, 3 * 40, dtype=np.float32).reshape(40, 3)
KERNEL = np.linspace(-1, 1, 3 * 3 * 2, dtype=np.float32).reshape(3, 3, 2)
INDICES = np.array([0, 2, -1, 6, 11, 40], np.int32)


def convolve(x, kernel=KERNEL, stride=1, padding="SAME", **options):
    numbers = ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(x[None], kernel, [stride], padding, dimension_numbers=numbers, **options)[0]


def pool(x, start, combine, padding="SAME"):
    return lax.reduce_window(x, start, combine, (3, 1), (2, 1), padding)


def gradient(fun):
    return jax.grad(lambda x: jnp.sin(fun(x)).sum())


@jax.custom_vjp
def steep(x):
    return x - x.mean(0)


steep.defvjp(lambda x: (steep(x), None), lambda _, g: (7 * g.cumsum(0),))


def halve_until_small(row):
    """It would never end on an infinity."""
    return lax.while_loop(lambda r: ~(jnp.abs(r).max() < 0.1), lambda r: r / 2, row)


REDUCING = {
    "sum": lambda x: (x.sum(0), x.sum(), x.prod(0), x.mean(0), x.var(0), jax.nn.logsumexp(x, 0)),
    "extremes": lambda x: (x.max(0), x.min(), (-abs(x)).max(), x.argmax(0), (abs(x) + 1).argmin(0)),
    "arg_of_infinities": lambda x: ((x - jnp.inf).argmax(0), (x + jnp.inf).argmin(0)),
    "booleans": lambda x: ((x > -9).all(0), (x > 9).any(0), (x > 0).sum(), (x > 9).max(0), (x > 0).argmax(0)),
    "integers": lambda x: [f((9 * x).astype(jnp.int8), 0) for f in (jnp.max, jnp.min, jnp.bitwise_and.reduce)],
    "narrow_floats": lambda x: (x.astype(jnp.bfloat16).max(0), x.astype(jnp.float8_e4m3fn).min(0)),
    "variadic": lambda x: lax.reduce((x, x), (0.0, 1.0), lambda a, b: (a[0] + b[0], a[1] * b[1]), [0]),
    "dots": lambda x: (x.T @ x, x @ x.T, jnp.einsum("ni,mi,mj->nj", x, x, x)),
    "attention": lambda x: jax.nn.softmax(jnp.where(jnp.tri(x.shape[0], dtype=bool), x @ x.T, -jnp.inf)) @ x,
    "cumulative": lambda x: [
        f(x, 0, reverse)
        for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)
        for reverse in (False, True)
    ],
    "sort": lambda x: (jnp.sort(x, 0), jnp.argsort(x.round(), 0, descending=True), jnp.sort(x), jnp.median(x, 0)),
    "sort_with_nan": lambda x: jnp.argsort(jnp.where(x > 0, jnp.nan, x), 0),
    "top_k": lambda x: (lax.top_k(x.T, 1), lax.top_k(x[:, 0], x.shape[0])),
    "top_k_of_the_lowest": lambda x: [lax.top_k(jnp.full_like(x.T, low), 1) for low in (-np.inf, -np.nan)],
    "sizes_as_values": lambda x: (x * x.shape[0], x / jnp.sqrt(x.size), x * (0.1 * x.shape[0]), x.shape[0] // 2),
    "solve_for_each_row": lambda x: jnp.linalg.solve(TABLE[:3] + np.eye(3, dtype="f"), x.T),
    "per_row_factorization": lambda x: jnp.linalg.svd(x[:, :, None] * x[:, None] + jnp.eye(3), compute_uv=False),
}
MOVING = {
    "reverse": lambda x: (x[::-1], jnp.flip(x), x[::-2]),
    "ends": lambda x: (x[0], x[-1], x[-2:], x[:2], x[:, 1:], x[jnp.asarray(x.shape[0] // 2)]),
    "middles": lambda x: (x[1:], x[:-1], x[1::3], x[: x.shape[0] // 2], x[x.shape[0] // 2 :], jnp.diff(x, axis=0)),
    "pad": lambda x: (jnp.pad(x, [(2, 1), (0, 1)], constant_values=7), lax.pad(x, 5.0, [(-1, 2, 2), (0, 0, 0)])),
    "pad_by_a_size": lambda x: jnp.pad(x, [(x.shape[0] % 3, -x.shape[0] % 4), (0, 0)]),
    "concatenate": lambda x: (
        jnp.concatenate([x, TABLE[:2], -x, x]),
        jnp.concatenate([TABLE[:1], x]),
        jnp.hstack([x, x]),
    ),
    "empty_slice": lambda x: jnp.concatenate([x[:, :0], x], 1),
    "split": lambda x: (jnp.split(jnp.concatenate([x, 2 * x]), 2), jnp.split(x, 3, 1), jnp.stack([x, -x], 1)),
    "roll": lambda x: (jnp.roll(x, 2, 0), jnp.roll(x, x.argmax(), 0)),
    "merge": lambda x: (x.ravel(), x.T.ravel(), (x @ x.T).ravel(), jnp.stack([x, -x]).reshape(-1, 3)),
    "unmerge": lambda x: (x.reshape(3, -1), x.ravel().reshape(-1, 3), lax.reshape(x, [x.size], [1, 0])),
    "tile": lambda x: (jnp.tile(x, (2, 2)), jnp.repeat(x, 2, 0), jnp.tile(x[0], x.shape[0])),
    "iota": lambda x: (jnp.arange(x.shape[0]), jnp.arange(1, 2 * x.shape[0], 3), jnp.eye(x.shape[0]), jnp.tril(x)),
    "weak_results": lambda x: (jnp.where(x > 0, 1.0, 0.0), jnp.full(x.shape, 2)),
    "gather": lambda x: [x.at[INDICES].get(mode=mode) for mode in ("clip", "fill", "promise_in_bounds")],
    "gather_by_rows": lambda x: (jnp.take_along_axis(x, x.argmax(1)[:, None], 1), x[jnp.argsort(x[:, 0])]),
    "embedding": lambda x: (jnp.asarray(TABLE)[jnp.arange(x.shape[0])], x[INDICES.astype(np.uint8) % 7]),
    "scatter": lambda x: [x.at[INDICES].add(TABLE[:6], mode=mode) for mode in ("clip", "drop")],
    "scatter_rows": lambda x: (jax.ops.segment_sum(x, x.argmax(1), 3), jax.ops.segment_max(x, x.argmin(1), 3)),
    "scatter_windows": lambda x: (x.at[1:].set(x[:-1]), x.at[:-1].mul(2), x.at[-1].set(0), x.at[::2].set(1)),
    "scatter_many_windows": lambda x: x.T.at[jnp.array([2, 0]), :-1].set(x.T[:2, 1:]),
    "dynamic_slice": lambda x: [
        lax.dynamic_slice(x, [x.argmax() + at, 0], [(x.shape[0] + 1) // 2, 2]) for at in (0, 99)
    ],
    "dynamic_update": lambda x: [lax.dynamic_update_slice(x, -x[::2], [x.argmax() * at, 0]) for at in (0, 1, 99)],
    "into_a_buffer": lambda x: lax.dynamic_update_slice(jnp.concatenate([TABLE, x]), x, [x.argmax(), 0]),
    "random": lambda x: (jax.random.bits(KEY, x.shape), jax.random.normal(KEY, (2, *x.shape[::-1]))),
    "random_keys": lambda x: (keys := jax.random.split(KEY, x.shape[0]), jax.vmap(jax.random.gamma)(keys, abs(x) + 1)),
}
SLIDING = {
    "convolution": lambda x: (convolve(x), convolve(x, stride=2), convolve(x, padding=[(3, 2)], rhs_dilation=[2])),
    "transposed_convolution": lambda x: convolve(x, padding=[(2, 1)], lhs_dilation=[2]),
    "convolution_over_a_batch": lambda x: lax.conv(x[:, None], KERNEL[:1, :1], [1], "SAME"),
    "convolution_gradients": lambda x: jax.grad(lambda *a: jnp.sin(convolve(*a)).sum(), (0, 1))(x, KERNEL),
    "kernel_gradient_beside_a_nan": lambda x: jax.grad(lambda k: convolve(x.at[-1].set(jnp.nan), k).sum())(KERNEL),
    "kernel_gradient_per_row": jax.vmap(
        lambda r: jax.grad(lambda k: jnp.sin(convolve(r * TABLE[:4], k)).sum())(KERNEL)
    ),
    "pooling": lambda x: (pool(x, -np.inf, lax.max), pool(x, 0.0, lax.add), pool(x, 1.0, lax.mul, [(2, 0), (0, 0)])),
    "pooling_gradients": lambda x: [
        gradient(lambda x, a=a: pool(x, *a))(x) for a in [(-np.inf, lax.max), (0.0, lax.add)]
    ],
    "pooling_tangents": lambda x: jax.jvp(lambda x: pool(x, np.inf, lax.min), [x], [x**2]),
}
NESTED = {
    "cond": lambda x: lax.cond(x[0, 0] > 0, lambda: x[::-1], lambda: x - x.mean(0)),
    "while": lambda x: lax.while_loop(lambda y: abs(y).sum() > 1, lambda y: y[::-1] / 2, x),
    "while_per_row": jax.vmap(halve_until_small),
    "fori_over_the_axis": lambda x: lax.fori_loop(0, x.shape[0], lambda i, total: total / 2 + x[i], x[0]),
    "scan_over_the_axis": lambda x: [lax.scan(lambda c, r: (c / 2 + r, c), x[0], x, reverse=r) for r in (False, True)],
    "scan_with_the_axis_inside": lambda x: lax.scan(lambda c, w: (c - c.mean() * w, c.max(0)), x, TABLE[:2]),
    "scan_gradient": gradient(lambda x: lax.scan(lambda c, r: (jnp.tanh(c + r), c), x[0], x)[1]),
    "remat": gradient(jax.checkpoint(lambda x: jnp.tanh(x - x.mean(0)))),
    "custom_derivatives": gradient(lambda x: steep(jax.nn.relu(x))),
    "slice_gradients": lambda x: [gradient(f)(x) for f in (lambda x: x[1:], lambda x: x[-1], lambda x: x[::-2])],
    "log_gradient": gradient(lambda x: jnp.log(abs(x)).mean(0) / jnp.linalg.norm(x, axis=0)),
    "callback": lambda x: jax.pure_callback(lambda a: np.asarray(a)[::-1] * len(a), x, x),
}
FUNCTIONS = REDUCING | MOVING | SLIDING | NESTED

# Steps from an array to one of the same shape, for random programs.
STEPS = {
    "centre": lambda x: x - x.mean(0),
    "softmax": lambda x: jax.nn.softmax(x, 0),
    "attend": lambda x: jax.nn.softmax(x @ x.T / 3) @ x,
    "log": lambda x: jnp.log(x * x + 0.5),
    "reverse": lambda x: x[::-1],
    "roll": lambda x: jnp.roll(x, 1, 0),
    "suffix_sums": lambda x: lax.cumsum(x, 0, reverse=True) / x.shape[0],
    "sort": lambda x: jnp.sort(x, 0),
    "shift": lambda x: jnp.concatenate([x, x[-1:]])[1:],
    "reflow": lambda x: x.T.reshape(x.shape),
    "noise": lambda x: x + jax.random.uniform(KEY, x.shape[::-1]).T,
    "convolve": lambda x: jnp.tanh(convolve(x, np.concatenate([KERNEL, KERNEL[..., :1]], 2))),
    "put": lambda x: x.at[INDICES].add(0.5, mode="drop"),
    "take": lambda x: x + x.at[INDICES].get(mode="clip").mean(0),
    "recur": lambda x: lax.scan(lambda c, r: (jnp.tanh(c + r),) * 2, x[0], x)[1],
    "branch": lambda x: lax.cond(jnp.asarray(x.shape[0]) % 2 == 0, lambda: x.max(0) - x, lambda: x),
}
