"""Say what `optimize` does to a function, without running it."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.analysis.devices import device_count
from jaxpasses.context import Context, Remark
from jaxpasses.dynamic import DynamicFunction
from jaxpasses.pipeline import Pipeline
from jaxpasses.report import Report


def explain(fun: Callable[..., Any], *, platform: str | None = None) -> Callable[..., Report]:
    """Make a function that takes the arguments of `fun` and reports how it would be optimized.

    Args:
        fun: A plain, jitted or optimized function. An optimized one keeps its passes and options.
            It is traced and never run, so arguments may be `jax.ShapeDtypeStruct`s.
        platform: "cpu", "gpu" or "tpu", which need not be present. The default is JAX's backend.
    """
    if not callable(fun):
        raise TypeError(f"explain() needs a function, not {fun!r}")
    target = Context(jax.default_backend() if platform is None else platform).platform
    if platform is not None and target not in ("cpu", "gpu", "tpu", jax.default_backend()):
        raise ValueError(f"platform must be 'cpu', 'gpu' or 'tpu', not {platform!r}")

    def explained(*args: Any, **kwargs: Any) -> Report:
        jitted = fun
        if inspect.ismethod(fun) and isinstance(fun.__func__, jax.stages.Wrapped):
            jitted, args = fun.__func__, (fun.__self__, *args)
        if not isinstance(jitted, jax.stages.Wrapped):
            jitted = jax.jit(jitted)
        padded, remarks = jitted._explained(args, kwargs) if isinstance(jitted, DynamicFunction) else (None, [])
        jaxpr, pipeline = ir.open_deferred_call(jitted.trace(*args, **kwargs).jaxpr)
        if not isinstance(pipeline, Pipeline):
            pipeline = Pipeline.create(None, strict=False, verify=False)
        jaxpr = ir.absorb_deferred_calls(jaxpr, pipeline.absorbs)
        devices = device_count(jaxpr, (args, kwargs, pipeline.shardings))
        context = Context(target, devices, differentiable=False)
        after = _run(padded or jaxpr, pipeline, context)
        return Report(remarks + _without_repeats(context.remarks), jaxpr, after, target)

    return explained


def _run(jaxpr: ir.Jaxpr, pipeline: Any, context: Context) -> ir.Jaxpr:
    after = pipeline.run(jaxpr, dataclasses.replace(context, strict=pipeline.strict))
    for body, own in ir.nested_deferred_calls(after):
        _run(body, own, context)
    return after


def _without_repeats(remarks: list[Remark]) -> list[Remark]:
    """Passes run several times, and meet again what they missed before."""
    last_applied = {(remark.pass_name, remark.source): i for i, remark in enumerate(remarks) if remark.applied}
    standing = [r for i, r in enumerate(remarks) if r.applied or i > last_applied.get((r.pass_name, r.source), -1)]
    return list(dict.fromkeys(standing))
