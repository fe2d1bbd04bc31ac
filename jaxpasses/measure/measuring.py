"""Run the two programs of a report on the user's arguments."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.measure import comparing, racing
from jaxpasses.optimize import unwrap
from jaxpasses.report import Measurement
from jaxpasses.report.compiling import Compiler
from jaxpasses.report.findings import Findings
from jaxpasses.shapes.dynamic import DynamicFunction
from jaxpasses.staging.calls import Parameters

_SECONDS = 1.0
_MOST_SECONDS = 30.0


def measure(
    found: Findings, compiler: Compiler, jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: Any
) -> Measurement:
    """`results` is the structure of what `jitted` returns, so that a difference can be named."""
    racing.refuse_effects(found.before, "measure=True", "Measure")
    form, _, leaves = Parameters(*unwrap(jitted)).flatten(args, kwargs)
    if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in leaves):
        raise ValueError("measure=True runs the function, so its arguments must be arrays and not only their shapes")
    # Moving the arguments to the device is no part of either program.
    leaves = jax.device_put(leaves, list(compiler.executable(found.before).input_shardings[0]))

    def runner(jaxpr: ir.Jaxpr) -> racing.Runner:
        executable = compiler.executable(jaxpr)
        return racing.runner(lambda own: executable(*own), leaves, compiler.donated)

    plain = runner(found.before)
    # A padded program is only as fast as the padding and the dispatch around it.
    is_dynamic = isinstance(jitted, DynamicFunction)
    ours = racing.runner(functools.partial(form.apply, jitted), leaves, compiler.donated)
    ours = ours if is_dynamic else runner(found.after)
    got, expected = (jax.tree.unflatten(results, jax.tree.leaves(run()[0])) for run in (ours, plain))
    difference = comparing.difference(got, expected)
    seconds, speed_up = racing.race(ours, plain, _SECONDS, time.perf_counter() + _MOST_SECONDS)
    if found.after is found.before and not is_dynamic:
        speed_up = 1.0
    jit_bytes, own_bytes = (compiler.figures(jaxpr).total_bytes or 0 for jaxpr in (found.before, found.after))
    return Measurement(seconds * speed_up, seconds, jit_bytes, own_bytes, difference)
