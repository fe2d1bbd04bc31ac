"""Run an arm of a per-lane select only on the lanes that take it.

    where(p[:, None], f(x), y)   ->   y.at[i].set(f(x[i])), for a chunk `i` of the flagged lanes at a time

Legal for the pure work that only this arm uses and in which lanes stay apart. Work that mixes lanes runs
on all of them, and is skipped only when none is flagged. When many are, the arm runs as it was written.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from jaxpasses import ir
from jaxpasses.analysis import cost
from jaxpasses.analysis.axes import AxisTable, Slicing, plan_slicing
from jaxpasses.analysis.choices import Choice
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.lanes import Lanes, find_lanes
from jaxpasses.analysis.regions import Region, independent_regions
from jaxpasses.analysis.terms import Terms
from jaxpasses.context import Context
from jaxpasses.passes import _branching, _devices
from jaxpasses.passes._base import Pass, plural
from jaxpasses.passes._lane_loop import ALL_LANES, Arm, Compaction

# Every compacted arm is compiled twice, so it must matter, and compaction nests only so deep.
_LEAST_SHARE = 0.1
_MAX_DEPTH = 3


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
        return ir.rewrite_everywhere(jaxpr, functools.partial(self._rewrite_body, context, AxisTable()))

    def _rewrite_body(self, context: Context, table: AxisTable, jaxpr: ir.Jaxpr, scope: ir.Scope) -> ir.Jaxpr:
        if not any(eqn.primitive.name == "select_n" and ir.size(eqn.invars[0]) > 1 for eqn in jaxpr.eqns):
            return jaxpr
        graph = DependenceGraph(jaxpr, differentiable=context.differentiable)
        machine, fixed = cost.machine(context.platform), _branching.hoisted_nodes(graph, scope)
        total = machine.total(graph.eqns)
        compactions: dict[tuple[int, ...], Compaction] = {}
        for group, lanes in _selects_by_flags(graph, Terms(jaxpr)):
            for region in independent_regions(graph, [c for c in group if c.node not in fixed], fixed):
                arms = list(self._dear_arms(region, lanes, table, total, context))
                if arms and fixed.isdisjoint(region.nodes) and scope.branch_depth < _MAX_DEPTH:
                    compactions[tuple(region.nodes)] = Compaction(region, lanes, arms, context.differentiable)
                    fixed.update(region.nodes)
        builder = ir.Builder(jaxpr)
        for step in graph.schedule(compactions):
            if step in compactions:
                compactions[step].emit(builder)
                _report(compactions[step], machine, total, context)
            else:
                builder.keep(graph.eqns[step[0]])
        return builder.finish() if any(step in compactions for step in graph.schedule(compactions)) else jaxpr

    def _dear_arms(
        self, region: Region, lanes: dict[int, Lanes], table: AxisTable, total: float, context: Context
    ) -> Iterator[Arm]:
        machine, graph, first = cost.machine(context.platform), region.graph, region.choices[0]
        shape = lanes[first.node].shape
        for case in range(region.case_count):
            nodes = [node for node in region.skippable if case in region.cases[node]]
            time = machine.total(graph.eqns[node] for node in nodes)
            least = _LEAST_SHARE * total / region.case_count if self.min_gain else 0
            if not nodes or time < least or time < self.min_gain * _overhead(region, math.prod(shape), machine):
                continue
            if _devices.is_partitioned(first.eqn, context):
                message = f"on several devices, gathering lanes would add communication; it works inside shard_map"
                context.missed(first.eqn, message)
                return
            wanted = [(choice.needs[case][0], lanes[choice.node].axes) for choice in region.choices]
            varying = ir.varying_axes(first.selector)
            slicing = plan_slicing(graph, table, wanted, nodes, shape, lambda a: ir.varying_axes(a) >= varying)  # noqa: B023
            chunk, most = self._chunking(slicing, region, math.prod(shape), machine)
            # A mask per element is seldom all false, so skipping alone is not worth a branch.
            if most or any(ir.size(choice.eqn.outvars[0]) > math.prod(shape) for choice in region.choices) or len(shape) == 1:
                yield Arm(case, nodes, slicing, chunk, most)

    def _chunking(self, slicing: Slicing, region: Region, lanes: int, machine: cost.Machine) -> tuple[int, int]:
        """The size of a chunk, and the most flagged lanes for which chunks beat running the arm whole."""
        eqns = slicing.sliced_eqns()
        results = [choice.eqn.outvars[0] for choice in region.choices]
        taken = {var for var, _ in slicing.taken}
        shared = [var for var in ir.free_variables(eqns) if var not in taken]
        moves = len(slicing.taken) + len(results)
        whole = machine.total(eqns)
        per_chunk = machine.launches(eqns) + machine.traffic(shared) * 4 + machine.branch + moves * machine.kernel
        # A value that lacks one of several lane axes is gathered again for each position along it.
        shape = [ir.shape(region.choices[0].selector)[a] for a in range(len(ir.shape(region.choices[0].selector)))]
        shape = [size for size in shape if size != 1]
        gathered = sum(
            machine.traffic([var]) * math.prod(n for n, axis in zip(shape, axes) if axis is None)
            for var, axes in slicing.taken
        )
        per_lane = (whole - machine.launches(eqns) + 2 * (gathered + machine.traffic(results))) / lanes
        per_lane += 40 * machine.element * moves
        chunk = self.chunk or 2 ** max(0, round(math.log2(per_chunk / per_lane)))
        chunk = min(chunk, lanes if self.chunk else max(lanes // 4, 1))
        if self.max_share is not None:
            return chunk, int(min(self.max_share, 1) * lanes) if eqns else 0
        budget = _MARGIN * whole - _listing_time(lanes, machine)
        return chunk, min(max(int(budget / (per_chunk + chunk * per_lane)), 0) * chunk, lanes)


# Estimates are rough, and a whole arm uses more cores than a chunk does.
_MARGIN = 0.6


def _listing_time(lanes: int, machine: cost.Machine) -> float:
    return 6 * machine.kernel + 200 * machine.element * lanes


def _overhead(region: Region, lanes: int, machine: cost.Machine) -> float:
    results = [choice.eqn.outvars[0] for choice in region.choices]
    return machine.branch + 4 * machine.element * lanes + machine.traffic([*region.unfused_inputs(), *results])


def _selects_by_flags(graph: DependenceGraph, terms: Terms) -> Iterator[tuple[list[Choice], dict[int, Lanes]]]:
    """The selects on each array of flags, latest first, with where each has its lanes."""
    groups: dict[object, list[Choice]] = collections.defaultdict(list)
    found: dict[int, Lanes] = {}
    for node, eqn in enumerate(graph.eqns):
        which = eqn.invars[0] if eqn.primitive.name == "select_n" else None
        if not isinstance(which, ir.Var) or not ir.has_static_shape(eqn.outvars[0]) or not ir.size(eqn.outvars[0]):
            continue
        if ir.in_named_scope(eqn, ALL_LANES) or not all(isinstance(case, ir.Var) for case in eqn.invars[1:]):
            continue
        lanes = found[node] = find_lanes(which, graph, terms)
        root, negated = terms[lanes.source].polarity()
        count = len(eqn.invars) - 1
        if lanes.axes and not root.uniform and count > 1 and not (count > 2 and (negated or lanes.negated)):
            arms = (1, 0) if negated != lanes.negated else tuple(range(count))
            needs = tuple((eqn.invars[1 + arm],) for arm in arms)
            groups[root, lanes.shape, count].append(Choice(node, eqn, "select", lanes.source, terms, arms, needs))
    for group in sorted(groups.values(), key=lambda group: -group[-1].node):
        yield group, found


def _report(compaction: Compaction, machine: cost.Machine, total: float, context: Context) -> None:
    region, lanes = compaction.region, math.prod(compaction.shape)
    eqn, selects = region.choices[0].eqn, plural(len(region.choices), "select")
    for arm in compaction.arms:
        sliced, whole = machine.total(arm.slicing.sliced_eqns()), machine.total(arm.slicing.whole_eqns())
        if arm.most:
            context.applied(
                eqn,
                f"{selects} on {lanes} flags: {sliced / total:.0%} of the surrounding work runs only on flagged lanes,"
                f" {arm.chunk} at a time, when up to {arm.most} are flagged",
            )
        else:
            share = (sliced + whole) / total
            context.applied(eqn, f"{selects} on {lanes} flags: skips {share:.0%} of the surrounding work when none is set")
        mixer = _worst_mixer(arm.slicing, machine)
        if mixer and whole > 0.2 * sliced:
            context.missed(mixer, f"{mixer.primitive.name} mixes lanes here, so the arm runs on all {lanes} up to it")
        elif not arm.most:
            context.missed(eqn, f"gathering a lane costs as much as computing it, so the arm runs on all {lanes}")


def _worst_mixer(slicing: Slicing, machine: cost.Machine) -> ir.Eqn | None:
    """The equation that makes the most work run on all lanes."""
    graph, whole = slicing.graph, set(slicing.whole)
    path: dict[int, float] = {}
    for node in slicing.whole:
        upstream = max((path[other] for other in graph.before[node] & whole), default=0.0)
        path[node] = upstream + machine.seconds(graph.eqns[node])
    return slicing.mixers[max(slicing.mixers, key=path.__getitem__)] if slicing.mixers else None
