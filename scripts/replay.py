"""Print a hash of the StableHLO that `optimize` gives for many programs, on a CPU, a GPU and a TPU. Nothing runs.

    pip install -e ".[test]"        # and ".[benchmark]" for --benchmark
    python scripts/replay.py > before.txt
    python scripts/replay.py | diff before.txt -

A refactoring shows that no hash changed. Both runs need the same releases of JAX and of Hypothesis.
"""

import argparse
import concurrent.futures
import functools
import hashlib
import itertools
import multiprocessing
import os
import pathlib
import sys
import warnings

TESTS = pathlib.Path(__file__).parent.parent / "tests"
sys.path[:0] = [str(TESTS / "support"), str(TESTS / "targets")]

import cases
import hypothesis
import programs
from test_decisions import DECISIONS
from workloads import benchmark

from jaxpasses import optimize

PLATFORMS = "cpu", "cuda", "tpu"
KINDS = {
    "plain": cases.pure(),
    "transformed": cases.pure(programs.shallow_programs, cases.TRANSFORMED),
    "priced": cases.pure(programs.dear_programs, [(), *cases.TRANSFORMED], is_forced=False),
    "parts": cases.partial,
    "loops": cases.looping(*programs.LOOPS),
    "masked": cases.masked,
    "attending": cases.attending,
    "decoding": cases.decoding,
}
BUILDERS = {build.__name__: build for members in benchmark.GROUPS.values() for build in members}


def line(name, optimized, args):
    traced = optimized.trace(*args)
    texts = (traced.lower(lowering_platforms=(platform,)).as_text() for platform in PLATFORMS)
    return " ".join([name, *(hashlib.sha256(text.encode()).hexdigest()[:12] for text in texts)])


def decision(name):
    fun, *args = DECISIONS[name][0]
    return [line(name, optimize(fun), args)]


def workload(name):
    work = BUILDERS[name]()
    return [line(name, optimize(work.fun, **work.options), work.args)]


def fuzzed(count, kind):
    drawn = []
    settings = hypothesis.settings(max_examples=count, database=None, phases=[hypothesis.Phase.generate])
    hypothesis.seed(0)(settings(hypothesis.given(KINDS[kind])(lambda case: drawn.append(case))))()
    lines = []
    for number, case in enumerate(drawn):
        fun, args = cases.as_written(case)
        lines.append(line(f"{kind}_{number}", optimize(fun, passes=case.passes, strict=case.strict), args))
    return lines


def run(job):
    warnings.filterwarnings("error", "jaxpasses")
    return job()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fuzzed", type=int, default=200, help="how many random programs to add")
    parser.add_argument("--benchmark", action="store_true", help="add the benchmark's programs")
    options = parser.parse_args()
    jobs = [functools.partial(fuzzed, options.fuzzed // len(KINDS), kind) for kind in KINDS if options.fuzzed]
    jobs += [functools.partial(decision, name) for name in DECISIONS]
    jobs += [functools.partial(workload, name) for name in BUILDERS if options.benchmark]
    with concurrent.futures.ProcessPoolExecutor(os.cpu_count(), multiprocessing.get_context("spawn")) as pool:
        print(*itertools.chain.from_iterable(pool.map(run, jobs)), sep="\n")


if __name__ == "__main__":
    main()
