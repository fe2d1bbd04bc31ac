"""Hold the cost model against the clock, on JAX's default device.

    python scripts/calibrate.py [rates] [operations] [spellings]

rates       measures the platform's constants, and prints them as `jaxpasses/targets/model/platforms.py` has them.
operations  times a function for each primitive of the census, in several shapes and dtypes, and prints where the model
            is off by more than 3x.
spellings   races each spelling against its original on its own examples, and says where the chooser picks wrongly.
"""

import argparse
import collections
import functools
import pathlib
import statistics
import sys
import time
import warnings

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent / "tests" / "support"))

import census
import jax
import jax.numpy as jnp
import numpy as np
from measuring import rates
from measuring.timing import seconds

from jaxpasses import explain, ir, optimize, passes, targets
from jaxpasses.passes.spellings.registry import SPELLINGS

TOLERANCE = 3
# The side of each operand, and how many such operands `vmap` stacks.
SHAPES = {"32 x 32": (32, None), "384 x 384": (384, None), "8192 x 4 x 4": (census.SIZE, 8192)}
DTYPES = "float32", "float64", "bfloat16"
# A choice is wrong if another is this many times as fast.
CLEARLY_FASTER = 1.3


def measured(jitted, args, patience=0.02):
    seconds(jitted, *args)
    times, end = [], time.perf_counter() + patience
    while len(times) < 2 or time.perf_counter() < end:
        times.append(seconds(jitted, *args))
    return statistics.median(times)


@functools.cache
def empty_call():
    return measured(jax.jit(jnp.negative), [jnp.ones(())], patience=0.5)


def predicted(jaxpr):
    target = targets.for_platform(jax.default_backend()).as_written()
    return empty_call() + target.timing(ir.flatten(jaxpr, differentiable=False)).of_body


def shortest_functions():
    """For each primitive, the function with the least other work. One with a while loop takes what its data says."""
    found = {}
    for one in census.functions().values():
        eqns = list(ir.walk(census.traced(one.fun, one.operands()) or jax.make_jaxpr(lambda: 0)()))
        if any(eqn.primitive.name == "while" for eqn in eqns):
            continue
        for eqn in eqns:
            found[eqn.primitive.name] = min(found.get(eqn.primitive.name, (np.inf,)), (len(eqns), one.name))
    return [census.functions()[name] for name in sorted({name for _, name in found.values()})]


def call_of(one, side, lanes, dtype):
    """A function and its arguments."""
    args = one.operands(size=side)
    if lanes:
        each = [one.operands(seed) for seed in range(64)]
        args = [jnp.concatenate([jnp.stack(same)] * (lanes // 64)) for same in zip(*each)]
    args = [jnp.asarray(x, dtype) if x.dtype == np.float32 else jax.device_put(x) for x in args]
    return jax.vmap(one.fun) if lanes else one.fun, args


def compare(one, side, lanes, dtype):
    """The measured and the predicted time, or None if the function does not take such operands."""
    if dtype != "float32" and not set("xv") & set(one.recipe):
        return None
    with jax.enable_x64(dtype == "float64"), warnings.catch_warnings(action="ignore"):
        fun, args = call_of(one, side, lanes, dtype)
        try:
            return measured(jax.jit(fun), args), predicted(jax.make_jaxpr(fun)(*args))
        except Exception:  # JAX refuses operands in many ways, some only as it compiles.
            return None


def show_operations():
    counts = collections.Counter()
    for one in shortest_functions():
        misses = []
        for shape, (side, lanes) in SHAPES.items():
            for dtype in DTYPES:
                if times := compare(one, side, lanes, dtype):
                    is_close = max(times) <= TOLERANCE * min(times)
                    counts[is_close] += 1
                    if not is_close:
                        misses.append(f"{dtype}[{shape}] {' / '.join(map(targets.format_seconds, times))}")
        if misses:
            print(f"{one.name}, measured / predicted: {'; '.join(misses)}", flush=True)
    print(f"{counts[True]} of {counts.total()} times are within {TOLERANCE}x: {counts[True] / counts.total():.0%}")


def show_spellings():
    for spelling in SPELLINGS:
        for example in spelling.examples:
            args = [jax.random.normal(jax.random.key(i), shape) for i, shape in enumerate(example.shapes)]
            forced = optimize(example.fun, passes=[passes.Respell(prefer=spelling.name)])
            chosen = optimize(example.fun, passes=[passes.Respell()])
            original, own, picked = (measured(one, args, 0.2) for one in (jax.jit(example.fun), forced, chosen))
            report = explain(forced)(*args)
            if report.after is report.before:
                print(f"{spelling.name} does not apply to {example.shapes} on this release")
                continue
            model = predicted(report.before) / predicted(report.after)
            verdict = "  WRONG CHOICE" if picked > CLEARLY_FASTER * min(original, own) else ""
            speed_ups = f"{original / own:.1f}x, predicted {model:.1f}x; the chooser gets {original / picked:.1f}x"
            print(f"{spelling.name} on {example.shapes}: {speed_ups}{verdict}", flush=True)


def show_rates():
    print(f"Measured on {jax.devices()[0].device_kind}:\n{rates.as_code(rates.measure())}")
    print(f"In use:\n{rates.as_code(targets.for_platform(jax.default_backend()))}")


PARTS = {"rates": show_rates, "operations": show_operations, "spellings": show_spellings}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="part", help=" or ".join(PARTS))
    wanted = parser.parse_args().parts or list(PARTS)
    if unknown := set(wanted) - PARTS.keys():
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    print("JAX", jax.__version__)
    for name in wanted:
        PARTS[name]()
