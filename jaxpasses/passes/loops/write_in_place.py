"""Keep XLA from copying a whole carry on every trip for the sake of a small write."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.loops.branch_writes import lift_writes, pass_through_first
from jaxpasses.rewriting import Hazard, Offer, Pass, Proposal, Rule, Site
from jaxpasses.targets import Gain, Target
from jaxpasses.targets.model import in_place, releases
from jaxpasses.targets.prices import loops

_READS = frozenset({"dynamic_slice", "gather", "slice"})


@dataclasses.dataclass(frozen=True)
class WriteInPlace(Pass):
    """Order a loop's reads and writes, and its branches, so that its buffers stay where they are.

    Attributes:
        min_gain: The copies must take this many times what avoiding them does.
    """

    min_gain: float = 2.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")

    def _rules(self, target: Target) -> Sequence[Rule]:
        return [
            Rule.for_each({"cond"}, pass_through_first, min_gain=self.min_gain),
            Rule.for_each({"cond"}, lift_writes, min_gain=self.min_gain),
            Rule(families.WRITES, _read_first, min_gain=self.min_gain),
        ]


def _read_first(site: Site) -> Iterator[Proposal]:
    """XLA fuses a read of the old value into its user, which may then run after the write. A branch stores it first."""
    graph = site.graph
    for first in site.matches:
        buffer = first.invars[0]
        if buffer not in graph.jaxpr.invars or not isinstance(buffer, ir.Var) or not ir.is_unsharded(buffer):
            continue
        writes, reads = _writes_from(first, graph), [eqn for eqn in graph.users(buffer) if eqn is not first]
        if not in_place.is_carried(writes[-1].outvars[0], graph) or buffer in graph.order.results:
            continue
        if not reads or not all(eqn.primitive.name in _READS and _is_small(eqn) for eqn in reads):
            continue
        node, nodes = graph.order.node(first), [graph.order.node(eqn) for eqn in reads]
        if not releases.copies_for_old_values(len(writes), site.target) or not _outlive(nodes, node, graph):
            continue
        group = sorted({node, *nodes, *graph.order.between([node, *nodes])})
        earlier = sorted(graph.order.ancestors(nodes).intersection(group))
        if node in earlier or not all(graph.order.pure[other] for other in group) or not _is_small(first):
            continue
        outputs, eqns = graph.order.escaping(group), [graph.eqns[other] for other in group]
        inside = [graph.eqns[other] for other in earlier]
        yield Offer.replaying(
            functools.partial(_reading_first, first, inside, eqns, outputs),
            ir.free_variables(eqns),
            "the old value is read before this write, so the buffer is not copied",
            at=first,
            replaces=group,
            outputs=outputs,
            price=functools.partial(_price, buffer),
            hazards=Hazard.BRANCHES,
        )


def _price(buffer: ir.Var, target: Target) -> Gain:
    return loops.not_copying(buffer, 2, target.branch + 2 * target.kernel, target)


def _is_small(eqn: ir.Eqn) -> bool:
    moved = eqn.outvars[0] if eqn.primitive.name in _READS else ir.slices_of(eqn)
    return loops.SMALL_WRITE * ir.size(moved) <= ir.size(eqn.invars[0])


def _writes_from(write: ir.Eqn, graph: Graph) -> list[ir.Eqn]:
    writes = [write]
    while later := [eqn for eqn in graph.users(writes[-1].outvars[0]) if eqn.primitive.name in families.WRITES]:
        if later[0].invars[0] is not writes[-1].outvars[0]:
            break
        writes.append(later[0])
    return writes


def _outlive(reads: Sequence[int], write: int, graph: Graph) -> bool:
    """Whether XLA may fuse one of the reads into work that need not come before the write."""
    pending, seen, before = list(reads), set(reads), graph.order.ancestors([write])
    while pending:
        node = pending.pop()
        if node == write:
            continue
        if node not in before or not graph.order.results.isdisjoint(graph.eqns[node].outvars):
            return True
        if node in reads or graph.eqns[node].primitive.name in families.FUSIBLE:
            pending += graph.order.after[node] - seen
            seen |= graph.order.after[node]
    return False


def _reading_first(
    write: ir.Eqn, inside: Sequence[ir.Eqn], eqns: Sequence[ir.Eqn], outputs: Sequence[ir.Var], values: ir.Values
) -> list[Any]:
    made = [var for eqn in inside for var in eqn.outvars]
    position = 1 if write.primitive.name in families.SCATTERS else 2
    index = write.invars[position]

    def read() -> tuple[list[Any], Any]:
        inner = values.fork()
        inner.replay(inside)
        return inner.read_all(made), jnp.asarray(inner.read(index) if is_ready else 0)

    def never() -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(read))

    # The write's index passes through the branch, so the write must wait for it.
    is_ready = not isinstance(index, ir.Var) or index in values or index in made
    results, passed = lax.cond(lax.optimization_barrier(jnp.bool_(True)), read, never)
    values.update(zip(made, results))

    def waiting(eqn: ir.Eqn) -> list[Any] | None:
        if eqn is not write or not is_ready:
            return None
        operands = values.read_all(eqn.invars)
        operands[position] = passed
        return ir.bind(eqn, operands)

    values.replay([eqn for eqn in eqns if eqn not in inside], waiting)
    return values.read_all(outputs)
