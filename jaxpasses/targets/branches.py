"""What a cond costs, and what it saves."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.choices import Choice
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.regions import Plan, Region, expansion
from jaxpasses.targets.gain import Gain
from jaxpasses.targets.target import Target

# A select is worth a place in a branch if its arm takes longer than to write and read its result.
_PASSES_OVER_A_RESULT = 2
# Sinking less than this share of a kernel's start is not worth a rewrite.
_LEAST_SINKING = 1 / 20
# Moving a cond out of a loop repeats the loop, so the cond must be this share of an iteration.
_LEAST_SHARE_OF_LOOP = 0.05
# Each predicate that moves out of a loop doubles the loop again.
MOST_UNSWITCHED_PREDICATES = 2
# How far back to look for the time of a value that keeps an arm running.
_STEPS_TO_A_VALUE = 8


def savings(plan: Plan, target: Target) -> list[float]:
    """For each case, the time of the work that it skips."""
    graph, skipped = plan.graph, [0.0] * plan.regions[0].case_count
    for region in plan.regions:
        runs = [(node, region.cases[node]) for node in region.skippable]
        runs += [(gate.node, frozenset({gate.arms.index(1)})) for gate in region.choices if gate.kind == "gate"]
        for node, cases in runs:
            time = target.seconds(graph.eqns[node])
            for case in range(region.case_count):
                skipped[case] += 0.0 if case in cases else time
    return skipped


def new_branch(plan: Plan, target: Target) -> Gain:
    """Selects become a cond, whose operands and results go through memory."""
    stored = [var for region in plan.regions for var in (*unfused_inputs(region), *region.results)]
    return Gain(max(savings(plan, target)), len(plan.regions) * target.branch + target.traffic(stored))


def merge(plan: Plan, target: Target) -> Gain:
    """A merge saves a branch and a trip through memory. Sunk work may need more operands than it made."""
    merged = sum(choice.kind == "cond" for choice in plan.choices) - len(plan.regions)
    saving = max(savings(plan, target)) + merged * target.branch
    if merged > 0:
        return Gain(saving, cost=0.0)
    stored = 0.0
    for region in plan.regions:
        alone = dataclasses.replace(region, cases={choice.node: region.cases[choice.node] for choice in region.choices})
        stored += target.traffic([*unfused_inputs(region), *region.residuals]) - target.traffic(unfused_inputs(alone))
    return Gain(saving, max(stored, 0) + _LEAST_SINKING * target.kernel)


def is_worth_unswitching(conds: Sequence[Choice], body: Graph, target: Target) -> bool:
    branching = sum(target.branch + target.traffic(cond.eqn.outvars) for cond in conds)
    return branching >= _LEAST_SHARE_OF_LOOP * target.body_time(body.jaxpr)


def productive_choices(plan: Plan, target: Target) -> list[Choice]:
    """The conds, and the selects whose arms hold more work than it takes to pass their results."""
    graph = plan.graph
    longest_path: dict[int, float] = {}

    def time_to(node: int) -> float:
        upstream = max((longest_path.get(other, 0.0) for other in graph.order.before[node]), default=0.0)
        return upstream + target.seconds(graph.eqns[node])

    def is_productive(choice: Choice) -> bool:
        return time_to(choice.node) > _PASSES_OVER_A_RESULT * target.traffic(choice.eqn.outvars)

    for node in plan.skippable:
        longest_path[node] = time_to(node)
    return [choice for choice in plan.choices if choice.kind == "cond" or is_productive(choice)]


def of_whole_arms(plan: Plan, target: Target) -> Gain:
    """The most that any branch inside these arms could gain."""
    return Gain(target.total(plan.graph.eqns[node] for node in plan.skippable), target.branch)


def if_released(node: int, plan: Plan, target: Target) -> Gain:
    """What a branch would gain if it could take in a node that is held back, and the few that lead to it."""
    graph, time = plan.graph, 0.0
    for _ in range(_STEPS_TO_A_VALUE):
        time += target.seconds(graph.eqns[node])
        if not graph.order.before[node]:
            break
        node = max(graph.order.before[node])
    return Gain(time, new_branch(plan, target).cost)


def unfused_inputs(region: Region) -> list[ir.Var]:
    """The inputs that XLA would have fused into their users, and that a branch forces into memory."""
    return [var for var in region.inputs if _is_fused(var, region.graph) and not expansion(var, region.graph)]


def _is_fused(var: ir.Var, graph: Graph) -> bool:
    eqn = graph.producer(var)
    if eqn is None or var in graph.order.results:
        return False
    # XLA drops a `copy`, which is how a NumPy constant enters a trace.
    return eqn.primitive.name in families.FUSIBLE and eqn.primitive.name != "copy"
