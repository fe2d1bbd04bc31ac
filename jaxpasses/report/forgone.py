"""Missed remarks for the rewrites that a CPU would get, and that an accelerator's costs rule out without a word."""

from __future__ import annotations

import dataclasses

from jaxpasses import ir, targets
from jaxpasses.context import Context, Remark, without_repeats
from jaxpasses.pipeline import SPEED_PASSES, Pipeline
from jaxpasses.targets import format_seconds

_LAYOUT_PASSES = {"FoldTransposes", "TransposeKVCache"}


def forgone(jaxpr: ir.Jaxpr, pipeline: Pipeline, context: Context) -> list[Remark]:
    """`context` has the remarks that `pipeline` made for the accelerator."""
    built_in = dataclasses.replace(pipeline, passes=tuple(one for one in pipeline.passes if type(one) in SPEED_PASSES))
    on_cpu = Context("cpu", context.device_count, pipeline.keeps_nans, differentiable=False)
    built_in.run(ir.absorb_deferred_calls(jaxpr, lambda _: True), on_cpu)
    spoken = {(remark.pass_name, remark.source) for remark in context.remarks}
    # On an accelerator this pass speaks at the line of the loop.
    has_windows = any(remark.pass_name == "WindowAttention" for remark in context.remarks)
    found = {}
    for remark in without_repeats(on_cpu.remarks):
        key = remark.pass_name, remark.source
        if remark.applied and key not in spoken and not (has_windows and remark.pass_name == "WindowAttention"):
            message = f"{_reason(remark.pass_name, context.platform)}. On a CPU: {remark.message}"
            found[key] = dataclasses.replace(remark, applied=False, message=message)
    return list(found.values())


def _reason(pass_name: str, platform: str) -> str:
    if pass_name in _LAYOUT_PASSES:
        return f"not needed on a {platform.upper()}, where XLA chooses the layouts"
    if pass_name in ("FuseSmallLoops", "Respell", "SplitShortAxes", "StoreStencils"):
        return f"not needed on a {platform.upper()}, which has other kernels"
    if pass_name == "TileLargeValues":
        return f"not needed on a {platform.upper()}, where this takes a small share of the memory"
    target = targets.for_platform(platform)
    kernel, branch = format_seconds(target.kernel), format_seconds(target.branch)
    return f"no gain is predicted on a {platform.upper()}, where a kernel takes {kernel} to start and a branch {branch}"
