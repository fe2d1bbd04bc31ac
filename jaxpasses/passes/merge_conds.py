"""Give each predicate one cond, holding the work that only its branches use.

    y = f(x); a = cond(p, lambda: y, g); b = cond(~p, h, lambda: k(a + 1))
        ->   a, b = cond(p, lambda: (y := f(x), k(y + 1)), lambda: (a := g(), h()))

Legal when whatever lies between two conds, by data or by the order of effects, is pure and may be
repeated in each branch. Results that every branch computes alike are lifted out, and a cond on a
predicate that a loop does not change moves out of the loop.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis import cost, devices
from jaxpasses.analysis.choices import Choice, choices_by_predicate
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.marks import ATTENTION_WINDOW
from jaxpasses.analysis.regions import Plan, Region, plan_regions
from jaxpasses.analysis.terms import Terms
from jaxpasses.context import Context
from jaxpasses.passes import _branching
from jaxpasses.passes._base import Pass, plural
from jaxpasses.passes._lift_results import lift_common_results
from jaxpasses.passes._unswitch import unswitch_loops


@dataclasses.dataclass(frozen=True)
class MergeConds(Pass):
    """Merge conds on one predicate, sink work into them, and lift out what their branches share.

    Attributes:
        max_copies: How many equations one merge, or one cond moved out of a loop, may repeat.
    """

    max_copies: int = 64

    def __post_init__(self) -> None:
        self._require_at_least(0, "max_copies", whole=True)

    def rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        return ir.rewrite_everywhere(jaxpr, functools.partial(self._rewrite_body, context))

    def _rewrite_body(self, context: Context, jaxpr: ir.Jaxpr, scope: ir.Scope) -> ir.Jaxpr:
        jaxpr = unswitch_loops(jaxpr, context, self.max_copies)
        if not any(map(ir.is_branch, jaxpr.eqns)):
            return jaxpr
        machine = cost.machine(context.platform)
        graph = DependenceGraph.of(jaxpr, differentiable=context.differentiable)
        fixed = _branching.hoisted_nodes(graph, scope)
        may_nest = scope.branch_depth < _branching.MAX_DEPTH
        plans = []
        for group in choices_by_predicate(graph, Terms.of(jaxpr)):
            for plan in self._plan(graph, [c for c in group if c.node not in fixed], fixed, context):
                nests = any(ir.is_branch(graph.eqns[node]) for node in plan.skippable)
                if fixed.isdisjoint(plan.nodes) and (may_nest or not nests):
                    plans.append(plan)
                    fixed.update(plan.nodes)
        jaxpr, made = _branching.carry_out(jaxpr, graph, plans)
        total = machine.total(graph.eqns) if made else 0.0
        for plan in made:
            context.applied(_conds(plan.choices)[0].eqn, _describe(plan, max(plan.savings(machine)) / total))
        return lift_common_results(jaxpr, context)

    def _plan(self, graph: DependenceGraph, group: Sequence[Choice], fixed: set[int], context: Context) -> list[Plan]:
        conds, machine = _conds(group), cost.machine(context.platform)
        if not conds or devices.is_partly_manual(conds[0].eqn):
            return []
        # A select on the predicate joins if there is work behind it, which it may share with a cond.
        allowed = [choice for choice in group if not (context.strict and choice.drops_nan)]
        plans = plan_regions(graph, allowed, fixed, self.max_copies)
        members = [choice for plan in plans for choice in plan.productive_choices(machine)]
        if len(members) < len(allowed):
            plans = plan_regions(graph, members, fixed, self.max_copies)
        regions = [region for plan in plans for region in plan.regions if _conds(region.choices)]
        if len(regions) > 1 and not ATTENTION_WINDOW.is_on(conds[0].eqn):
            _explain_split(graph, regions, context)
        return [plan for plan in plans if _conds(plan.choices) and _pays(plan, machine)]


def _conds(choices: Sequence[Choice]) -> list[Choice]:
    return [choice for choice in choices if choice.kind == "cond"]


def _pays(plan: Plan, machine: cost.Machine) -> bool:
    """A merge saves a branch and a trip through memory. Sunk work may need more operands than it made."""
    merged = len(_conds(plan.choices)) - len(plan.regions)
    extra = 0.0
    for region in plan.regions:
        alone = dataclasses.replace(region, cases={c.node: region.cases[c.node] for c in region.choices})
        extra += machine.traffic([*region.unfused_inputs(), *region.residuals])
        extra -= machine.traffic(alone.unfused_inputs())
    return merged > 0 or max(plan.savings(machine)) + merged * machine.branch > max(extra, 0) + machine.kernel / 20


def _explain_split(graph: DependenceGraph, regions: Sequence[Region], context: Context) -> None:
    later, earlier = regions[0], regions[1]
    between = graph.between(choice.node for choice in (*earlier.choices, *later.choices))
    obstacles = sorted(between.difference(earlier.nodes, later.nodes))
    if not obstacles:
        return
    effects = [node for node in obstacles if not graph.pure[node]]
    machine = cost.machine(context.platform)
    eqn = graph.eqns[effects[0] if effects else max(obstacles, key=lambda node: machine.seconds(graph.eqns[node]))]
    reason = "must keep its place between them" if effects else "lies between them, in too much work to repeat"
    context.missed(
        _conds(later.choices)[0].eqn,
        f"not merged with an earlier cond: {eqn.primitive.name} at {ir.short_source(eqn)} {reason}",
    )


def _describe(plan: Plan, share: float) -> str:
    parts = []
    if len(plan.choices) > len(plan.regions):
        conds = len(_conds(plan.choices))
        selects = f" and {plural(len(plan.choices) - conds, 'select')}" if len(plan.choices) > conds else ""
        parts.append(f"{plural(conds, 'cond')}{selects} on one predicate became {len(plan.regions)}")
    if plan.skippable:
        moved = plural(len(plan.skippable), "equation")
        parts.append(f"sank {moved} into the branch that uses them, {share:.0%} of the surrounding work")
    return "; ".join(parts)
