"""Turn selects on a scalar into a real branch, so that only the chosen arm runs.

    where(p, f(x), x), (1 - p) * g(y)   ->   cond(p, lambda: (f(x), 0), lambda: (x, g(y)))

Legal for the pure work that only one arm uses: effects and collectives stay where they are. A product
with a flag, or with a value that a select has zeroed, counts as a select. That may hide a NaN, so
`strict` leaves float products alone.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from jaxpasses import ir
from jaxpasses.analysis import cost, devices
from jaxpasses.analysis.choices import Choice, choices_by_predicate
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.regions import Plan, Region, plan_regions
from jaxpasses.analysis.terms import Terms
from jaxpasses.context import Context
from jaxpasses.passes import _branching
from jaxpasses.passes._base import Pass, plural

_MAX_COPIES = 64


@dataclasses.dataclass(frozen=True)
class FunctionalizeConds(Pass):
    """Turn selects and gates on a scalar predicate into `lax.cond` or `lax.switch`.

    Attributes:
        min_gain: The work that can be skipped must take this many times what the branch costs.
            0 converts every select that has work to skip.
    """

    min_gain: float = 4.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")

    def rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        return ir.rewrite_everywhere(jaxpr, functools.partial(self._rewrite_body, context))

    def _rewrite_body(self, context: Context, jaxpr: ir.Jaxpr, scope: ir.Scope) -> ir.Jaxpr:
        has_choices = any(eqn.primitive.name in ("select_n", "mul") for eqn in jaxpr.eqns)
        if not has_choices or scope.branch_depth >= _branching.MAX_DEPTH:
            return jaxpr
        graph = DependenceGraph.of(jaxpr, differentiable=context.differentiable)
        fixed = _branching.hoisted_nodes(graph, scope)
        machine, plans = cost.machine(context.platform), []
        too_cheap: set[int] = set()
        for group in choices_by_predicate(graph, Terms.of(jaxpr)):
            selects = [choice for choice in group if choice.kind != "cond" and choice.node not in fixed]
            if all(choice.node in too_cheap for choice in selects):
                continue
            for plan in self._plan(graph, selects, fixed, too_cheap, context):
                if fixed.isdisjoint(plan.nodes):
                    plans.append(plan)
                    fixed.update(plan.nodes)
        jaxpr, made = _branching.carry_out(jaxpr, graph, plans)
        total = machine.total(graph.eqns) if made else 0.0
        for plan in made:
            context.applied(plan.choices[0].eqn, _describe(plan, plan.savings(machine), total))
        return jaxpr

    def _plan(
        self, graph: DependenceGraph, selects: Sequence[Choice], fixed: set[int], too_cheap: set[int], context: Context
    ) -> Iterator[Plan]:
        machine = cost.machine(context.platform)
        plans = functools.partial(plan_regions, graph, fixed=fixed, max_copies=_MAX_COPIES)
        if context.strict and (gates := [choice for choice in selects if choice.drops_nan]):
            selects = [choice for choice in selects if not choice.drops_nan]
            if any(self._pays(plan, machine) for plan in plans(gates)):
                context.missed(gates[0].eqn, "strict=True keeps this product with zero, since 0 * NaN is NaN")
        for whole in plans(selects):
            # Cheap selects on large arrays can cost more inside a branch than the others gain.
            parts = [whole] if self._pays(whole, machine) else plans(whole.productive_choices(machine))
            parts = [plan for plan in parts if self._pays(plan, machine)]
            eqn = whole.choices[0].eqn
            if not parts:
                self._explain_miss(whole, machine, context)
                # No select inside these arms can skip more than the arms hold, so none need be planned.
                if machine.total(graph.eqns[node] for node in whole.skippable) < self.min_gain * machine.branch:
                    too_cheap.update(whole.skippable)
            elif devices.is_partly_manual(eqn):
                context.missed(eqn, "in a partly manual shard_map a branch could strand a collective")
            else:
                yield from parts

    def _pays(self, plan: Plan, machine: cost.Machine) -> bool:
        saving = max(plan.savings(machine))
        return saving > 0 and saving >= self.min_gain * _overhead(plan, machine)

    def _explain_miss(self, plan: Plan, machine: cost.Machine, context: Context) -> None:
        eqn, overhead = plan.choices[0].eqn, _overhead(plan, machine)
        for region in plan.regions:
            for node in region.held_back:
                if _time_to_make(node, region.graph, machine) >= max(self.min_gain, 1) * overhead:
                    context.missed(eqn, _why_held(node, region))
                    return
        # Whether it is worth a remark should not depend on the platform.
        if max(plan.savings(cost.machine("cpu"))) > _overhead(plan, cost.machine("cpu")):
            times = cost.format_seconds(max(plan.savings(machine))), cost.format_seconds(overhead)
            context.missed(eqn, "too cheap: a branch would skip about {} and itself cost {}".format(*times))


def _overhead(plan: Plan, machine: cost.Machine) -> float:
    return sum(
        machine.branch + machine.traffic([*region.unfused_inputs(), *region.graph.escaping(region.nodes)])
        for region in plan.regions
    )


def _time_to_make(node: int, graph: DependenceGraph, machine: cost.Machine, steps: int = 8) -> float:
    """The time of a node and of the last few nodes that lead to it."""
    time = 0.0
    for _ in range(steps):
        time += machine.seconds(graph.eqns[node])
        if not graph.before[node]:
            break
        node = max(graph.before[node])
    return time


def _why_held(node: int, region: Region) -> str:
    graph = region.graph
    eqn = graph.eqns[node]
    if not graph.pure[node]:
        return f"the arm runs anyway: {eqn.primitive.name} at {ir.short_source(eqn)} has an effect"
    others = [graph.eqns[user] for var in eqn.outvars for user in graph.users[var] if user not in region.cases]
    if not others:
        return f"the arm runs anyway: its value from {ir.short_source(eqn)} is also a result"
    return f"the arm runs anyway: {others[0].primitive.name} at {ir.short_source(others[0])} also uses its value"


def _describe(plan: Plan, savings: list[float], total: float) -> str:
    first, best = plan.choices[0], savings.index(max(savings))
    kind, when = ("cond", str(bool(first.arms[best])).lower()) if len(savings) == 2 else ("switch", f"it is {best}")
    branches = f"a {kind}" if len(plan.regions) == 1 else f"{len(plan.regions)} branches"
    return (
        f"{plural(len(plan.choices), 'select')} on one predicate became {branches};"
        f" skips {max(savings) / total:.0%} of the surrounding work when {when}"
    )
