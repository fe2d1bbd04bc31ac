"""Run the two programs of a report on the user's arguments."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxpasses import ir, passes
from jaxpasses.measure import comparing, racing
from jaxpasses.measure.profiles import Profile
from jaxpasses.report import Measurement
from jaxpasses.report.compiling import Compiler
from jaxpasses.report.findings import Findings

_SECONDS = 1.0
_MOST_SECONDS = 30.0
# These passes leave a decision to run time.
_DECIDING = (
    passes.BlockAttention,
    passes.CompactLanes,
    passes.DeriveKVCache,
    passes.DropFinishedLanes,
    passes.ExitEarly,
    passes.FunctionalizeConds,
    passes.MergeConds,
    passes.SkipZeros,
    passes.TrimPadding,
    passes.WindowAttention,
)


def measure(
    found: Findings,
    compiler: Compiler,
    leaves: Sequence[Any],
    results: Any,
    padded: Callable[[list[Any]], Any] | None = None,
) -> Measurement:
    """Race the two programs, and profile both.

    Args:
        results: The structure of what the function returns, so that a difference can be named.
        padded: The call of a dynamic function, which is only as fast as the padding and the dispatch around it.
    """
    racing.refuse_effects(found.before, "measure=True", "Measure")
    if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in leaves):
        raise ValueError("measure=True runs the function, so its arguments must be arrays and not only their shapes")
    before = ir.Labelled(found.before)
    after = before if found.after is found.before else ir.Labelled(found.after)
    # Moving the arguments to the device is no part of either program.
    leaves = jax.device_put(list(leaves), list(compiler.executable(before.jaxpr).input_shardings[0]))

    def runner(program: ir.Labelled, leaves: Sequence[Any] = leaves) -> racing.Runner:
        executable = compiler.executable(program.jaxpr)
        return racing.runner(lambda own: executable(*own), leaves, compiler.donated)

    def profile(program: ir.Labelled, seconds: float) -> Profile | None:
        return Profile.of(program, compiler.executable(program.jaxpr), runner(program), seconds, found.platform)

    plain, ours = runner(before), racing.runner(padded, leaves, compiler.donated) if padded else runner(after)
    got, expected = (jax.tree.unflatten(results, jax.tree.leaves(run()[0])) for run in (ours, plain))
    difference = comparing.difference(got, expected)
    if difference and comparing.is_rounding(got, expected, runner(before, list(map(comparing.nudged, leaves)))()[0]):
        difference = ""
    is_same = after is before and not padded
    seconds, speed_up = racing.race(ours, plain, _SECONDS / (10 if is_same else 1), time.perf_counter() + _MOST_SECONDS)
    jit_seconds = seconds if is_same else seconds * speed_up

    under_jit = profile(before, jit_seconds)
    optimized = under_jit if is_same else None if padded else profile(after, seconds)
    names = {one.__name__ for one in _DECIDING}
    deciding = [remark for remark in found.remarks if remark.applied and remark.pass_name in names]
    paths = {remark: path for remark in deciding if optimized and (path := optimized.what_ran(remark))}
    jit_bytes, own_bytes = (compiler.figures(side.jaxpr).total_bytes or 0 for side in (before, after))
    return Measurement(
        jit_seconds,
        seconds,
        jit_bytes,
        own_bytes,
        difference,
        jit_compile_seconds=compiler.seconds[before.jaxpr],
        compile_seconds=compiler.seconds[after.jaxpr] + found._seconds_of_passes,
        jit_profile=under_jit.spent(jit_seconds) if under_jit else (),
        profile=optimized.spent(seconds) if optimized else (),
        paths=paths,
    )
