"""Follow a softmax's weights, which are zero where its mask hides, to the sums that they end in."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.vanishing import Along, Passage, pass_through
from jaxpasses.passes.attention.hiding import is_flat


class Weights(NamedTuple):
    """For each node on the way, the labels of the mask's axes. For each value that keeps the zeros, those axes."""

    labels: dict[int, tuple[int, ...]]
    axes: dict[ir.Var, Along]


def follow_weights(exp: ir.Eqn, axes: Along, graph: Graph, may_join: Callable[[ir.Eqn, Passage], bool]) -> Weights:
    """The mask lies along `axes` of the result of `exp`. The last of them is that of the keys."""
    found = Weights({}, {exp.outvars[0]: axes})
    pending = sorted(graph.order.readers[exp.outvars[0]])
    while pending:
        node = heapq.heappop(pending)
        eqn = graph.eqns[node]
        passage = None if node in found.labels else _passage(eqn, found, graph)
        if passage is None or not may_join(eqn, passage):
            continue
        found.labels[node] = passage.labels
        if along := passage.results[0]:
            found.axes[eqn.outvars[0]] = along
            for reader in graph.order.readers[eqn.outvars[0]]:
                heapq.heappush(pending, reader)
    return found


def _passage(eqn: ir.Eqn, weights: Weights, graph: Graph) -> Passage | None:
    if len(eqn.outvars) != 1 or ir.bodies(eqn):
        return None
    operands = [weights.axes.get(atom) if isinstance(atom, ir.Var) else None for atom in eqn.invars]
    # New code tests each divisor, which it can do for one that all keys share.
    passage = pass_through(eqn, operands, graph, trusts_divisors=True)
    if passage and eqn.primitive.name == "div" and not is_flat(eqn.invars[1], passage.labels[-1], graph):
        return None
    return passage
