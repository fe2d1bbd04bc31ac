"""Say what `optimize` does to a function, without running it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.analysis.devices import device_count
from jaxpasses.context import Context, Remark
from jaxpasses.dynamic import ERASE_SHAPES, DynamicFunction
from jaxpasses.optimize import unbind
from jaxpasses.pipeline import Pipeline, Watcher, name_of
from jaxpasses.report import Report, Step
from jaxpasses.report.compiling import compiler


def explain(fun: Callable[..., Any], *, platform: str | None = None, details: bool = False) -> Callable[..., Report]:
    """Make a function that takes the arguments of `fun` and reports how it would be optimized.

    Args:
        fun: A plain, jitted or optimized function. An optimized one keeps its passes and options.
            It is traced and never run, so arguments may be `jax.ShapeDtypeStruct`s.
        platform: "cpu", "gpu" or "tpu", which need not be present. The default is JAX's backend.
        details: Also keep the jaxpr after each pass, and compile the program with and without the passes.
    """
    if not callable(fun):
        raise TypeError(f"explain() needs a function, not {fun!r}")
    target = Context(jax.default_backend() if platform is None else platform).platform
    if platform is not None and target not in ("cpu", "gpu", "tpu", jax.default_backend()):
        raise ValueError(f"platform must be 'cpu', 'gpu' or 'tpu', not {platform!r}")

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
        steps = [Step(ERASE_SHAPES, padded)] if padded else []
        before = ir.absorb_deferred_calls(jaxpr, lambda _: True)
        rewritten = _rewrite(padded or jaxpr, pipeline, context, lambda *step: steps.append(Step(*step)))
        after = rewritten or padded or before
        remarks = remarks + _without_repeats(context.remarks)
        report = Report(
            remarks, before, after, target, name=name_of(fun), is_optimized=is_optimized, compilations=compilations
        )
        if not details:
            return report
        compile_jaxpr = compiler(traced, target, context.device_count)
        plain = compile_jaxpr(before)
        if after is before:
            return dataclasses.replace(report, compiled_before=plain, compiled_after=plain)
        return dataclasses.replace(report, steps=steps, compiled_before=plain, compiled_after=compile_jaxpr(after))

    return explained


def _rewrite(jaxpr: ir.Jaxpr, pipeline: Pipeline, context: Context, watch: Watcher) -> ir.Jaxpr | None:
    """What lowering would make of `jaxpr` and of the optimized functions that it calls, if that is anything new."""
    jaxpr = ir.absorb_deferred_calls(jaxpr, pipeline.absorbs)
    outer = pipeline.run(jaxpr, dataclasses.replace(context, strict=pipeline.strict), watch)
    whole = ir.replace_deferred_calls(outer, lambda body, own: _rewrite(body, own, context, lambda *_: None))
    if whole is not outer:
        watch("nested optimize", whole)
    return None if whole is jaxpr else whole


def _without_repeats(remarks: list[Remark]) -> list[Remark]:
    """Passes run several times, and meet again what they missed before."""
    last_applied = {(remark.pass_name, remark.source): i for i, remark in enumerate(remarks) if remark.applied}
    standing = [r for i, r in enumerate(remarks) if r.applied or i > last_applied.get((r.pass_name, r.source), -1)]
    return list(dict.fromkeys(standing))
