"""Run an arm of a per-lane select only on the lanes that take it.

    where(p[:, None], f(x), y)   ->   y.at[i].set(f(x[i])), for a chunk `i` of the flagged lanes at a time

Legal for the pure work that only this arm uses and in which lanes stay apart. Work that mixes lanes runs
on all of them, and is skipped only when none is flagged. When many are, the arm runs as it was written.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis import cost, devices
from jaxpasses.analysis.axes import AxisTable, Slicing, has_rule, plan_slicing
from jaxpasses.analysis.choices import Choice
from jaxpasses.analysis.compaction import ChunkCosts, Tier
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.lanes import Lanes, choices_by_flags
from jaxpasses.analysis.marks import ALL_LANES, ATTENTION_WINDOW, FLAGGED_LANES
from jaxpasses.analysis.regions import Region, independent_regions
from jaxpasses.analysis.terms import Terms
from jaxpasses.context import Context
from jaxpasses.passes import _branching
from jaxpasses.passes._base import Pass, memory_note, plural
from jaxpasses.passes._lane_loop import Arm, Compaction

# A compacted arm is compiled again. So it must be a fair share of the program's time, and all such arms
# together may add only so much to its code.
_LEAST_SHARE = 0.05
_MOST_GROWTH, _FREE_GROWTH = 0.5, 400
_MAX_DEPTH = 4
_HIDING_FILL = -1e4
_SHORT_ARM, _LARGE_ARM = 100, 500  # equations


@dataclasses.dataclass
class _Program:
    """What one run of the pass shares between bodies."""

    table: AxisTable
    least_time: float
    spare_code: float


@dataclasses.dataclass(frozen=True)
class CompactLanes(Pass):
    """Gather the lanes that take a dear arm, run it on them in chunks, and scatter the results back.

    Attributes:
        chunk: How many lanes run at a time. The default depends on the arm.
        max_share: The largest share of flagged lanes that is still compacted. The default depends on the arm.
        min_gain: The arm must take this many times what it costs to count the flags and branch.
            0 takes every arm.
    """

    chunk: int | None = None
    max_share: float | None = None
    min_gain: float = 8.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain", *["max_share"] * (self.max_share is not None))
        self._require_at_least(1, *["chunk"] * (self.chunk is not None), whole=True)

    def rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        if not any(map(_may_be_masked, ir.walk(jaxpr))):
            return jaxpr
        least = _LEAST_SHARE * cost.machine(context.platform).longest(jaxpr.eqns) if self.min_gain else 0.0
        added = sum(ir.code_size(eqn) for eqn in ir.walk(jaxpr) if FLAGGED_LANES.is_on(eqn))
        written = sum(map(ir.code_size, jaxpr.eqns)) - added
        program = _Program(AxisTable(), least, max(_FREE_GROWTH, _MOST_GROWTH * written) - added)
        return ir.rewrite_everywhere(jaxpr, functools.partial(self._rewrite_body, context, program))

    def _rewrite_body(self, context: Context, program: _Program, jaxpr: ir.Jaxpr, scope: ir.Scope) -> ir.Jaxpr:
        is_narrow = FLAGGED_LANES.is_around(scope) or ATTENTION_WINDOW.is_around(scope)
        if is_narrow or scope.branch_depth >= _MAX_DEPTH or not any(map(_may_be_masked, jaxpr.eqns)):
            return jaxpr
        machine, table = cost.machine(context.platform), program.table
        total, least = machine.total(jaxpr.eqns), program.least_time / max(scope.runs, 1)
        if total < least:
            return jaxpr
        graph = DependenceGraph.of(jaxpr, differentiable=context.differentiable)
        fixed = _branching.hoisted_nodes(graph, scope)
        constant = graph.loop_invariant(jaxpr.constvars) if self.min_gain else set()
        emitters = {}
        for group, lanes in choices_by_flags(graph, Terms.of(jaxpr)):
            allowed = [c for c in group if c.node not in fixed and not ALL_LANES.is_on(c.eqn)]
            allowed = [c for c in allowed if not (context.strict and c.drops_nan)]
            cases = _seldom_taken(group, constant, graph) if self.min_gain else range(len(group[0].arms))
            if not cases:
                continue
            for region in independent_regions(graph, allowed, fixed):
                if fixed.isdisjoint(region.nodes) and (arms := self._arms(region, cases, lanes, table, least, context)):
                    if program.spare_code <= 0:
                        context.missed(region.choices[0].eqn, "other compacted arms have used up the compile time")
                        continue
                    program.spare_code -= sum(arm.code_size * len(arm.tiers) for arm in arms)
                    compaction = Compaction(region, lanes, arms, context.differentiable)
                    emitters[tuple(region.nodes)] = functools.partial(_emit, compaction, total, context)
                    fixed.update(region.nodes)
        return _branching.replace_groups(jaxpr, graph, emitters)

    def _arms(
        self,
        region: Region,
        cases: Sequence[int],
        lanes: dict[int, Lanes],
        table: AxisTable,
        least: float,
        context: Context,
    ) -> list[Arm]:
        """Those of `cases` that are worth a branch."""
        machine, graph, first = cost.machine(context.platform), region.graph, region.choices[0]
        shape, results = lanes[first.node].shape, [choice.eqn.outvars[0] for choice in region.choices]
        least = max(2 * least / region.case_count, self.min_gain * _overhead(region, math.prod(shape), machine))
        varying, arms = ir.varying_axes(first.selector), []
        for case in cases:
            nodes = [node for node in region.skippable if case in region.cases[node]]
            time = machine.total(graph.eqns[node] for node in nodes)
            if not time or time < least:
                continue
            wanted = [(atom, lanes[choice.node].axes) for choice in region.choices for atom in choice.needs[case]]
            slicing = plan_slicing(graph, table, wanted, nodes, shape, lambda atom: ir.varying_axes(atom) >= varying)
            tiers = self._tiers(slicing, ChunkCosts.estimate(slicing, results, shape, machine), region.case_count)
            # A mask per element is seldom all false, so skipping alone is not worth a branch there.
            if tiers or len(shape) == 1 or any(ir.size(result) > math.prod(shape) for result in results):
                arms.append(Arm(case, time, slicing, tiers))
        if arms and devices.is_partitioned(first.eqn, context):
            context.missed(first.eqn, "on several devices, gathering lanes would add communication; use shard_map")
            return []
        return _without_the_usual_arm(arms) if region.case_count == len(arms) == 2 else arms

    def _tiers(self, slicing: Slicing, costs: ChunkCosts, cases: int) -> list[Tier]:
        if not slicing.sliced:
            return []
        if self.chunk is None and self.max_share is None:
            # A short arm is worth compiling once more, for a chunk that holds a fair share of the lanes.
            is_short = sum(map(ir.code_size, slicing.sliced_eqns())) < _SHORT_ARM
            return costs.tiers(costs.lanes * 5 // (4 * max(cases, 5)) if is_short else None)
        chunk = min(self.chunk or costs.best_chunk(), costs.lanes)
        most = costs.most_lanes(chunk) if self.max_share is None else int(min(self.max_share, 1) * costs.lanes)
        return [Tier(chunk, most)] if most else []


def _may_be_masked(eqn: ir.Eqn) -> bool:
    return eqn.primitive.name in ("select_n", "mul") and ir.size(eqn.outvars[0]) > 1


def _seldom_taken(group: Sequence[Choice], constant: set[int], graph: DependenceGraph) -> Sequence[int]:
    """The cases that few lanes may take. Most lanes pass a fixed pattern, or a mask that hides scores."""
    if graph.producer.get(group[0].selector) in constant:
        return []
    cases = range(len(group[0].arms))
    fills = [[choice.terms[atom].range.value for choice in group for atom in choice.needs[case]] for case in cases]
    return [case for case in cases if any(fill and fill <= _HIDING_FILL for fill in fills[case])] or cases


def _without_the_usual_arm(arms: list[Arm]) -> list[Arm]:
    """Of two arms, one always has half the lanes. If both take long to compile, guess which.

    It is the much cheaper one or, failing that, the one that reads more of each lane's state: the other
    starts a lane afresh.
    """
    if any(arm.code_size < _LARGE_ARM for arm in arms):
        return arms
    dear = [arm for arm in arms if 4 * arm.time >= max(other.time for other in arms)]
    return [min(dear, key=lambda arm: sum(ir.nbytes(var) for var, _ in arm.slicing.taken))]


def _overhead(region: Region, lanes: int, machine: cost.Machine) -> float:
    """The time to count the flags, to branch, and to move values in and out of the branch."""

    def move(var: ir.Var, passes_over_it: int) -> float:
        # A boolean takes as long as a float.
        return machine.kernel + passes_over_it * machine.byte * max(ir.nbytes(var), 4 * ir.size(var))

    # An input that was fused gets a kernel of its own, which reads and writes; then the branch reads it.
    inputs = sum(move(var, 3) for var in region.unfused_inputs())
    results = sum(move(choice.eqn.outvars[0], 1) for choice in region.choices)
    return machine.branch + 4 * machine.element * lanes + inputs + results


def _emit(compaction: Compaction, total: float, context: Context, builder: ir.Builder) -> None:
    compaction.emit(builder)
    machine = cost.machine(context.platform)
    region, lanes = compaction.region, math.prod(compaction.shape)
    eqn, selects = region.choices[0].eqn, plural(len(region.choices), "select")
    # A branch holds its results beside the values that it replaces.
    memory = memory_note(sum(ir.nbytes(choice.eqn.outvars[0]) for choice in region.choices))
    for arm in compaction.arms:
        sliced, whole = machine.total(arm.slicing.sliced_eqns()), machine.total(arm.slicing.whole_eqns())
        if arm.tiers:
            chunks = " or ".join(str(tier.chunk) for tier in arm.tiers)
            context.applied(
                eqn,
                f"{selects} on {lanes} flags: {sliced / total:.0%} of the surrounding work runs only on flagged lanes,"
                f" {chunks} at a time, when up to {arm.tiers[-1].most} are flagged{memory}",
            )
        else:
            share = (sliced + whole) / total
            context.applied(
                eqn, f"{selects} on {lanes} flags: skips {share:.0%} of the surrounding work when none is set{memory}"
            )
        mixer = _worst_mixer(arm.slicing, machine)
        if mixer and whole > 0.2 * sliced:
            verb = "mixes" if has_rule(mixer) or ir.bodies(mixer) else "may mix"
            context.missed(mixer, f"{mixer.primitive.name} {verb} lanes here, so the arm runs on all {lanes} up to it")
        elif not arm.tiers:
            context.missed(eqn, f"gathering a lane costs as much as computing it, so the arm runs on all {lanes}")


def _worst_mixer(slicing: Slicing, machine: cost.Machine) -> ir.Eqn | None:
    """The equation that makes the most work run on all lanes."""
    graph, whole = slicing.graph, set(slicing.whole)
    path: dict[int, float] = {}
    for node in slicing.whole:
        upstream = max((path[other] for other in graph.before[node] & whole), default=0.0)
        path[node] = upstream + machine.seconds(graph.eqns[node])
    return slicing.mixers[max(slicing.mixers, key=path.__getitem__)] if slicing.mixers else None
