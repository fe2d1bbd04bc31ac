"""Move a cond out of a loop that does not change its predicate. A part of `MergeConds`.

    scan(lambda c: cond(p, f, g, c))   ->   cond(p, lambda: scan(f), lambda: scan(g))

Legal unless the loop holds a `pure_callback`. It repeats the rest of the loop's body, so it is made only
where that is small and the cond takes a fair share of each iteration.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis import effects, families
from jaxpasses.analysis.choices import Choice, choices_by_predicate
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit import branching
from jaxpasses.rewriting import Hazard, Miss, Note, Offer, Proposal, Site
from jaxpasses.targets.prices import branches

# The loop may run no iteration at all, so its predicate must be safe to compute regardless.
_SAFE = families.FUSIBLE | families.REDUCTIONS


def unswitch(loop: ir.Eqn, site: Site, *, max_copies: int) -> Proposal:
    body = ir.bodies(loop)[-1]
    # In one copy of the loop, nothing might read a callback's result.
    if "cond" not in ir.nodes_by_primitive(body.jaxpr.jaxpr) or effects.has_undeclared_effect(loop):
        return None
    graph = site.graph.enter(body)
    groups = _conds_on_invariant_predicates(graph, body)
    if not groups:
        return None
    conds = groups[0]
    nodes = graph.order.ancestors(graph.order.producers([conds[0].selector]))
    predicate = [graph.eqns[node] for node in sorted(nodes)]
    if any(eqn.primitive.name not in _SAFE for eqn in predicate):
        return None
    if not branches.is_worth_unswitching(conds, graph, site.target):
        return None

    rest = ir.code_size(loop) - sum(ir.code_size(cond.eqn) for cond in conds)
    copies = rest * (len(conds[0].arms) - 1)
    if len(groups) > branches.MOST_UNSWITCHED_PREDICATES or copies > max_copies:
        reason = "the loop does not change this predicate, but is too large to repeat per branch"
        return Miss(reason, at=conds[0].eqn)
    note = Note(conds[0].eqn, "moved this cond out of its loop, which does not change the predicate")
    build = functools.partial(_build, body, conds, predicate)
    return Offer.replaying(build, loop.invars, notes=[note], hazards=Hazard.BRANCHES)


def _conds_on_invariant_predicates(graph: Graph, body: ir.Body) -> list[list[Choice]]:
    invariant = {var for node in graph.order.loop_invariant(body.fixed) for var in graph.eqns[node].outvars}
    invariant.update(body.fixed)
    choices = choices_by_predicate(graph, keeps_nans=lambda _: True)
    groups = ([choice for choice in group if choice.kind == "cond"] for group in choices)
    return [conds for conds in groups if conds and conds[0].selector in invariant]


def _build(body: ir.Body, conds: Sequence[Choice], predicate: Sequence[ir.Eqn], outer: ir.Values) -> list[Any]:
    loop = body.parent
    values = ir.Values({var: outer.read(atom) for var, atom in body.fixed.items()} | ir.constants(body.jaxpr))
    values.replay(predicate)

    def run(case: int) -> list[Any]:
        decided = _with_case(body.jaxpr, conds, case)
        special = ir.rewrite_bodies(loop, lambda other: decided if other.index == body.index else other.jaxpr)
        inner = outer.fork()
        inner.replay([special])
        return inner.read_all(loop.outvars)

    cases = [functools.partial(run, case) for case in range(len(conds[0].arms))]
    return branching.switch_on(conds[0], values, cases)


def _with_case(jaxpr: ir.Jaxpr, conds: Sequence[Choice], case: int) -> ir.Jaxpr:
    taken = {choice.eqn: choice.eqn.params["branches"][choice.arms[case]] for choice in conds}
    builder = ir.Builder(jaxpr)
    for eqn in jaxpr.eqns:
        if eqn in taken:
            builder.inline(eqn, taken[eqn], eqn.invars[1:])
        else:
            builder.keep(eqn)
    return builder.finish()
