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
from jaxpasses.analysis import cost, devices, effects, families
from jaxpasses.analysis.choices import Choice, choices_by_predicate
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.terms import Terms
from jaxpasses.context import Context
from jaxpasses.passes import _branching

_LEAST_SHARE = 0.05
# Each further predicate doubles the loop again.
_MAX_PREDICATES = 2


def unswitch_loops(jaxpr: ir.Jaxpr, context: Context, max_copies: int) -> ir.Jaxpr:
    builder = ir.Builder(jaxpr)
    for eqn in jaxpr.eqns:
        body = ir.bodies(eqn)[-1] if eqn.primitive.name in ("scan", "while") else None
        if body and any(map(ir.is_branch, body.jaxpr.eqns)) and (plan := _plan(body, context, max_copies)):
            builder.emit(eqn.outvars, eqn.invars, functools.partial(_build, body, *plan), eqn)
            context.applied(plan[0][0].eqn, "moved this cond out of its loop, which does not change the predicate")
        else:
            builder.keep(eqn)
    return builder.finish()


def _plan(body: ir.Body, context: Context, max_copies: int) -> tuple[list[Choice], list[ir.Eqn]] | None:
    """The conds to move, and the equations that compute their predicate."""
    graph = DependenceGraph.of(body.jaxpr, differentiable=context.differentiable)
    fixed = body.fixed
    invariant = graph.loop_invariant(fixed)
    groups = []
    for group in choices_by_predicate(graph, Terms.of(body.jaxpr)):
        conds = [choice for choice in group if choice.kind == "cond"]
        if conds and (conds[0].selector in fixed or graph.producer.get(conds[0].selector) in invariant):
            groups.append(conds)
    # In one copy of the loop, nothing might read a callback's result.
    if not groups or devices.is_partly_manual(body.parent) or effects.has_undeclared_effect(body.parent):
        return None
    conds, machine = groups[0], cost.machine(context.platform)
    predicate = [graph.eqns[node] for node in sorted(graph.ancestors(graph.producers([conds[0].selector])))]
    # The loop may run no iteration at all, so its predicate must be safe to compute regardless.
    if any(eqn.primitive.name not in families.FUSIBLE | families.REDUCTIONS for eqn in predicate):
        return None
    if sum(_cost_of_cond(choice.eqn, machine) for choice in conds) < _LEAST_SHARE * machine.total(graph.eqns):
        return None
    rest = ir.code_size(body.parent) - sum(ir.code_size(choice.eqn) for choice in conds)
    if len(groups) > _MAX_PREDICATES or rest * (len(conds[0].arms) - 1) > max_copies:
        context.missed(conds[0].eqn, "the loop does not change this predicate, but is too large to repeat per branch")
        return None
    return conds, predicate


def _cost_of_cond(eqn: ir.Eqn, machine: cost.Machine) -> float:
    return machine.branch + machine.traffic(eqn.outvars)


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

    return _branching.switch_on(conds[0], values, [functools.partial(run, k) for k in range(len(conds[0].arms))])


def _with_case(jaxpr: ir.Jaxpr, conds: Sequence[Choice], case: int) -> ir.Jaxpr:
    branches = {choice.eqn: choice.eqn.params["branches"][choice.arms[case]] for choice in conds}
    builder = ir.Builder(jaxpr)
    for eqn in jaxpr.eqns:
        if eqn in branches:
            builder.inline(eqn, branches[eqn], eqn.invars[1:])
        else:
            builder.keep(eqn)
    return builder.finish()
