"""Time the passes on programs of growing size, and print a Markdown table.

    python scripts/scaling.py [--sizes 1000 10000 100000] [--rounds 1] [--memory] [PROGRAM ...]

Each step in size is tenfold by default. It exits with 1 if a step takes over 1.3 times its share.
"""

import argparse
import sys
import time
import tracemalloc

from workloads.scaling import PROGRAMS, UNROLLED, traced

from jaxpasses import Context
from jaxpasses.pipeline import Pipeline

ALLOWANCE = 1.3


def cost(jaxpr, of_memory):
    """Seconds of processor time, or the peak in MB."""
    if of_memory:
        tracemalloc.start()
    start = time.process_time()
    Pipeline.create(UNROLLED, strict=False, verify=False).run(jaxpr, Context("cpu", differentiable=False))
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
