"""Where the contract forbids a rewrite."""

from __future__ import annotations

from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis import devices, effects, watching
from jaxpasses.analysis.graph import Graph
from jaxpasses.context import Context
from jaxpasses.rewriting import resolving
from jaxpasses.rewriting.offers import Hazard, Note
from jaxpasses.rewriting.wording import named


def need_for_nans(eqns: Sequence[ir.Eqn], graph: Graph, context: Context) -> str | None:
    """Why a NaN that these equations multiply by zero may not vanish."""
    if context.strict:
        return "strict=True keeps this product with zero, since 0 * NaN is NaN"
    if test := watching.first_watcher(eqns, graph):
        return f"this product with zero stays, since {named(test)} would see a NaN or a sign that it gives"
    return None


def objection(hazards: Hazard, at: ir.Eqn, context: Context) -> str | None:
    """Why code with these hazards may not stand in the place of `at`."""
    if Hazard.INDEXES in hazards and devices.is_partitioned(at, context.device_count):
        return "on several devices, indexing here could add communication; use shard_map"
    if Hazard.BRANCHES in hazards and devices.is_partly_manual(at):
        return "in a partly manual shard_map a branch could strand a collective"
    return None


def lost_callback(before: ir.Jaxpr | None, after: ir.Jaxpr) -> Note | None:
    """A `pure_callback` that would no longer run, since XLA drops one whose result nothing reads.

    Args:
        before: The program as it was, or None if callbacks were deleted only with branches that never run.
    """
    lost = effects.first_lost(before, after) if before else None
    lost = lost or resolving.callback_at_risk(after)
    if lost is None:
        return None
    reason = f"after the rewrite nothing would read this {lost.primitive.name}, so it would not run"
    return Note(lost, reason, applied=False)
