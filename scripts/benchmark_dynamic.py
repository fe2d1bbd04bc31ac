"""Feed 40 sizes to `jax.jit` and to `optimize(dynamic=...)`, and print a Markdown table.

pip install -e ".[benchmark]"
python scripts/benchmark_dynamic.py
"""

import functools
import statistics
import sys
import time
import timeit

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


def speed(runs, params, inputs):
    return statistics.median(serve(runs[0], params, inputs)[0] / serve(runs[1], params, inputs)[0] for _ in range(9))


def seconds_a_call(fun, *args):
    jax.block_until_ready(fun(*args))
    return statistics.median(timeit.repeat(lambda: jax.block_until_ready(fun(*args)), number=1, repeat=2000))


def dispatch():
    """What Python adds to a call that computes next to nothing."""

    def fun(params, x):
        return x * params[0]

    print("\n| Parameter arrays | jit | Padded | Frequent |\n|---|--:|--:|--:|")
    for count in (1, 500):
        args = jax.device_put([np.ones(4, np.float32)] * count), np.ones((37, 4), np.float32)
        padded, frequent = (optimize(fun, dynamic={"x": "n, _"}, buckets=buckets) for buckets in ([64], None))
        while frequent.describe(args, {})[0] is not None:
            frequent(*args)
        times = [f"{1e3 * seconds_a_call(run, *args):.3f} ms" for run in (jax.jit(fun), padded, frequent)]
        print(f"| {count} | {' | '.join(times)} |")


def main():
    compiled = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, _, **__: compiled.append("backend" in event))
    print("| Program | Compilations, jit / optimize | First pass, jit / optimize | Warm | Steady |")
    print("|---|--:|--:|--:|--:|")
    for build in (self_attention, batch_norm_gradient):
        (fun, params), cold = build(), []
        inputs = [RNG.normal(size=(n, 128)).astype(np.float32) for n in SIZES]
        # jit goes second, and gains from the traces that are then cached.
        runs = jax.jit(fun), optimize(fun, dynamic={"x": "n, _"})
        for run in runs[::-1]:
            compiled.clear()
            cold.append((*serve(run, params, inputs), sum(compiled)))
        (ours, got, count), (plain, want, plain_count) = cold
        warm, deadline = speed(runs, params, inputs), time.perf_counter() + 6 * plain
        while time.perf_counter() < deadline:
            _, last = serve(runs[1], params, inputs)
        speeds = f"{warm:.2f}x | {speed(runs, params, inputs):.2f}x"
        print(f"| `{build.__name__}` | {plain_count} / {count} | {plain:.1f} / {ours:.1f} s | {speeds} |", flush=True)
        if not agree([got, last], [want, want]):
            sys.exit(f"{build.__name__} differs from jit")
    dispatch()


if __name__ == "__main__":
    main()
