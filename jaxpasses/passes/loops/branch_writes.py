"""Conds in a loop whose branches make XLA copy a carried buffer."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit.branching import branch_number
from jaxpasses.emit.masked_writes import can_be_masked, masked_write
from jaxpasses.rewriting import Hazard, Offer, Proposal, Site
from jaxpasses.targets import Gain, Target
from jaxpasses.targets.model import in_place
from jaxpasses.targets.prices import loops

# For each branch, its writes to one buffer.
_Chains = Sequence[Sequence[ir.Eqn]]


def _runs_in_a_loop(cond: ir.Eqn, graph: Graph) -> bool:
    return ir.is_branch(cond) and (graph.scope.runs > 1 or graph.scope.in_callers_loop)


def pass_through_first(cond: ir.Eqn, site: Site) -> Proposal:
    """Rotate the branches, if then the one that passes the buffers through comes first."""
    if not _runs_in_a_loop(cond, site.graph):
        return None
    branches = cond.params["branches"]
    first = min(range(len(branches)), key=lambda case: in_place.copies_with_first(cond, case, site.graph, site.target))
    if not first:
        return None

    def build(index: Any, *operands: Any) -> list[Any]:
        rotated = (branch_number(index, len(branches)) + (len(branches) - first)) % len(branches)
        return ir.bind(cond, [rotated, *operands], branches=(*branches[first:], *branches[:first]))

    def price(target: Target) -> Gain:
        before, after = (in_place.copies_with_first(cond, case, site.graph, target) for case in (0, first))
        return Gain(before - after, target.branch)

    return Offer(build, cond.invars, "reordered these branches, so that no buffer is copied", price=price)


def lift_writes(cond: ir.Eqn, site: Site) -> Proposal:
    """Let the branches say what to write, and write it after the cond, each under its own mask."""
    graph = site.graph
    if not _runs_in_a_loop(cond, graph) or not graph.order.pure[graph.order.node(cond)]:
        return None
    copied = [i for i, var in enumerate(cond.outvars) if in_place.own_copies(cond, var, site.target)]
    found = {i: chains for i in copied if (chains := _small_writes(cond, i, graph))}
    if not found:
        return None
    writes = [write for _, chains in found.values() for chain in chains for write in chain]
    buffers = max((cond.outvars[i] for i in found), key=ir.nbytes)
    runs_all = loops.is_faster_than_a_branch(cond, site.target)
    return Offer(
        functools.partial(_lifted, cond, found, runs_all),
        cond.invars,
        "the writes of these branches are made after them, so that the buffer is not copied",
        price=lambda target: loops.not_copying(buffers, 2, loops.masking(writes, target), target),
        hazards=Hazard.INDEXES,
    )


def _small_writes(cond: ir.Eqn, result: int, graph: Graph) -> tuple[int, _Chains] | None:
    """The operand of which a result is a changed copy in every branch, and the writes that change it."""
    sources, chains = set(), []
    for body in ir.bodies(cond):
        inner, atom = graph.enter(body), body.jaxpr.outvars[result]
        chain: list[ir.Eqn] = []
        while (write := inner.producer(atom)) and can_be_masked(write):
            uses = len(inner.users(write.outvars[0])) + body.jaxpr.outvars.count(atom)
            if uses > 1 or loops.SMALL_WRITE * ir.size(ir.slices_of(write)) > ir.size(atom):
                return None
            atom, chain = write.invars[0], [write, *chain]
        if atom not in body.jaxpr.invars or not ir.is_unsharded(atom):
            return None
        sources.add(body.sources[body.jaxpr.invars.index(atom)])
        chains.append(chain)
    return (min(sources), chains) if len({ir.atom_key(cond.invars[source]) for source in sources}) == 1 else None


def _lifted(cond: ir.Eqn, found: Mapping[int, tuple[int, _Chains]], runs_all: bool, *operands: Any) -> list[Any]:
    branches = cond.params["branches"]
    which = branch_number(operands[0], len(branches))
    # Branches may share their equations, so a write is known by its case too.
    writes = [(i, case, eqn) for i, (_, chains) in found.items() for case, chain in enumerate(chains) for eqn in chain]

    def run(own: int) -> tuple[dict[int, Any], list[list[Any]]]:
        values = ir.Values.entering(branches[own], operands[1:])
        values.replay(branches[own].eqns)
        results = {i: values.read(atom) for i, atom in enumerate(branches[own].outvars) if i not in found}
        orders = [
            [values.read(atom) if case == own else ir.full_like(atom, 0) for atom in eqn.invars[1:]]
            for _, case, eqn in writes
        ]
        return jax.tree.map(lambda x: ir.with_weak_type(jnp.asarray(x), False), (results, orders))

    if runs_all:
        cases = [run(case) for case in range(len(branches))]
        results = jax.tree.map(lambda *arms: lax.select_n(which, *arms), *(own for own, _ in cases))
        orders = [cases[case][1][number] for number, (_, case, _) in enumerate(writes)]
    else:
        results, orders = lax.switch(which, [functools.partial(run, case) for case in range(len(branches))])
    results |= {i: operands[source] for i, (source, _) in found.items()}
    for (i, case, eqn), order in zip(writes, orders):
        results[i] = masked_write(eqn, [results[i], *order], which == case, [])
    return [results[i] for i in range(len(cond.outvars))]
