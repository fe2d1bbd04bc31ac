"""Measure a platform's constants, and compare the cost model with measured times, one kind of operation a row.

    python scripts/calibrate.py

It prints the constants as they are written in `jaxpasses/targets/target.py`.
"""

import time

import jax
import jax.numpy as jnp
from jax import lax
from measuring import rates

from jaxpasses import ir, targets

KEY = jax.random.key(0)


def indices(x):
    return (jnp.abs(x.ravel()) * 1e4).astype(jnp.int32) % x.size


def repeated(fun):
    return lambda x: fun(fun(fun(fun(x))))


OPERATIONS = {
    "multiply-add": repeated(repeated(lambda x: x * 0.9 + 0.1)),
    "tanh": repeated(jnp.tanh),
    "log": repeated(lambda x: jnp.log(x * x + 2)),
    "sin": repeated(jnp.sin),
    "pow": repeated(lambda x: (x * x + 1) ** -0.3),
    "integer division": lambda x: ((x * 999).astype(jnp.int32) // (indices(x).reshape(x.shape) + 1)).astype(x.dtype),
    "exp": repeated(lambda x: jnp.exp(-x * x)),
    "division": repeated(lambda x: 1 / (x * x + 1)),
    "log1p": repeated(lambda x: jnp.log1p(x * x + 1)),
    "igamma": lambda x: lax.igamma(2.5, x * x + 1),
    "transpose": lambda x: x.T,
    "top_k": lambda x: x + lax.top_k(x, 8)[0].sum(1, keepdims=True) / 1e3,
    "matmul": lambda x: x @ x / len(x),
    "row sums": lambda x: x - x.sum(1, keepdims=True) / len(x),
    "argmax": lambda x: x + x.argmax(1, keepdims=True),
    "cumsum": lambda x: x.ravel().cumsum().reshape(x.shape) / x.size,
    "sort": lambda x: jnp.sort(jnp.sin(x * 99), 1),
    "gather": lambda x: x.ravel()[indices(x)].reshape(x.shape),
    "scatter": lambda x: x.ravel().at[indices(x)].add(1e-3).reshape(x.shape),
    "random bits": lambda x: jax.random.uniform(jax.random.fold_in(KEY, indices(x)[0]), x.shape),
    "cholesky": lambda x: jnp.linalg.cholesky(x / 1e3 + jnp.eye(len(x))),
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.negative, jnp.abs, x) * 0.9 + 0.1,
}


def measure(fun, x, trips):
    loop = jax.jit(lambda x: lax.fori_loop(0, trips, lambda _, x: fun(x), x))
    times = []
    for _ in range(4):
        start = time.perf_counter()
        loop(x).block_until_ready()
        times.append((time.perf_counter() - start) / trips)
    return min(times)


def main():
    machine = targets.for_platform(jax.default_backend())
    print(f"Measured on {jax.devices()[0].device_kind}:\n{rates.as_code(rates.measure())}")
    print(f"In use:\n{rates.as_code(machine)}\n")
    sizes = {16: 2000, 128: 100, 1024: 3}
    print(f"{'measured / predicted':20}", *(f"{f'{n} x {n}':>22}" for n in sizes))
    for name, fun in OPERATIONS.items():
        cells = []
        for n, trips in sizes.items():
            x = jax.random.normal(KEY, (n, n))
            times = (
                measure(fun, x, trips),
                machine.timing(ir.flatten(jax.make_jaxpr(fun)(x), differentiable=False)).of_body,
            )
            cells.append(" / ".join(map(targets.format_seconds, times)))
        print(f"{name:20}", *(f"{cell:>22}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
