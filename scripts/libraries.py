"""Run programs from real libraries through `optimize(verify=True)`, and print a Markdown table.

    pip install -e ".[libraries]" && pip install --no-deps keras-hub==0.32.0
    python scripts/libraries.py [PROGRAM ...]

Run it on a quiet machine. It exits with 1 if a program fails, differs from jit, runs under 0.95x jit's speed,
or needs over 1.2x its memory without a remark that says so.
"""

import argparse
import sys
import traceback

import jax
from benchmark import measure, speed_up
from library_programs import PROGRAMS

from jaxpasses import explain

LEAST_SPEED, MOST_MEMORY = 0.95, 1.2


def check(name, seconds):
    """Print the program's row, and return what is wrong with it."""
    work = PROGRAMS[name]()
    # The first trace fills the caches of the program's inner functions, which would favour whoever came second.
    jax.eval_shape(work.fun, *work.args)
    found = measure(work, seconds, verify=True)
    speed, memory = speed_up(found.times), found.total_memory[1] / found.total_memory[0]
    plain, ours = found.compile_times
    print(f"| `{name}` | {speed:.2f}x | {memory:.2f}x | {plain:.1f} / {ours:.1f} s |", flush=True)
    is_hungry = memory > MOST_MEMORY and not any(
        "more memory" in r.message for r in explain(work.fun)(*work.args).remarks
    )
    faults = {"differs": not found.agree, "is slower": speed < LEAST_SPEED, "needs more memory": is_hungry}
    return [f"{name} {fault}" for fault, holds in faults.items() if holds]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wanted", nargs="*", help="programs; the default is all")
    parser.add_argument("--seconds", type=float, default=1, help="the least time to measure each row")
    options = parser.parse_args()
    if unknown := set(options.wanted) - PROGRAMS.keys():
        parser.error(f"no such program: {', '.join(sorted(unknown))}")

    print("| Program | Speed-up | Memory | Compile, jit / optimize |\n|---|--:|--:|--:|")
    faults = []
    for name in options.wanted or PROGRAMS:
        try:
            faults += check(name, options.seconds)
        except Exception:
            traceback.print_exc(limit=-3)
            faults.append(f"{name} failed")
    sys.exit("; ".join(faults) or None)


if __name__ == "__main__":
    main()
