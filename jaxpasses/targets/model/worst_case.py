"""Never slower: on the data that suits them least, all rewrites together may lose only a little."""

from __future__ import annotations

import dataclasses

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.targets.model import hoisting
from jaxpasses.targets.model.target import Target, hoisted_time

MOST_LOSS = 0.05


@dataclasses.dataclass
class Losses:
    """The share of the program's time that the rewrites so far could lose."""

    share: float = 0.0

    def allow(self, share: float) -> bool:
        return share <= 0 or self.share + share <= MOST_LOSS


def least_time(graph: Graph, target: Target) -> float:
    """The least time that the whole program takes for each run of one body."""
    fastest = target.at_best
    time = fastest.timing(graph.jaxpr).of_body
    invariant = hoisting.invariant_inputs(graph)
    if invariant is not None:
        time += target.kernel - hoisted_time(graph.jaxpr, invariant, fastest)
    if graph.outer is None:
        return time if graph.scope.in_callers_loop else time + target.call
    outer, body = graph.outer
    loop = ir.Loop.of(body.parent)
    if loop and not loop.is_scan:  # It may run so long that nothing else counts.
        return time
    around = least_time(outer, target)
    rest = around - fastest.timing(outer.jaxpr).seconds(body.parent)
    return time + max(rest, 0) / max(ir.trip_count(body.parent), 1)
