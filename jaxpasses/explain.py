"""Say what `optimize` does to a function."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.analysis.devices import device_count
from jaxpasses.context import Context, Remark, without_repeats
from jaxpasses.measure import measuring
from jaxpasses.optimize import unbind
from jaxpasses.pipeline import Pipeline, Watcher, name_of
from jaxpasses.report import Report, Snapshot
from jaxpasses.report.compiling import Compiler
from jaxpasses.report.forgone import forgone
from jaxpasses.shapes.dynamic import ERASE_SHAPES, DynamicFunction


def explain(
    fun: Callable[..., Any], *, platform: str | None = None, details: bool = False, measure: bool = False
) -> Callable[..., Report]:
    """Make a function that takes the arguments of `fun` and reports how it would be optimized.

    Args:
        fun: A plain, jitted or optimized function. An optimized one keeps its passes and options.
            Without `measure` it is traced and never run, so arguments may be `jax.ShapeDtypeStruct`s.
        platform: "cpu", "gpu" or "tpu", which need not be present. The default is JAX's backend.
        details: Also keep the jaxpr after each pass, and compile the program with and without the passes.
        measure: Also run both programs, compare their results, and time them. Donated arguments are copied.
    """
    if not callable(fun):
        raise TypeError(f"explain() needs a function, not {fun!r}")
    target = Context(jax.default_backend() if platform is None else platform).platform
    if platform is not None and target not in ("cpu", "gpu", "tpu", jax.default_backend()):
        raise ValueError(f"platform must be 'cpu', 'gpu' or 'tpu', not {platform!r}")
    if measure and target != jax.default_backend():
        raise ValueError(f"measure=True runs on {jax.default_backend()}, so it cannot time a program for {target}")

    def explained(*args: Any, **kwargs: Any) -> Report:
        jitted, args = unbind(fun, args)
        if not isinstance(jitted, jax.stages.Wrapped):
            jitted = jax.jit(functools.partial(jitted))  # A module may not be hashable.
        traced = jitted.trace(*args, **kwargs)
        padded, remarks, compilations = None, list[Remark](), list[Remark]()
        if isinstance(jitted, DynamicFunction):
            padded, this_call, compilations = jitted.describe(args, kwargs)
            remarks.append(this_call)
        jaxpr, pipeline = ir.open_deferred_call(traced.jaxpr)
        is_optimized = pipeline is not None
        if not isinstance(pipeline, Pipeline):
            pipeline = Pipeline.create(None, strict=False, verify=False)
        context = Context(target, device_count(jaxpr, (args, kwargs, pipeline.shardings)), differentiable=False)
        steps = [Snapshot(ERASE_SHAPES, padded)] if padded else []
        before = ir.absorb_deferred_calls(jaxpr, lambda _: True)
        rewritten = _rewrite(padded or jaxpr, pipeline, context, lambda *step: steps.append(Snapshot(*step)))
        after = rewritten or padded or before
        if target != "cpu":
            context.remarks += forgone(padded or jaxpr, pipeline, context)
        report = Report(
            remarks + without_repeats(context.remarks),
            before,
            after,
            target,
            name=name_of(fun),
            is_optimized=is_optimized,
            compilations=compilations,
            _changed_by=list(dict.fromkeys(step.pass_name for step in steps)),
            _held_up=context._held_up,
            _inside_derivative=None if is_optimized else ir.first_interpreted(jaxpr),
        )
        if not details and not measure:
            return report
        compiler = Compiler(traced, target, context.device_count)
        if measure:
            measured = measuring.measure(report, compiler, jitted, args, kwargs, jax.tree.structure(traced.out_info))
            report = dataclasses.replace(report, measured=measured)
        if details:
            plain, ours = compiler.figures(before), compiler.figures(after)
            steps = [] if after is before else steps
            report = dataclasses.replace(report, steps=steps, compiled_before=plain, compiled_after=ours)
        return report

    return explained


def _rewrite(jaxpr: ir.Jaxpr, pipeline: Pipeline, context: Context, watch: Watcher) -> ir.Jaxpr | None:
    """What lowering would make of `jaxpr` and of the optimized functions that it calls, if that is anything new."""
    jaxpr = ir.absorb_deferred_calls(jaxpr, pipeline.absorbs)
    outer = pipeline.run(jaxpr, dataclasses.replace(context, strict=pipeline.keeps_nans), watch)
    whole = ir.replace_deferred_calls(outer, lambda body, own: _rewrite(body, own, context, lambda *_: None))
    if whole is not outer:
        watch("nested optimize", whole)
    return None if whole is jaxpr else whole
