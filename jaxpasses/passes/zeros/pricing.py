"""The best grouping and chunk for a plan, and whether it needs the original beside it."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence

from jaxpasses import ir
from jaxpasses.analysis.maskings import Ties
from jaxpasses.analysis.regions import expansion
from jaxpasses.passes.zeros.planning import Plan
from jaxpasses.targets import Gain, Target, hoisting, lanes, rows
from jaxpasses.targets.rows import Moved, RowCosts


@dataclasses.dataclass(frozen=True)
class Priced:
    """A plan on one target.

    Attributes:
        given_chunk: The user's choice, if any.
        share: How much of the grid is expected to be flagged.
    """

    plan: Plan
    target: Target
    given_chunk: int | None
    share: float

    @functools.cached_property
    def whole(self) -> float:
        """The time of the work as it was written."""
        return self.target.timing(self.plan.graph.jaxpr).total(cut.eqn for cut in self.plan.cuts.values())

    @functools.cached_property
    def costs(self) -> RowCosts:
        plan, grid, total = self.plan, self.plan.grid, RowCosts()

        def moved(parts: Iterable[tuple[ir.Var, Ties]]) -> list[Moved]:
            return [Moved(var, ties, grid.lead(ties) is not None) for var, ties in parts]

        for stage in plan.stages:
            eqns, shape = [cut.eqn for cut in stage.steps], (grid.groups, grid.rows)
            total += rows.stage_costs(eqns, moved(stage.taken), moved(stage.outputs), shape, plan.graph, self.target)
        return total

    @functools.cached_property
    def chunk(self) -> int:
        grid = self.plan.grid
        if self.given_chunk:
            return min(self.given_chunk, grid.rows)
        return self.costs.best_chunk(self.share * grid.size, grid.groups, grid.rows)

    def time(self, flagged: float) -> float:
        return self.costs.time(flagged, self.plan.grid.groups, self.plan.grid.rows, self.chunk)

    @property
    def usual_time(self) -> float:
        return self.time(self.share * self.plan.grid.size)

    @property
    def most_chunks(self) -> int:
        return self.costs.most_chunks(self.whole, self.plan.grid.groups, self.chunk)

    def gain(self, target: Target, *, is_guarded: bool) -> Gain:
        priced = dataclasses.replace(self, target=target) if target is not self.target else self
        if not is_guarded:
            return Gain(priced.whole - priced.usual_time, priced.costs.start)
        plan, graph = self.plan, self.plan.graph
        nodes = sorted(plan.between.union(plan.cuts))
        inputs = [var for var in ir.free_variables([graph.eqns[node] for node in nodes]) if not expansion(var, graph)]
        results = [var for var in graph.order.escaping(nodes) if var not in graph.order.results]
        cost = target.branch + lanes.counting(plan.grid.mask.size, target)
        cost += hoisting.storing_anew([*inputs, *results], graph, target)
        saving = priced.whole - priced.usual_time if priced.most_chunks > 0 else 0.0
        return Gain(saving, cost, cost + hoisting.lost_conversions(nodes, graph, target))


def expected_share(plan: Plan, siblings: int) -> float:
    """A family's flags are taken to be spread evenly over its masks."""
    grid = plan.grid
    return min(grid.mask.most / (siblings * grid.size), rows.USUAL_SHARE * 3) if grid.mask.most < siblings * grid.size else rows.USUAL_SHARE


def never_slower(family: Sequence[Priced]) -> bool:
    """Whether masks that exclude each other win together even if all their flags fall on the slowest."""
    by_mask = collections.defaultdict(list)
    for priced in family:
        by_mask[priced.plan.grid.mask, priced.plan.grid.picks].append(priced)
    left, worst = max(priced.plan.grid.mask.most for priced in family), 0.0

    def for_each_flag(same: Sequence[Priced]) -> float:
        return sum(priced.costs.chunk_time(priced.chunk) / priced.chunk for priced in same)

    for same in sorted(by_mask.values(), key=for_each_flag, reverse=True):
        flagged = min(left, min(priced.plan.grid.size for priced in same))
        worst += sum(priced.time(max(min(left, priced.plan.grid.size), priced.plan.grid.rows > 1)) for priced in same)
        left -= flagged
    return worst <= rows.MARGIN * sum(priced.whole for priced in family)
