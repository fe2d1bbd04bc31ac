"""Time the passes on programs of growing size, and print a Markdown table.

    python scripts/scaling.py [--sizes 1000 10000 100000] [--rounds 1] [--memory] [PROGRAM ...]

Each step in size is tenfold by default. It exits with 1 if a step takes over 1.3 times its share.
"""

import argparse
import sys
import time
import tracemalloc

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import Context, ir
from jaxpasses.pipeline import Pipeline

ALLOWANCE = 1.3
X, W = jax.ShapeDtypeStruct((64, 128), jnp.float32), jax.ShapeDtypeStruct((128, 128), jnp.float32)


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
    "selected_writes": chain(lambda i, n, level, x, w: jnp.where(x[:, :1] > 0, x.at[:, level + i].set(1), x)),
    "decoder_layers": decoder,
}


def traced(fun, equations):
    """The program with about that many equations."""

    def trace(steps):
        return jax.make_jaxpr(lambda *args: fun(steps, *args))(0, X, W)

    per_step = sum(map(ir.code_size, trace(20).eqns)) / 20
    return trace(max(2, round(equations / per_step)))


def cost(jaxpr, of_memory):
    """Seconds of processor time, or the peak in MB."""
    if of_memory:
        tracemalloc.start()
    start = time.process_time()
    Pipeline.create(None, strict=False, verify=False).run(jaxpr, Context("cpu", differentiable=False))
    seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    return peak if of_memory else seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wanted", nargs="*", help="programs; the default is all")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1000, 10_000, 100_000], help="numbers of equations")
    parser.add_argument("--rounds", type=int, default=1, help="measure each size this often, and keep the least")
    parser.add_argument("--memory", action="store_true", help="measure Python's peak memory in the place of time")
    options = parser.parse_args()
    if unknown := set(options.wanted) - PROGRAMS.keys():
        parser.error(f"no such program: {', '.join(sorted(unknown))}")

    sizes, unit, steep = options.sizes, "MB" if options.memory else "s", []
    print("| Equations |", *(f"{size:,} |" for size in sizes), "Steepest step |")
    print("|---|" + "--:|" * (len(sizes) + 1))
    for name in options.wanted or PROGRAMS:
        cost(traced(PROGRAMS[name], 100), False)  # fills JAX's caches
        rounds = [[cost(traced(PROGRAMS[name], size), options.memory) for size in sizes] for _ in range(options.rounds)]
        costs = list(map(min, zip(*rounds)))
        steps = [(b / a, m / n) for a, b, n, m in zip(costs, costs[1:], sizes, sizes[1:])]
        print(
            f"| `{name}` |", *(f"{c:.2f} {unit} |" for c in costs), f"{max(steps, default=[1])[0]:.1f}x |", flush=True
        )
        steep += [name] * any(growth > ALLOWANCE * share for growth, share in steps)
    if steep:
        sys.exit(f"grew faster than the program: {', '.join(steep)}")


if __name__ == "__main__":
    main()
