"""Work back from the readers of parts, and decide for each equation which part of it runs."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import effects
from jaxpasses.analysis.demand.spans import WHOLE, Part, hull
from jaxpasses.analysis.demand.walk import Demand
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit.branching import branch_number
from jaxpasses.passes.parts import cuts, readers, scans, shifts, sorts, supports, taking
from jaxpasses.passes.parts.cuts import Cut, CutRule, PartsPlan, Request, Wanted
from jaxpasses.passes.parts.pricing import Prices
from jaxpasses.passes.parts.supports import Supports
from jaxpasses.targets import Target
from jaxpasses.targets.model import hoisting
from jaxpasses.targets.prices.parts import LARGEST_SHARE, MOST_PIECES


class PartsPlanner:
    def __init__(self, graph: Graph, target: Target, known: Supports, left_whole: Collection[int] = ()) -> None:
        self._graph, self._target, self._supports, self._left_whole = graph, target, known, left_whole
        self._demand = Demand[Part](graph.order)
        self._returned: Collection[ir.Var] = graph.order.results
        self._done_once = hoisting.done_once(graph)
        self._plan = PartsPlan(graph)

    def from_readers(self, nodes: Iterable[int]) -> PartsPlan:
        order = self._graph.order
        for node in (*nodes, *(node for var in self._supports for node in (order.node_of[var], *order.readers[var]))):
            self._demand.visit(node)
        return self._sweep()

    def from_results(self, wanted: Wanted) -> PartsPlan:
        self._returned = ()
        for atom, part in zip(self._graph.jaxpr.outvars, wanted):
            self._demand.ask(atom, WHOLE if part is None else part)
        return self._sweep()

    def _sweep(self) -> PartsPlan:
        graph, demand = self._graph, self._demand
        for node in demand:
            eqn = graph.eqns[node]
            # Before `pvary` a value is the same on all devices, and a part cut at a per-device position is not.
            if not graph.order.pure[node] or eqn.primitive.name == "pvary" or not supports.is_plain(eqn):
                continue
            if (found := self._cuts(node, eqn)) is None:
                continue
            self._plan.cuts[node] = found
            demand.take_in(node)
            for producer in graph.order.producers(eqn.invars):
                demand.visit(producer)
            for cut in found:
                for atom, part in cut.needs:
                    demand.ask(atom, part)
        self._plan.cuts = dict(sorted(self._plan.cuts.items()))
        return self._plan

    def _cuts(self, node: int, eqn: ir.Eqn) -> list[Cut] | None:
        wanted = [self._wanted(var, node) for var in eqn.outvars]
        if not any(wanted):
            return []
        if node not in self._left_whole and (cut := self._where_not_zero(eqn, wanted)):
            self._plan.sparse.add(node)
            return [cut]
        found = self._cut_each(node, eqn, wanted)
        if found is None and len(wanted[0]) > 1 and len(wanted) == 1:
            return self._cut_each(node, eqn, [[hull(wanted[0])]])
        return found

    def _wanted(self, var: ir.Var, node: int) -> list[Part]:
        """A few parts that between them hold all that is read of a value."""
        if var in self._returned or not self._demand.has_taken_in(var):
            return [WHOLE]
        parts = self._demand.parts_of(var)
        if node in self._left_whole:
            return [WHOLE] if parts else []
        # XLA does this work once, and would do it for each run-time position.
        return _covering([part.fixed() for part in parts] if node in self._done_once else parts)

    def _cut_each(self, node: int, eqn: ir.Eqn, wanted: Sequence[list[Part]]) -> list[Cut] | None:
        jobs: list[Wanted]
        if len(wanted) == 1 or eqn.primitive.name in readers.SEPARATE:
            jobs = [
                [part if i == j else None for j in range(len(wanted))] for i, some in enumerate(wanted) for part in some
            ]
        else:
            jobs = [[hull(parts) if parts else None for parts in wanted]]
        found = []
        for job in jobs:
            request = Request(eqn, job, self._graph, self._target)
            cut = self._cut(request)
            if cut is None or any(made != part for made, part in zip(cut.made, job)):
                self._plan.stops[node] = request
            if cut is None:
                return None
            found.append(cut)
        repeats = len(wanted) == 1 and len(found) > 1 and sum(cut.parts[0].share for cut in found) > LARGEST_SHARE
        return None if repeats else found

    def _cut(self, request: Request) -> Cut | None:
        eqn, graph = request.eqn, self._graph
        if eqn.primitive.name not in readers.RULES and not any(request.wanted):
            return None
        rule = _RULES.get(eqn.primitive.name, cuts.along_labels)
        cut = supports.what_was_placed(eqn, request.part, graph) or rule(request)
        if cut is None:
            return None
        # Where a rule gave up one of several axes, rows along the others may be more than the whole.
        settled = [None if part is None else _covering([part])[0] for part in cut.made]
        if settled != list(cut.made):
            return self._cut(request._replace(wanted=settled))
        # What lies beyond the ends could give a NaN, which a derivative would not drop, or keep a loop from ending.
        is_delicate = graph.differentiable or effects.may_hang(eqn)
        return None if is_delicate and any(part.overhangs for _, part in cut.asks) else cut

    def _where_not_zero(self, eqn: ir.Eqn, wanted: Sequence[list[Part]]) -> Cut | None:
        """The cut that makes only what is not zero, if that is less than what is wanted."""
        if not self._supports:
            return None
        share = max(sum(part.share for part in parts) for parts in wanted)
        cut = supports.shorter_sum(eqn, self._supports, self._graph)
        if cut and min(part.share for _, part in cut.asks) < share:
            return cut
        job = [self._supports.get(var, WHOLE) if parts else None for var, parts in zip(eqn.outvars, wanted)]
        if min(part.share for part in job if part is not None) >= share:
            return None
        return self._cut(Request(eqn, job, self._graph, self._target))


def _covering(parts: Sequence[Part]) -> list[Part]:
    covers: list[Part] = []
    for part in map(Part.settled, parts):
        for other in list(covers):
            both = hull([part, other])
            if both.share <= (part.share + other.share) * (1 + 1e-9):
                covers.remove(other)
                part = both
        covers.append(part)
        if len(covers) > MOST_PIECES:
            covers = [hull(covers)]
    return covers if sum(part.share for part in covers) <= LARGEST_SHARE else [WHOLE]


def _cond(request: Request) -> Cut | None:
    """Unless the parts pass through all branches, each branch takes them. It is cut when its own turn comes."""
    eqn, wanted = request.eqn, request.wanted
    cut = cuts.along_labels(request)
    if (cut and cut.made == wanted) or not ir.is_branch(eqn):
        return cut
    if len({origin.indices for part in wanted if part for origin in part.origins if origin.dims}) > 1:
        return cut
    inner = [
        PartsPlanner(request.graph.enter(body), request.target, {}).from_results(wanted) for body in ir.bodies(eqn)
    ]

    def branch(jaxpr: ir.Jaxpr, places: taking.Places, *operands: Any) -> list[Any]:
        results = zip(ir.evaluate(jaxpr, operands), wanted)
        return [taking.window(result, part, places) for result, part in results if part is not None]

    def build(places: taking.Places, index: Any, *operands: Any) -> list[Any]:
        branches = [functools.partial(branch, jaxpr, places) for jaxpr in eqn.params["branches"]]
        return lax.switch(branch_number(index, len(branches)), branches, *operands)

    def saving(target: Target) -> float:
        return target.of_branches([max(Prices(plan, target).net(plan.cuts), 0.0) for plan in inner])

    return Cut(wanted, [(atom, WHOLE) for atom in eqn.invars], build, saving=saving)


_RULES: dict[str, CutRule] = {**readers.RULES, **shifts.RULES, **sorts.RULES, "cond": _cond, "scan": scans.fewer_rows}
