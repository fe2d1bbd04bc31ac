"""Say what `optimize` does to a function."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxpasses.context import Context
from jaxpasses.measure import measuring
from jaxpasses.optimize import unbind, unwrap
from jaxpasses.pipeline import name_of
from jaxpasses.report import Report
from jaxpasses.report.tracing import report_on
from jaxpasses.shapes.dynamic import DynamicFunction
from jaxpasses.staging.calls import Parameters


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
        dynamic = jitted.describe(args, kwargs) if isinstance(jitted, DynamicFunction) else None
        report, compiler = report_on(traced, name_of(fun), target, (args, kwargs), dynamic)
        if measure:
            form, _, leaves = Parameters(*unwrap(jitted)).flatten(args, kwargs)
            padded = functools.partial(form.apply, jitted) if dynamic else None
            measured = measuring.measure(report, compiler(), leaves, jax.tree.structure(traced.out_info), padded)
            report = dataclasses.replace(report, measured=measured)
        if not details:
            return dataclasses.replace(report, steps=[])
        plain, ours = compiler().figures(report.before), compiler().figures(report.after)
        return dataclasses.replace(report, compiled_before=plain, compiled_after=ours)

    return explained
