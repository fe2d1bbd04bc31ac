"""Run only the rows that a mask lets count, in the forward pass and in the backward one.

    (mask * loss(x @ w)).sum()                      ->   loss(x[i] @ w).sum(), for a chunk `i` of the flagged rows
    einsum("te,ted->td", gates, experts(x))         ->   out.at[i].add(gates[i, e] * expert_e(x[i])), for each e

Legal for pure work in which rows stay apart, if its results are zero off the mask, are needed only on it, or are summed
over it. The loops make as many trips as there are flags, so no row is ever dropped. Unless the flags are known to be
few, the original stands in a second branch.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families as kinds, masks
from jaxpasses.analysis.marks import ALL_LANES, ATTENTION_WINDOW, FLAGGED_LANES, FLAGGED_ROWS, PADDING
from jaxpasses.analysis.regions import with_expansions
from jaxpasses.passes.zeros import pricing
from jaxpasses.passes.zeros.chunks import Chunks
from jaxpasses.passes.zeros.grids import Grid
from jaxpasses.passes.zeros.planning import Plan, Planner, Stage
from jaxpasses.passes.zeros.pricing import Priced
from jaxpasses.rewriting import Hazard, Pass, Proposal, Refusal, Rewrite, Rule, Site
from jaxpasses.rewriting.wording import named, plural
from jaxpasses.targets import Target, rows

_MARKS = [ALL_LANES, ATTENTION_WINDOW, FLAGGED_LANES, FLAGGED_ROWS]
_HAZARDS = Hazard.DROPS_NAN | Hazard.INDEXES | Hazard.BRANCHES | Hazard.NO_DERIVATIVE


@dataclasses.dataclass(frozen=True)
class SkipZeros(Pass):
    """Follow the zeros of a mask or of a router's gates, and run the work around them on the flagged rows only.

    Attributes:
        chunk: How many rows run at a time. The default depends on the work.
        min_gain: The work that is skipped must take this many times what it costs to begin. 0 takes every chance.
    """

    chunk: int | None = None
    min_gain: float = 4.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")
        if self.chunk is not None:
            self._require_at_least(1, "chunk", whole=True)

    def _rules(self, target: Target) -> Sequence[Rule]:
        primitives = {"dot_general", "gather", "mul", "select_n"}
        return [Rule(primitives, self._propose, self.min_gain, avoids=_MARKS)]

    def _propose(self, site: Site) -> Iterator[Proposal]:
        graph = site.graph
        if self.min_gain and site.share_of_program(site.timing.of_body) < rows.LEAST_SHARE:
            return
        marked = {node for node, eqn in enumerate(graph.eqns) if any(mark.is_on(eqn) for mark in _MARKS)}
        planner = Planner(graph, marked | site.fixed)
        families: dict[Hashable, list[Grid]] = collections.defaultdict(list)
        for grid, nodes in planner.grids.items():
            if self._is_promising(grid, nodes, site):
                families[grid.mask.family].append(grid)

        def time(grids: Sequence[Grid]) -> float:
            return site.timing.total(graph.eqns[node] for grid in grids for node in planner.grids[grid])

        guarded = []
        for grids in sorted(families.values(), key=time, reverse=True):
            family = self._plan(sorted(grids, key=lambda grid: -time([grid])), planner, site)
            if family and pricing.never_slower(family) and not all(_needs_no_more_than_selects(p.plan) for p in family):
                yield from map(functools.partial(_in_stages, site=site), family)
            else:
                guarded += family
        for priced in guarded:
            is_fair_share = site.share_of_program(priced.whole) >= rows.LEAST_SHARE_UNDER_A_BRANCH
            if (is_fair_share or not self.min_gain) and not _needs_no_more_than_selects(priced.plan):
                yield _under_a_branch(priced, site)

    def _is_promising(self, grid: Grid, nodes: Sequence[int], site: Site) -> bool:
        graph, source = site.graph, grid.mask.source
        maker = graph.producer(source)
        if not ir.is_unsharded(source) or (maker and PADDING.is_on(maker)):
            return False
        seconds = site.timing.total(graph.eqns[node] for node in nodes)
        is_large = rows.is_worth_planning(seconds, grid.size, site.target)
        # Most rows pass a fixed pattern, such as a triangle.
        return not self.min_gain or (is_large and source not in graph.constants)

    def _plan(self, grids: Sequence[Grid], planner: Planner, site: Site) -> list[Priced]:
        """The best plan for each grid of one family, without overlaps."""
        family, taken = [], set(site.claimed)
        siblings = len({(grid.mask, grid.picks) for grid in grids})
        for grid in grids:
            plans = [plan for choice in planner.groupings(grid, site.timing.seconds) if (plan := planner.plan(choice, taken)).cuts]
            options = [Priced(plan, site.target, self.chunk, pricing.expected_share(plan, siblings)) for plan in plans]
            if self.min_gain:
                options = [one for one in options if not one.costs.moves_too_much(one.whole, grid.size)]
            if options:
                family.append(best := max(options, key=lambda one: one.whole - one.usual_time))
                taken.update(best.plan.cuts)
        return family


def _needs_no_more_than_selects(plan: Plan) -> bool:
    """Whether all the work ends in selects or products that read the flags themselves, as `CompactLanes` wants it."""
    graph, grid = plan.graph, plan.grid
    if grid.picks or grid.size < grid.mask.size or grid.group or plan.exceptions:
        return False

    def reads_flags(eqn: ir.Eqn) -> bool:
        if eqn.primitive.name == "select_n":
            return eqn.invars[0] is not None and any(
                (placed := masks.taking_case(eqn, case, graph)) and placed.mask == grid.mask for case in range(len(eqn.invars) - 1)
            )
        zeros = graph.zero_where(eqn.outvars[0]) if eqn.primitive.name == "mul" else ()
        return any(zero.origin is eqn and zero.key == grid.mask and graph.range(zero.operand).is_flag for zero in zeros)

    private: set[int] = set()
    for node in sorted(plan.cuts, reverse=True):
        if graph.order.after[node] and all(other in private or reads_flags(graph.eqns[other]) for other in graph.order.after[node]):
            private.add(node)
    return all(node in private for node, cut in plan.cuts.items() if cut.eqn.primitive.name not in kinds.FUSIBLE | kinds.REDUCTIONS)


def _in_stages(priced: Priced, site: Site) -> Proposal:
    """Each stage takes the place of its own work, and whatever lies between them stays."""
    plan, parts, replaced = priced.plan, [], set[int]()
    for stage in plan.stages:
        nodes = [node for node in stage.nodes if node not in replaced]
        replaced.update(nodes)
        parts.append(
            Rewrite.replaying(
                functools.partial(_one_stage, plan, stage, priced.chunk),
                [*plan.flag_sources, *(var for var, _ in stage.taken)],
                at=_heaviest(nodes, site),
                replaces=nodes,
                outputs=[var for var, _ in stage.outputs],
                awaits=plan.flag_sources,
                hazards=_HAZARDS,
            )
        )
    price = functools.partial(priced.gain, is_guarded=False)
    return dataclasses.replace(parts[0], remark=_describe(priced, site), price=price, companions=parts[1:])


def _one_stage(plan: Plan, stage: Stage, chunk: int, values: ir.Values) -> list[Any]:
    return Chunks(plan, stage, chunk).run(plan.grid.flags(values, plan.exceptions), values)


def _under_a_branch(priced: Priced, site: Site) -> Proposal:
    """The original keeps its forward values for its backward pass, so the branch holds both and all between them."""
    plan, graph, chunk = priced.plan, site.graph, priced.chunk
    nodes, at = sorted(plan.between.union(plan.cuts)), _heaviest(plan.cuts, site)
    if not set(nodes).isdisjoint(graph.order.producers(plan.flag_sources)):
        return None
    if effect := next((graph.eqns[node] for node in nodes if not graph.order.pure[node]), None):
        return Refusal(f"only flagged rows of this work count, but {named(effect)} stands in its midst", at=at)
    most = priced.most_chunks if site.rule.min_gain else max(plan.grid.size // (2 * chunk), 1)
    outputs, taken = graph.order.escaping(nodes), [var for stage in plan.stages for var, _ in stage.taken]
    original = [graph.eqns[node] for node in with_expansions(graph, nodes)]
    made = {var for node in nodes for var in graph.eqns[node].outvars}

    def results(values: ir.Values) -> list[Any]:
        return [ir.with_weak_type(value, False) for value in values.read_all(outputs)]

    def on_all_rows(values: ir.Values) -> list[Any]:
        with ALL_LANES.scope():
            values.replay(original)
        return results(values)

    def on_flagged_rows(flags: Any, values: ir.Values) -> list[Any]:
        stages = {stage.level: stage for stage in plan.stages}
        for level in range(max(plan.levels.values()) + 1):
            values.replay(graph.eqns[node] for node in sorted(plan.between) if plan.levels[node] == level)
            if stage := stages.get(level):
                found = Chunks(plan, stage, chunk).run(flags, values)
                values.update((var, ir.with_weak_type(x, ir.aval(var).weak_type)) for (var, _), x in zip(stage.outputs, found))
        return results(values)

    def build(values: ir.Values) -> list[Any]:
        flags = plan.grid.flags(values, plan.exceptions)
        chunks = ((flags.sum(1, dtype=jnp.int32) + (chunk - 1)) // chunk).sum()
        return lax.cond(chunks <= most, lambda: on_flagged_rows(flags, values.fork()), lambda: on_all_rows(values.fork()))

    reads = [*plan.flag_sources, *taken, *ir.free_variables(original), *ir.free_variables([graph.eqns[n] for n in nodes])]
    return Rewrite.replaying(
        build,
        [var for var in reads if var not in made],
        f"{_describe(priced, site)}, when up to {min(most * chunk, plan.grid.size)} are flagged",
        at=at,
        replaces=nodes,
        outputs=outputs,
        awaits=plan.flag_sources,
        price=functools.partial(priced.gain, is_guarded=True),
        hazards=_HAZARDS | Hazard.NESTS,
        growth=sum(ir.code_size(graph.eqns[node]) for node in nodes),
    )


def _heaviest(nodes: Any, site: Site) -> ir.Eqn:
    return max((site.graph.eqns[node] for node in sorted(nodes)), key=site.timing.seconds)


def _describe(priced: Priced, site: Site) -> str:
    grid, share = priced.plan.grid, site.share_of_body(priced.whole)
    each = f" in each of {grid.groups} groups" if grid.group else ""
    where = f"the flagged ones of {plural(grid.rows, 'row')}{each}, {priced.chunk} at a time"
    return f"{share:.0%} of the surrounding work runs only on {where}"
