"""Time `optimize` beside `jax.jit`, and print Markdown tables.

    pip install -e ".[benchmark]"
    python scripts/benchmark.py [branches | grouping | lanes | decode | neutral | shares | WORKLOAD ...]

Run it on a quiet machine. It exits with 1 if a result differs from jit's.
"""

import argparse
import functools
import statistics
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import workloads

from jaxpasses import optimize

SHARES = (0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9, 1)


def seconds(run, *args):
    start = time.perf_counter()
    jax.block_until_ready(run(*args))
    return time.perf_counter() - start


def interleave(runs, args, budget):
    """The times of each of `runs`, taken in turns so that a slow moment hits them all."""
    rounds, deadline = [], time.perf_counter() + budget
    while len(rounds) < 3 or time.perf_counter() < deadline:
        rounds.append([seconds(run, *args) for run in runs])
    return np.transpose(rounds)


def agree(got, want):
    def close(a, b):
        inexact = jnp.issubdtype(b.dtype, jnp.inexact)
        a, b, share = np.float64(a), np.float64(b), 0.03 if b.dtype == jnp.bfloat16 else 1e-3
        return np.allclose(a, b, rtol=0, atol=inexact * share * np.abs(b).max(initial=0))

    return all(jax.tree.leaves(jax.tree.map(close, got, want)))


class Measurement(NamedTuple):
    """Each field but `agree` holds jit's figure and then optimize's. Memory is in MB."""

    times: np.ndarray
    compile_times: list[float]
    scratch_memory: list[float]
    total_memory: list[float]
    agree: bool


def measure(work, budget, **options):
    runs, results, compile_times, scratch, total = [], [], [], [], []
    for decorate in (jax.jit, functools.partial(optimize, **options)):
        # A new function each time, so that neither finds the other's trace in JAX's cache.
        fun, start = decorate(functools.partial(work.fun), **work.options), time.perf_counter()
        memory = fun.lower(*work.args).compile().memory_analysis()
        compile_times.append(time.perf_counter() - start)
        scratch.append(memory.temp_size_in_bytes / 2**20)
        total.append(scratch[-1] + (memory.argument_size_in_bytes + memory.output_size_in_bytes) / 2**20)
        runs.append(work.drive(fun))
        results.append(runs[-1](*work.args))
    same = not work.comparable or agree(*results[::-1])
    return Measurement(interleave(runs, work.args, budget), compile_times, scratch, total, same)


def speed_up(times):
    return statistics.median(times[0] / times[1])


def bandwidth_share(work, times, budget):
    """Each token reads every weight once, except the table of positions."""
    weights = (
        sum(x.nbytes for x in jax.tree.leaves(work.args[0])) - work.args[0]["transformer"]["wpe"]["embedding"].nbytes
    )
    matrix = jnp.ones((weights // 4 // 1024, 1024))
    readers = [jax.jit(jnp.sum), jax.jit(lambda matrix: matrix @ matrix[0])]
    limit = interleave(readers, (matrix,), budget).min()
    token = times[1].min() / (workloads.GPT2_LENGTH - workloads.GPT2_PROMPT)
    return (
        f"distilgpt2 takes {token * 1e3:.1f} ms per token. Reading its {weights / 1e6:.0f} MB of weights takes"
        f" {limit * 1e3:.1f} ms at {weights / limit / 1e9:.0f} GB/s, so it runs at {limit / token:.0%} of that limit."
    )


def main():
    builders = {build.__name__: (group, build) for group, members in workloads.GROUPS.items() for build in members}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wanted", nargs="*", help="groups or workloads; the default is all")
    parser.add_argument("--seconds", type=float, default=2, help="the least time to measure each row")
    options = parser.parse_args()
    if unknown := set(options.wanted) - {*builders, *workloads.GROUPS, "shares"}:
        parser.error(f"no such group or workload: {', '.join(sorted(unknown))}")

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print(
        "| Program | jit | Speed-up | Compile, jit / optimize | Scratch memory, jit / optimize |\n|---|--:|--:|--:|--:|"
    )
    notes, wrong = [], []
    for name, (group, build) in builders.items():
        if options.wanted and not {name, group} & set(options.wanted):
            continue
        work = build()
        times, compiles, memory, _, right = measure(work, options.seconds)
        cells = f"{np.median(times[0]) * 1e3:.1f} ms", f"{speed_up(times):.2f}x"
        print(
            f"| `{name}` | {' | '.join(cells)} |",
            "{:.1f} / {:.1f} s | {:.1f} / {:.1f} MB |".format(*compiles, *memory),
            flush=True,
        )
        wrong += [name] * (not right)
        notes += [bandwidth_share(work, times, options.seconds)] if build is workloads.distilgpt2 else []
    print("", *notes, sep="\n")

    if not options.wanted or {"shares", "lanes"} & set(options.wanted):
        results = [measure(workloads.flagged_lanes(share), options.seconds) for share in SHARES]
        print("\n| Flagged lanes |", *(f"{share:.0%} |" for share in SHARES))
        print("|---|" + "--:|" * len(SHARES))
        print("| Speed-up |", *(f"{speed_up(times):.2f}x |" for times, *_ in results))
        wrong += [f"{share:.0%} flagged" for share, (*_, right) in zip(SHARES, results) if not right]
    if wrong:
        sys.exit(f"results differ from jit's: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
