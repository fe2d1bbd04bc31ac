"""Time random programs under `optimize` and under jit, and print the distribution of their speeds.

    python scripts/speed_fuzz.py [--programs 1000] [--seed 0] [--minutes 60] [KIND ...]

Only programs that a pass changes count, each with the data that suits it least. Run it on a quiet machine. A suspect
is timed again, and a slow program is shrunk and printed. It exits with 1 if one is under 0.9x, or 1% under 0.95x.
"""

import argparse
import concurrent.futures
import itertools
import statistics
import sys
import time
import warnings
from unittest import mock

import jax
import numpy as np
from measuring.timing import agree, interleave, seconds, speed_up
from workloads import random_operations, random_programs
from workloads.random_programs import SHARES_OF_FLAGS, Spec

from jaxpasses import optimize
from jaxpasses.pipeline import Pipeline

SHORTEST, LONGEST = 0.2e-3, 50e-3
NEVER_UNDER, RARELY_UNDER, SUSPECT = 0.9, 0.95, 0.97
GLANCE, CLOSE_LOOK, LOOKS = 0.015, 0.2, 5
BOUNDS = (0.9, 0.95, 1.05, 2, 10)
KINDS = random_programs.KINDS | random_operations.KINDS


def draw(rng, kinds):
    kind = kinds[rng.integers(len(kinds))]
    return KINDS[kind](rng) if kind in random_operations.KINDS else random_programs.draw(rng, kind)


def arguments(spec):
    """By the share of flags that are set."""
    if isinstance(spec, Spec):
        return {share: random_programs.arguments(spec, share) for share in SHARES_OF_FLAGS}
    return {1.0: random_operations.arguments(spec)}


def build(spec, decorate):
    return random_programs.build(spec, decorate) if isinstance(spec, Spec) else decorate(lambda *args: spec(*args))


def compile_both(spec, args):
    """jit's program and ours, or None if no pass changed it."""
    changed, lower = [], Pipeline.for_lowering

    def watched(self, jaxpr, *target):
        result = lower(self, jaxpr, *target)
        changed.append(result is not jaxpr)
        return result

    with mock.patch.object(Pipeline, "for_lowering", watched):
        ours = build(spec, optimize).lower(*args)
    if not any(changed):
        return None
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(lambda lowered: lowered.compile(), [build(spec, jax.jit).lower(*args), ours]))


def speed_on(programs, args):
    speed = speed_up(*interleave(programs, args, GLANCE))
    looks = []
    while speed < SUSPECT and len(looks) < LOOKS:
        # Where the buffers lie can change a time by a tenth, so each look takes new ones.
        looks.append(speed_up(*interleave(programs, [arg.copy() for arg in args], CLOSE_LOOK)))
        speed = statistics.median(looks)
    return speed


def measure(spec):
    """The speed on each share of flags, or None for a program that is unchanged, too short or too long."""
    with jax.enable_x64(spec.dtype == "float64"):
        data = arguments(spec)
        if (programs := compile_both(spec, data[1.0])) is None:
            return None
        times = [[seconds(program, *data[1.0]) for program in programs] for _ in range(2)]
        if not SHORTEST <= times[-1][0] <= LONGEST:
            return None
        if not isinstance(spec, Spec) and not agree(*(program(*data[1.0]) for program in programs)):
            sys.exit(f"the results differ: {spec}")
        return {share: speed_on(programs, args) for share, args in data.items()}


def shrink(spec):
    for candidate in random_programs.simpler(spec):
        speeds = measure(candidate)
        if speeds and min(speeds.values()) < RARELY_UNDER:
            return shrink(candidate)
    return spec


def print_distribution(worst, best):
    edges = [0, *BOUNDS, np.inf]
    labels = [f"under {BOUNDS[0]}x", *(f"{a}x to {b}x" for a, b in itertools.pairwise(BOUNDS)), f"over {BOUNDS[-1]}x"]
    print(f"JAX {jax.__version__}, {len(worst):,} programs, the slowest at {min(worst):.2f}x\n")
    print("| Data |", " | ".join(labels), "|\n|---|" + "--:|" * len(labels))
    for name, speeds in (("worst", worst), ("best", best)):
        print(f"| {name} |", " | ".join(map(str, np.histogram(speeds, edges)[0])), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kinds", nargs="*", help="the default is all")
    parser.add_argument("--programs", type=int, default=1000, help="how many changed programs to time")
    parser.add_argument("--minutes", type=float, default=60, help="stop after this long, with fewer programs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    if unknown := set(options.kinds) - KINDS.keys():
        parser.error(f"no such kind: {', '.join(sorted(unknown))}")

    warnings.filterwarnings("error", "jaxpasses")
    rng, deadline = np.random.default_rng(options.seed), time.monotonic() + 60 * options.minutes
    worst, best = [], []
    while len(worst) < options.programs and time.monotonic() < deadline:
        spec = draw(rng, options.kinds or list(KINDS))
        if (speeds := measure(spec)) is None:
            continue
        worst.append(min(speeds.values()))
        best.append(max(speeds.values()))
        if worst[-1] < RARELY_UNDER:
            by_share = ", ".join(f"{speed:.2f}x with {share:.0%} set" for share, speed in speeds.items())
            print(f"{by_share}: {spec}", file=sys.stderr, flush=True)
            if options.shrink and isinstance(spec, Spec):
                print(f"    shrunk: {shrink(spec)}", file=sys.stderr, flush=True)
    if not worst:
        sys.exit("no pass changed any program")
    print_distribution(worst, best)
    sys.exit(bool(min(worst) < NEVER_UNDER or np.mean(np.less(worst, RARELY_UNDER)) > 0.01))


if __name__ == "__main__":
    main()
