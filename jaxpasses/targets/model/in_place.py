"""When XLA copies a buffer that passes through a cond."""

from __future__ import annotations

import enum
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.choices import Choice
from jaxpasses.analysis.demand.regions import Region
from jaxpasses.analysis.graph import Graph
from jaxpasses.targets.model import releases
from jaxpasses.targets.model.fusion import fusion_of
from jaxpasses.targets.model.target import Target

_NOTABLE_COPY = 0.02


class Use(enum.Enum):
    """How a branch makes one of its results."""

    PASSES = enum.auto()  # an operand, as it is
    WRITES = enum.auto()  # an operand, with a part changed
    COMPUTES = enum.auto()
    FILLS = enum.auto()  # a constant


# For one result, its use in each case.
Uses = Sequence[Use]


def first_case(region: Region, target: Target) -> int:
    """The case to put first, so that the least is copied."""
    results = list(_results(region))

    def copied(first: int) -> float:
        return sum(_copies(_starting_with(first, uses), target) * ir.nbytes(var) for _, var, uses in results)

    # With nothing to choose, the branches keep the order of the first choice's own.
    own = region.choices[0].arms.index(0)
    return min(range(region.case_count), key=lambda case: (copied(case), case != own))


def added_copies(region: Region, target: Target) -> dict[int, float]:
    """By the node of each choice, the time of the copies that one cond for the region adds to those it has now."""
    first = first_case(region, target)
    added = dict.fromkeys((choice.node for choice in region.choices), 0.0)
    for choice, var, uses in _results(region):
        copies = _copies(_starting_with(first, uses), target)
        if choice.kind == "cond":
            own = _own_uses(choice.eqn, var)
            copies -= _copies(own, target)
            # Work that joins a branch which passed a carry through is written elsewhere, and copied back.
            joins = any(own[arm] is Use.PASSES and use is Use.COMPUTES for arm, use in zip(choice.arms, uses))
            if joins and is_carried(var, region.graph) and _holds_unfused(choice.eqn):
                copies = max(copies, 1)
        elif is_carried(var, region.graph) and Use.COMPUTES in uses and _reads_unfused(region):
            copies = max(copies, 1)
        added[choice.node] += copies * target.copying([var])
    return added


def own_copies(cond: ir.Eqn, var: ir.Var, target: Target) -> int:
    """How often XLA copies one result of a cond as it stands."""
    return _copies(_own_uses(cond, var), target)


def copies_with_first(cond: ir.Eqn, first: int, graph: Graph, target: Target) -> float:
    """The time to copy a cond's carries, if its branches are rotated so that this one comes first."""
    carried = [var for var in cond.outvars if is_carried(var, graph)]
    return sum(_copies(_starting_with(first, _own_uses(cond, var)), target) * target.copying([var]) for var in carried)


def is_carried(var: ir.Var, graph: Graph) -> bool:
    return (graph.scope.invariant is not None or graph.scope.in_callers_loop) and var in graph.order.results


def copied_beforehand(region: Region, target: Target) -> set[ir.Var]:
    """The results for which every case would pay a copy, because one case passes an argument of the program through.

    XLA overwrites no argument, so it copies that one before the branch. A copy that is small beside the skipped work
    is left to happen, since it vanishes if the argument is donated.
    """
    graph = region.graph
    if graph.outer or graph.scope.in_callers_loop or target.platform != "cpu":
        return set()
    arguments = {*graph.jaxpr.invars, *graph.jaxpr.constvars}
    passing = {
        var
        for choice, var, uses in _results(region)
        if var in graph.order.results
        and Use.COMPUTES in uses
        and Use.WRITES not in uses
        and not arguments.isdisjoint(ir.variables(atom for needs in choice.needs for atom in needs))
    }
    skipped = target.timing(graph.jaxpr).total(graph.eqns[node] for node in region.skippable)
    return passing if target.copying(passing) > _NOTABLE_COPY * skipped else set()


def _reads_unfused(region: Region) -> bool:
    """A select can overwrite the carry that it reads. A product in a branch cannot, so its result is copied back."""
    return any(region.graph.eqns[node].primitive.name not in families.FUSIBLE for node in region.skippable)


def _holds_unfused(cond: ir.Eqn) -> bool:
    return any(not families.FUSIBLE.issuperset(ir.primitives_within(branch)) for branch in cond.params["branches"])


def _copies(uses: Uses, target: Target) -> int:
    if not releases.copies_around_branches(target):
        return 0
    if Use.PASSES in uses[1:] and uses.count(Use.PASSES) < len(uses):
        return 2
    if Use.WRITES in uses:
        others = [use for use in uses if use is not Use.PASSES and use is not Use.FILLS]
        return 2 if len(others) > 1 else int(uses[0] is Use.FILLS)
    return 0


def _starting_with(first: int, uses: Uses) -> Uses:
    return [*uses[first:], *uses[:first]]


def _results(region: Region) -> list[tuple[Choice, ir.Var, Uses]]:
    """The results of the choices that leave the region."""
    leaving, choices = set(region.results), {choice.eqn: choice for choice in region.choices}
    return [
        (choice, var, [_use(var, case, region, choices) for case in range(region.case_count)])
        for choice in region.choices
        for var in choice.eqn.outvars
        if var in leaving
    ]


def _use(atom: ir.Atom, case: int, region: Region, choices: dict[ir.Eqn, Choice]) -> Use:
    """Follow a result back through the writes and the choices of one case."""
    graph, use = region.graph, Use.PASSES
    while isinstance(atom, ir.Var) and graph.order.node_of.get(atom) in region.cases:
        eqn = graph.eqns[graph.order.node_of[atom]]
        choice = choices.get(eqn)
        if choice and choice.kind == "select":
            atom = eqn.invars[1 + choice.arms[case]]
        elif choice and choice.kind == "cond":
            step, position = _use_in_branch(eqn.params["branches"][choice.arms[case]], eqn.outvars.index(atom))
            if position is None:
                return step
            atom, use = eqn.invars[1 + position], step if step is Use.WRITES else use
        elif eqn.primitive.name in families.WRITES:
            atom, use = eqn.invars[0], Use.WRITES
        else:
            return Use.FILLS if choice and choice.arms[case] == 0 else Use.COMPUTES
    return Use.FILLS if graph.constant(atom) is not None else use


def _own_uses(cond: ir.Eqn, var: ir.Var) -> Uses:
    return [_use_in_branch(branch, cond.outvars.index(var))[0] for branch in cond.params["branches"]]


def _use_in_branch(branch: ir.Jaxpr, result: int) -> tuple[Use, int | None]:
    """How a branch makes a result, and from which of its inputs if it passes or writes one."""
    atom, use = branch.outvars[result], Use.PASSES
    producers = fusion_of(branch.jaxpr).producer
    while isinstance(atom, ir.Var) and (eqn := producers.get(atom)):
        if eqn.primitive.name not in families.WRITES:
            return Use.COMPUTES if ir.variables(eqn.invars) else Use.FILLS, None
        atom, use = eqn.invars[0], Use.WRITES
    return (use, branch.invars.index(atom)) if atom in branch.invars else (Use.FILLS, None)
