"""Never store a large value that is only reduced.

    logsumexp(x @ w, -1)   ->   for each block of x's rows: logsumexp(block @ w, -1)

Legal along an axis whose positions stay apart, up to where they are reduced. Only sums change their order.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis.marks import BLOCKS
from jaxpasses.context import Context
from jaxpasses.passes.tiling import looping
from jaxpasses.passes.tiling.planning import BlockLoop, Stage, plan
from jaxpasses.passes.tiling.regions import Region
from jaxpasses.rewriting import Hazard, Miss, Note, Offer, Pass, Proposal, Rule, Site
from jaxpasses.rewriting.wording import megabytes, named
from jaxpasses.targets import Gain, Target, for_platform
from jaxpasses.targets.model import memory
from jaxpasses.targets.prices import tiles as prices

_MOST_FAILURES = 2


@dataclasses.dataclass(frozen=True)
class TileLargeValues(Pass):
    """Compute large values a block at a time, and keep only what is reduced from them.

    Attributes:
        max_scratch: The bytes of scratch memory to stay under, even at a cost in time.
        min_gain: How many times their cost the blocks must save, where memory is not short. 0 takes every legal chance.
    """

    max_scratch: float | None = None
    min_gain: float = 1.5
    _runs_last = True

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")
        if self.max_scratch is not None:
            self._require_at_least(1, "max_scratch")

    def _rules(self, target: Target) -> Sequence[Rule]:
        # A block that is still large is cut again, along another axis.
        return [Rule(None, self._propose, self.min_gain, avoids=[] if self.min_gain else [BLOCKS])]

    def _rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> tuple[ir.Jaxpr, list[Note]]:
        result, notes = super()._rewrite(jaxpr, context)
        if self.max_scratch and result is jaxpr:
            held = memory.held_at_peak(jaxpr, for_platform(context.platform))
            if (peak := memory.bytes_of(held)) > self.max_scratch:
                var, eqn = held[0]
                reason = f"about {megabytes(peak)} of scratch memory remain, over the limit of "
                reason += f"{megabytes(self.max_scratch)}; the largest value is this {_described(var)}"
                notes.append(Note(eqn, reason, applied=False))
        return result, notes

    def _propose(self, site: Site) -> Iterator[Proposal]:
        graph, least = site.graph, prices.least_bytes(site.target, self.max_scratch) if self.min_gain else 1
        made = (var for eqn in graph.eqns if not site.rule.leaves_alone(eqn) for var in eqn.outvars)
        if not (large := [var for var in made if ir.has_static_shape(var) and ir.nbytes(var) >= least]):
            return
        costs = prices.Memory(graph.jaxpr, graph.scope, site.target, self.max_scratch)
        if self.min_gain and not costs.is_worth_a_look:
            return
        seen: set[tuple[ir.Var, int]] = set()
        # The layers of a model are alike, so what fails in one is not planned again for each.
        failures = collections.Counter[object]()
        for seed in sorted(large, key=ir.nbytes, reverse=True):
            node = graph.order.node_of[seed]
            kind = seed.aval, graph.eqns[node].primitive
            is_held = memory.is_held(seed, graph.jaxpr, site.target) or not self.min_gain
            if not is_held or seed in graph.order.results or node in site.fixed or failures[kind] >= _MOST_FAILURES:
                continue
            axes = [axis for axis, size in enumerate(ir.shape(seed)) if size > 1 and (seed, axis) not in seen]
            if regions := [Region(graph, seed, axis, site.fixed) for axis in axes]:
                seen.update(*(region.seen for region in regions))
                yield self._best(seed, regions, costs, site)
                failures[kind] += node not in site.claimed

    def _best(self, seed: ir.Var, regions: Sequence[Region], costs: prices.Memory, site: Site) -> Proposal:
        tilings = [_Tiling(region, stages, costs) for region in regions if region.cuts and (stages := plan(region))]
        if tilings := [one for one in tilings if seed in one.unstored and (one.price.frees or not self.min_gain)]:
            best = max(tilings, key=lambda one: one.price.merit)
            return self._offer(best, seed)
        obstacles = [eqn for region in regions for eqn in region.obstacles]
        if not obstacles or ir.nbytes(seed) < prices.NOTABLE_BYTES:
            return None
        reason = f"this {_described(seed)} is stored whole, because of {named(max(obstacles, key=obstacles.count))}"
        return Miss(reason, at=site.graph.producer(seed))

    def _offer(self, tiling: _Tiling, seed: ir.Var) -> Offer:
        graph, price = tiling.region.graph, tiling.price
        sizes = price.sizes if self.min_gain else [math.ceil(loop.count / 3) for loop in tiling.loops]
        size_of = dict(zip(map(id, tiling.loops), sizes))

        def build(stage: Stage, values: ir.Values) -> list[Any]:
            with BLOCKS.scope():
                return [x for loop in stage.loops for x in looping.run(loop, size_of[id(loop)], values, graph)]

        first, *later = (
            Offer.replaying(
                functools.partial(build, stage),
                [var for loop in stage.loops for var in loop.reads],
                at=graph.producer(seed),
                replaces=stage.nodes,
                outputs=stage.outputs,
                hazards=Hazard.INDEXES,
            )
            for stage in tiling.stages
        )
        blocks = math.ceil(tiling.loops[0].count / sizes[0])
        remark = f"this {_described(seed)} is never stored; it is computed in {blocks} blocks"
        if len(tiling.loops) > 1:
            remark += f", by each of {len(tiling.loops)} loops that needs it"
        copies = sum(len(loop.steps) * (1 + bool(loop.count % size)) for loop, size in zip(tiling.loops, sizes))
        return dataclasses.replace(
            first,
            remark=remark,
            companions=later,
            price=None if price.is_needed or not self.min_gain else functools.partial(_on, price.gain, tiling),
            growth=max(copies - len(tiling.region.cuts), 0),
        )


def _on(gain: Gain, tiling: _Tiling, target: Target) -> Gain:
    return gain if target.platform == tiling.costs.target.platform else Gain(0, 0)


@dataclasses.dataclass(frozen=True)
class _Tiling:
    region: Region
    stages: Sequence[Stage]
    costs: prices.Memory

    @functools.cached_property
    def loops(self) -> list[BlockLoop]:
        return [loop for stage in self.stages for loop in stage.loops]

    @functools.cached_property
    def unstored(self) -> set[ir.Var]:
        made = {var for cut in self.region.cuts.values() for var in cut.eqn.outvars}
        return made.difference(*(loop.outputs for loop in self.loops))

    @functools.cached_property
    def price(self) -> prices.Price:
        loops = [prices.Blocks(one.count, one.eqns, one.taken, one.shared, *_outputs(one)) for one in self.loops]
        return self.costs.price([self.region.cuts[node].eqn for node in sorted(self.region.cuts)], loops)


def _outputs(loop: BlockLoop) -> tuple[list[ir.Var], list[ir.Var]]:
    """Those that are written a block at a time, and the totals."""
    totals = [step.cut.eqn.outvars[0] for step in loop.steps if step.cut.reduces]
    return [var for var in loop.outputs if var not in totals], totals


def _described(var: ir.Var) -> str:
    return f"{ir.aval(var).str_short()} of {megabytes(ir.nbytes(var))}"
