"""Feed 40 sizes to `jax.jit` and to `optimize(dynamic=...)`, and print a Markdown table.

pip install -e ".[benchmark]"
python scripts/benchmark_dynamic.py
"""

import functools
import statistics
import sys
import time

import flax.linen as nn
import jax
import numpy as np
from measuring.timing import agree
from workloads.benchmark import KEY

from jaxpasses import optimize

RNG = np.random.default_rng(1)
SIZES = RNG.choice(np.arange(5, 400), 40, replace=False)


def self_attention():
    model = nn.Sequential([nn.LayerNorm(), nn.MultiHeadDotProductAttention(4), nn.Dense(512), nn.gelu, nn.Dense(128)])
    return lambda params, x: model.apply(params, x).mean(0), model.init(KEY, np.ones((2, 128)))


def batch_norm_gradient():
    normalise = functools.partial(jax.nn.standardize, axis=0)
    model = nn.Sequential([nn.Dense(256, use_bias=False), normalise, nn.tanh, nn.Dense(256), nn.gelu, nn.Dense(128)])
    return jax.grad(lambda params, x: ((model.apply(params, x) - x) ** 2).mean()), model.init(KEY, np.ones((2, 128)))


def serve(fun, params, inputs):
    start = time.perf_counter()
    results = [jax.device_get(fun(params, x)) for x in inputs]
    return time.perf_counter() - start, results


def main():
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: compiled.append("backend" in event))
    print("| Program | Compilations, jit / optimize | First pass, jit / optimize | Warm speed |\n|---|--:|--:|--:|")
    for build in (self_attention, batch_norm_gradient):
        (fun, params), cold = build(), []
        inputs = [RNG.normal(size=(n, 128)).astype(np.float32) for n in SIZES]
        # jit goes second, and gains from the traces that are then cached.
        runs = jax.jit(fun), optimize(fun, dynamic={"x": "n, _"})
        for run in runs[::-1]:
            compiled.clear()
            cold.append((*serve(run, params, inputs), sum(compiled)))
        (ours, got, count), (plain, want, plain_count) = cold
        warm = statistics.median(
            serve(runs[0], params, inputs)[0] / serve(runs[1], params, inputs)[0] for _ in range(9)
        )
        print(
            f"| `{build.__name__}` | {plain_count} / {count} | {plain:.1f} / {ours:.1f} s | {warm:.2f}x |", flush=True
        )
        if not agree(got, want):
            sys.exit(f"{build.__name__} differs from jit")


if __name__ == "__main__":
    main()
