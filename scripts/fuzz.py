"""Run the property test on many random programs, and count how many each pass changes.

    pip install -e ".[test]"
    python scripts/fuzz.py [--programs 10000] [--seed 0] [--workers 2]

A failure is shrunk, and printed as a `Case` that `cases.py` or `surroundings.py` in `tests/support` can check
again. It then exits with 1.
Interrupt it to get the counts so far.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import itertools
import os
import pathlib
import sys
import traceback
import warnings

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent / "tests" / "support"))

import cases
import hypothesis
import programs
import quick_compiles  # noqa: F401
import surroundings

from jaxpasses import passes

# Each batch is one of these in turn, and has a process of its own, since JAX keeps all that it compiles.
BATCHES = [
    (cases.pure(), 200),
    (cases.effectful, 300),
    (surroundings.drawn(), 300),
    (surroundings.spelling_examples(), 40),
    (cases.pure(around=cases.TRANSFORMED), 100),
    (cases.decoding, 25),
    (cases.partial, 150),
    (cases.looping(*programs.LOOPS), 100),
    (cases.masked, 100),
    (cases.attending, 30),
    (cases.repeating, 100),
    (cases.tiled, 100),
    (cases.pure(programs.shallow_programs), 400),
    (cases.pure(programs.shallow_programs, cases.TRANSFORMED), 250),
    (cases.pure(programs.shallow_programs, cases.BATCHED, is_dynamic=True), 60),
    (cases.pure(programs.dear_programs, [(), *cases.TRANSFORMED], is_forced=False), 150),
]


def run_batch(seed, shrink):
    """For each program, the passes that changed it; and the report of a failure, if there was one."""
    warnings.filterwarnings("error", "jaxpasses")
    strategy, count = BATCHES[seed % len(BATCHES)]
    changed = {}

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def check(case):
        changed[repr(case)] = (surroundings if isinstance(case, surroundings.Case) else cases).check(case)

    try:
        check()
    except Exception:
        return changed, f"seed {seed}:\n{traceback.format_exc(limit=-4)}"
    return changed, None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--programs", type=int, default=10_000, help="how many different programs to run, at least")
    parser.add_argument("--seed", type=int, default=0, help="the first batch's seed")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--shrink", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()

    changed, failures, seeds = {}, 0, itertools.count(options.seed)
    pool = concurrent.futures.ProcessPoolExecutor(options.workers, max_tasks_per_child=1)
    running = set()
    with contextlib.suppress(KeyboardInterrupt):
        while running or len(changed) < options.programs:
            while len(running) < options.workers and len(changed) < options.programs:
                running.add(pool.submit(run_batch, next(seeds), options.shrink))
            done, running = concurrent.futures.wait(running, return_when="FIRST_COMPLETED")
            for batch, failure in (future.result() for future in done):
                changed |= batch
                failures += bool(failure)
                print(failure or f"{len(changed)} programs", file=sys.stderr, flush=True)

    counts = collections.Counter(name for names in changed.values() for name in names)
    print(f"{len(changed):,} programs, {failures} failures\n\n| Pass | Programs changed |\n|---|--:|")
    for name in [*(type(one).__name__ for one in passes.DEFAULT), "OutlineSubgraphs", "EraseShapes"]:
        print(f"| `{name}` | {counts[name]:,} |")
    sys.stdout.flush()
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
