"""Turn planned regions into `lax.cond` and `lax.switch`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis.choices import Choice
from jaxpasses.analysis.demand.regions import BranchPlan, Region, with_expansions
from jaxpasses.emit.branching import switch_on, written_anew
from jaxpasses.rewriting.offers import Hazard, Offer
from jaxpasses.rewriting.wording import memory_note
from jaxpasses.targets import Target
from jaxpasses.targets.model import in_place
from jaxpasses.targets.prices import branches


def into_branches(plan: BranchPlan, target: Target, remark: str, at: ir.Eqn) -> Offer:
    """The rewrite that puts one branch in the place of each region."""
    first, *others = (_into_branch(region, target) for region in plan.regions)
    hazards = Hazard.BRANCHES | Hazard.NESTS
    if erasing := [choice.eqn for choice in plan.choices if choice.drops_nan]:
        hazards |= Hazard.DROPS_NAN
    price = functools.partial(branches.one_branch, plan)
    remark += memory_note(branches.added_memory(plan, target), "the branch's inputs and results") if remark else ""
    return dataclasses.replace(
        first, remark=remark, at=at, companions=others, hazards=hazards, erasing=erasing, price=price
    )


def _into_branch(region: Region, target: Target) -> Offer:
    graph, first = region.graph, region.choices[0]
    nodes = with_expansions(graph, region.nodes)
    inputs = [first.selector, *ir.free_variables([graph.eqns[node] for node in nodes])]
    always = sorted([*region.shared, *(choice.node for choice in region.choices)])
    outputs = [var for node in always for var in graph.eqns[node].outvars if not ir.is_dropped(var)]
    outputs += region.residuals

    def run_case(case: int, outer: ir.Values, copied: set[ir.Var]) -> list[Any]:
        values = outer.fork()
        _run_case(region, nodes, case, values)
        results = [values[var] if var in values else ir.full_like(var, 0) for var in outputs]
        given = set(map(id, outer.values()))
        return [written_anew(x) if var in copied and id(x) in given else x for var, x in zip(outputs, results)]

    def branch(values: ir.Values) -> list[Any]:
        copied = in_place.copied_beforehand(region, target)
        cases = [functools.partial(run_case, case, values, copied) for case in range(region.case_count)]
        return switch_on(first, values, cases, in_place.first_case(region, target))

    return Offer.replaying(branch, inputs, at=first.eqn, replaces=region.nodes, outputs=outputs)


def _run_case(region: Region, nodes: Sequence[int], case: int, values: ir.Values) -> None:
    """Replay what one case needs. Values that hold the predicate become constants."""
    choices = {choice.eqn: choice for choice in region.choices}

    def decided(var: ir.Var) -> Any:
        value = region.choices[0].value_of(var, case)
        return None if value is None else ir.full_like(var, value)

    def rule(eqn: ir.Eqn) -> list[Any] | None:
        if eqn in choices:
            return _take_arm(choices[eqn], case, values)
        constant = decided(eqn.outvars[0]) if len(eqn.outvars) == 1 else None
        return None if constant is None else [constant]

    needed = [region.graph.eqns[node] for node in nodes if case in region.cases.get(node, [case])]
    read = [atom for eqn in needed for atom in (choices[eqn].needs[case] if eqn in choices else eqn.invars)]
    for var in ir.free_variables([], read):
        if var in values and (constant := decided(var)) is not None:
            values[var] = constant
    values.replay(needed, rule)


def _take_arm(choice: Choice, case: int, values: ir.Values) -> list[Any]:
    """The results of a choice in one case."""
    eqn, arm = choice.eqn, choice.arms[case]
    if choice.kind == "gate" and arm == 0:
        results = [ir.full_like(var, 0) for var in eqn.outvars]
    elif choice.kind == "gate":
        results = ir.bind(eqn, values.read_all(eqn.invars))
    elif choice.kind == "select":
        results = [values.read(eqn.invars[1 + arm])]
    else:
        branch = eqn.params["branches"][arm]
        # What only other branches read may not have been computed.
        operands = [atom.val if isinstance(atom, ir.Literal) else values.get(atom) for atom in eqn.invars[1:]]
        inner = ir.Values.entering(branch, operands)
        inner.replay(branch.eqns)
        results = inner.read_all(branch.outvars)
    return [ir.with_weak_type(result, ir.aval(var).weak_type) for result, var in zip(results, eqn.outvars)]
