"""Run the passes on a traced call as lowering would, and keep all that they say."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.analysis.devices import device_count
from jaxpasses.context import Context, Remark, without_repeats
from jaxpasses.pipeline import Pipeline, Watcher
from jaxpasses.report.compiling import Compiler
from jaxpasses.report.findings import Snapshot
from jaxpasses.report.forgone import forgone
from jaxpasses.report.views import Report
from jaxpasses.shapes.dynamic import ERASE_SHAPES

# A dynamic function's padded program, the remark on this call, and those on its compilations.
Dynamic = tuple[ir.Jaxpr | None, Remark, list[Remark]]


def report_on(
    traced: jax.stages.Traced, name: str, platform: str, arguments: Any, dynamic: Dynamic | None = None
) -> tuple[Report, Callable[[], Compiler]]:
    """The report, and what gives a compiler for its programs."""
    padded, remarks, compilations = (dynamic[0], [dynamic[1]], dynamic[2]) if dynamic else (None, [], [])
    jaxpr, pipeline = ir.open_deferred_call(traced.jaxpr)
    is_optimized = pipeline is not None
    if not isinstance(pipeline, Pipeline):
        pipeline = Pipeline.create(None, strict=False, verify=False)
    context = Context(platform, device_count(jaxpr, (arguments, pipeline.shardings)), differentiable=False)
    steps = [Snapshot(ERASE_SHAPES, padded)] if padded else []
    before, start = ir.absorb_deferred_calls(jaxpr, lambda _: True), time.perf_counter()
    rewritten = _rewrite(padded or jaxpr, pipeline, context, lambda *step: steps.append(Snapshot(*step)))
    after, seconds = rewritten or padded or before, time.perf_counter() - start
    if platform != "cpu":
        context.remarks += forgone(padded or jaxpr, pipeline, context)
    report = Report(
        remarks + without_repeats(context.remarks),
        before,
        after,
        platform,
        name=name,
        is_optimized=is_optimized,
        steps=[] if after is before else steps,
        compilations=compilations,
        _changed_by=list(dict.fromkeys(step.pass_name for step in steps)),
        _held_up=context._held_up,
        _seconds_of_passes=seconds,
        _inside_derivative=None if is_optimized else ir.first_interpreted(jaxpr),
    )
    return report, functools.cache(lambda: Compiler(traced, platform, context.device_count))


def _rewrite(jaxpr: ir.Jaxpr, pipeline: Pipeline, context: Context, watch: Watcher) -> ir.Jaxpr | None:
    """What lowering would make of `jaxpr` and of the optimized functions that it calls, if that is anything new."""
    jaxpr = ir.absorb_deferred_calls(jaxpr, pipeline.absorbs)
    outer = pipeline.run(jaxpr, dataclasses.replace(context, strict=pipeline.keeps_nans), watch)
    whole = ir.replace_deferred_calls(outer, lambda body, own: _rewrite(body, own, context, lambda *_: None))
    if whole is not outer:
        watch("nested optimize", whole)
    return None if whole is jaxpr else whole
