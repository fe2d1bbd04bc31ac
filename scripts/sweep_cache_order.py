"""Time a decoding loop with its cache in each order, to derive the rule of `TransposeKVCache`.

    python scripts/sweep_cache_order.py

Figures are speed-ups over "bshd" as users write it. The last column is what the pass chooses.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from measuring.timing import interleave

from jaxpasses import optimize, passes

ORDERS = ("bshd", "bhsd", "bhds")
# Batch, length, heads, head dimension.
SHAPES = ((1, 512, 12, 64), (1, 2048, 4, 128), (2, 512, 8, 64), (4, 512, 1, 64), (8, 512, 8, 64), (32, 128, 4, 32))


def decode(order, shape, tokens):
    def step(caches, x):
        position, token = x
        new = jnp.einsum(f"bshd->{order}", token[:, None])
        k, v = caches = [lax.dynamic_update_slice_in_dim(cache, new, position, order.index("s")) for cache in caches]
        scores = jnp.where(jnp.arange(shape[1]) <= position, jnp.einsum(f"bhd,{order}->bhs", token, k), -1e9)
        return caches, jnp.einsum(f"bhs,{order}->bhd", jax.nn.softmax(scores), v)

    empty = jnp.zeros([shape["bshd".index(axis)] for axis in order])
    return lax.scan(step, [empty, empty], (jnp.arange(len(tokens)), tokens))[1]


def main():
    print("| b, s, h, d |", *(f"{order} |" for order in ORDERS[1:]), "`TransposeKVCache` |\n|---|--:|--:|--:|")
    for shape in SHAPES:
        runs = [jax.jit(functools.partial(decode, order, shape)) for order in ORDERS]
        runs.append(optimize(functools.partial(decode, "bshd", shape), passes=[passes.TransposeKVCache()]))
        tokens = jax.random.normal(jax.random.key(0), (32, shape[0], *shape[2:]))
        jax.block_until_ready([run(tokens) for run in runs])
        times = interleave(runs, (tokens,), 1)
        print(f"| {', '.join(map(str, shape))} |", *(f"{np.median(times[0] / row):.1f}x |" for row in times[1:]))


if __name__ == "__main__":
    main()
