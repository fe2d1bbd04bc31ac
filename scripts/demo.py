"""Gradient accumulation with unmodified optax, under jit and under optimize."""

import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxpasses import explain, optimize

MICRO_STEPS = 8
optimizer = optax.MultiSteps(optax.contrib.muon(1e-2), MICRO_STEPS)


def loss(weights, x):
    hidden = x
    for weight in weights:
        hidden = jnp.tanh(hidden @ weight)
    return jnp.mean((hidden - x) ** 2)


def train(weights, batches):
    def step(carry, x):
        weights, state = carry
        updates, state = optimizer.update(jax.grad(loss)(weights, x), state, weights)
        return (optax.apply_updates(weights, updates), state), None

    return jax.lax.scan(step, (weights, optimizer.init(weights)), batches)[0][0]


def seconds(fun, args):
    start = time.perf_counter()
    jax.block_until_ready(fun(*args))
    return time.perf_counter() - start


def main():
    keys = jax.random.split(jax.random.key(0), 4)
    weights = [jax.random.normal(key, (512, 512)) / 23 for key in keys[1:]]
    args = weights, jax.random.normal(keys[0], (MICRO_STEPS, 32, 512))
    plain, fast = jax.jit(train), optimize(train)

    print(f"optax.MultiSteps runs Muon on each of {MICRO_STEPS} micro-steps and keeps one result.\n")
    print(explain(fast)(*args), end="\n\n")
    np.testing.assert_allclose(fast(*args), plain(*args), rtol=1e-3, atol=1e-5)
    print("The trained weights agree with jax.jit's.")

    rounds = [(seconds(plain, args), seconds(fast, args)) for _ in range(5)]
    slow, quick = (statistics.median(times) for times in zip(*rounds))
    print(f"jax.jit {slow * 1e3:.0f} ms, optimize {quick * 1e3:.0f} ms: {slow / quick:.1f}x on {jax.default_backend()}")


if __name__ == "__main__":
    main()
