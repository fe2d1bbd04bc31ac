"""Prove that the rows of a batch stay apart, so that each may have a tail of its own.

A query that sees nothing spreads its weights over all keys, so a shorter length changes its result. Such padding
lies within the head, at other positions in each row.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

from jaxpasses import ir
from jaxpasses.analysis.copies import Copies
from jaxpasses.passes.attention.lengths import Runs, linked
from jaxpasses.passes.attention.tails import Tails


@dataclasses.dataclass(frozen=True)
class Batch:
    """Where the rows lie in the values of each node, operands first."""

    size: int = 1
    runs: Mapping[int, Sequence[Runs]] = dataclasses.field(default_factory=dict)

    def at(self, node: int, place: int) -> Runs:
        return self.runs[node][place] if node in self.runs else {}


def find_batch(tails: Tails, copies: Copies) -> Batch:
    """Without a proof, or the need for one, all rows share one tail."""
    first, cut = tails.first, tails.cuts[tails.graph.order.node(tails.first.exp)][0]
    rows = [axis for axis in first.varying_axes(copies) if axis not in cut]
    if not rows:
        return Batch()
    batch = Batch(ir.shape(first.exp.outvars[0])[rows[0]], tails.spread(rows[0]))
    return batch if all(_keeps_rows_apart(node, batch, tails) for node in tails.cuts) else Batch()


def _keeps_rows_apart(node: int, batch: Batch, tails: Tails) -> bool:
    graph, eqn = tails.graph, tails.graph.eqns[node]
    each = [batch.at(node, place) for place in range(len(eqn.invars) + len(eqn.outvars))]
    found = {(place, axis, run) for place, runs in enumerate(each) for axis, run in runs.items()}
    if any(len(runs) > 1 for runs in each) or any(run.length != batch.size for *_, run in found):
        return False
    if found and found != set(linked(eqn, *min(found), graph)):
        return False
    results = [(var, rows) for var, rows in zip(eqn.outvars, each[len(eqn.invars) :]) if tails.made(var)]
    for atom, rows in zip(eqn.invars, each):
        if not isinstance(atom, ir.Var) or not tails.made(atom):
            continue
        maker = graph.order.node_of[atom]
        if rows != batch.at(maker, len(graph.eqns[maker].invars) + graph.eqns[maker].outvars.index(atom)):
            return False
        # What is left of the rows after a sum over them must be right everywhere, and is zero only in the common tail.
        if rows and not all(own or tails.is_exact(var) for var, own in results):
            return False
        # It may be summed by itself, as for the gradient of a table of positions, but may not erase another factor.
        is_alone = eqn.primitive.name in ("reduce_sum", "scatter-add")
        if not rows and tails.zero[atom] and (found or (tails.sums(node) and not is_alone)):
            return False
    return True
