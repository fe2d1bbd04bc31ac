"""Read only the part of a cache that the mask leaves visible.

    softmax(where(mask, q @ k.T, -inf)) @ v   ->   the same on k[a : a + n] and v[a : a + n]

`a` and the choice among a few static lengths `n` come from the mask at run time. Legal when the other
positions weigh exactly zero. That is checked at run time too, on each row's largest score, and otherwise
the original runs. A NaN in the part that is not read no longer spreads, so `strict` turns this off.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from jaxpasses import ir
from jaxpasses.analysis import cost, devices, effects
from jaxpasses.analysis.attention import Attention, AttentionFinder
from jaxpasses.analysis.axes import AxisTable, Slicing
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.lanes import find_lanes
from jaxpasses.analysis.marks import ATTENTION_WINDOW
from jaxpasses.analysis.terms import Terms
from jaxpasses.analysis.transposes import reads_in_place
from jaxpasses.context import Context
from jaxpasses.passes import _branching
from jaxpasses.passes._base import Pass
from jaxpasses.passes._windowed import Windowed, plan_operands

_SHORTEST = 32
# Each window compiles an attention again, so a program with many layers gets fewer for each.
_WINDOWS_PER_PROGRAM = 64
_FEWEST_WINDOWS, _MOST_WINDOWS = 2, 5


@dataclasses.dataclass(frozen=True)
class WindowAttention(Pass):
    """Switch between a few static lengths of the cache, on a bound computed from the mask.

    Attributes:
        windows: The lengths. By default there are up to five, and a cost model decides where they pay.
    """

    windows: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.windows is not None:
            lengths = np.ravel(self.windows)
            if not lengths.size or lengths.dtype.kind not in "iu" or lengths.min() < 1:
                raise ValueError(f"WindowAttention: windows must be positive whole numbers, not {self.windows!r}")
            object.__setattr__(self, "windows", tuple(np.unique(lengths).tolist()))

    def rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        # In newer releases of JAX a softmax is a call with a derivative rule, which must be kept if it may be needed.
        has_rules = any(eqn.primitive.name == "custom_jvp_call" for eqn in ir.walk(jaxpr))
        if context.differentiable and has_rules and all(map(effects.is_pure, jaxpr.eqns)):
            final = dataclasses.replace(context, differentiable=False)
            flat = ir.flatten(jaxpr, differentiable=False)
            fast = self.rewrite(flat, final)
            return jaxpr if fast is flat else ir.differentiated_as(jaxpr, ir.drop_dead_code(fast))
        count = min(max(_WINDOWS_PER_PROGRAM // max(_count_attentions(jaxpr), 1), _FEWEST_WINDOWS), _MOST_WINDOWS)
        return ir.rewrite_everywhere(jaxpr, functools.partial(self._rewrite_body, context, count))

    def _rewrite_body(self, context: Context, count: int, jaxpr: ir.Jaxpr, scope: ir.Scope) -> ir.Jaxpr:
        if not _may_attend(jaxpr) or ATTENTION_WINDOW.is_around(scope):
            return jaxpr
        graph = DependenceGraph.of(jaxpr, differentiable=context.differentiable)
        terms, table = Terms.of(jaxpr), AxisTable()
        finder, fixed = AttentionFinder(graph, terms, table), _branching.hoisted_nodes(graph, scope)
        plans: dict[tuple[int, ...], Windowed] = {}
        for eqn in jaxpr.eqns:
            attention = finder.at(eqn) if eqn.primitive.name == "exp" and ir.has_static_shape(eqn.invars[0]) else None
            if attention is None or not fixed.isdisjoint(attention.nodes):
                continue
            slicing = plan_operands(attention, graph, table, fixed)
            windows = self._windows(attention, slicing, jaxpr, count, cost.machine(context.platform))
            if windows and (reason := _objection(attention, context)):
                context.missed(eqn, f"reads all {attention.length} positions: {reason}")
            elif windows:
                masks = [(mask, find_lanes(mask.operand, graph, terms)) for mask in attention.hiding.masks]
                plans[tuple(attention.nodes)] = Windowed(attention, slicing, masks, windows)
                fixed.update(attention.nodes)
        emitters = {nodes: functools.partial(plan.emit, context) for nodes, plan in plans.items()}
        return _branching.replace_groups(jaxpr, graph, emitters)

    def _windows(
        self, attention: Attention, slicing: Slicing, jaxpr: ir.Jaxpr, count: int, machine: cost.Machine
    ) -> list[int]:
        length, graph = attention.length, slicing.graph
        if self.windows is not None:
            return [window for window in self.windows if window < length]
        eqns = [*slicing.sliced_eqns(), *(graph.eqns[node] for node in attention.labels)]
        dots = [eqn for eqn in eqns if eqn.primitive.name == "dot_general"]
        # With many queries, some see the end. A constant mask hides the same on every call.
        scores, cache = ir.size(attention.exp.outvars[0]), max(ir.size(atom) for eqn in dots for atom in eqn.invars)
        inputs = set(jaxpr.invars)
        masks = [mask.operand for mask in attention.hiding.masks]
        upstream = [graph.eqns[node] for node in graph.ancestors(graph.producers(masks))]
        if 2 * scores > cache or inputs.isdisjoint(ir.free_variables(upstream, masks)):
            return []
        if machine.total(eqns) < 10 * (2 * machine.branch + 6 * machine.kernel):
            return []
        # A window is a copy, so half the length pays only where the whole would be copied too.
        longest = length // (4 if all(map(reads_in_place, dots)) else 2)
        ratio = max(2, 2 ** math.ceil(math.log2(max(longest / _SHORTEST, 1)) / (count - 1) - 0.5))
        return [window for i in reversed(range(count)) if (window := longest // ratio**i) >= _SHORTEST]


def _may_attend(jaxpr: ir.Jaxpr) -> bool:
    return {"exp", "dot_general", "reduce_max"} <= {eqn.primitive.name for eqn in jaxpr.eqns}


def _count_attentions(jaxpr: ir.Jaxpr) -> int:
    nested = sum(_count_attentions(body.jaxpr) for eqn in jaxpr.eqns for body in ir.bodies(eqn))
    if not _may_attend(jaxpr):
        return nested
    finder = AttentionFinder(DependenceGraph.of(jaxpr), Terms.of(jaxpr), AxisTable())
    exps = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "exp" and ir.has_static_shape(eqn.invars[0])]
    return nested + sum(finder.at(exp) is not None for exp in exps)


def _objection(attention: Attention, context: Context) -> str | None:
    if context.strict:
        return "strict=True keeps a NaN that a zero weight would hide"
    if attention.obstacle:
        return f"{attention.obstacle.primitive.name} at {ir.short_source(attention.obstacle)} needs the masked ones"
    if devices.is_partitioned(attention.exp, context):
        return "on several devices a window may add communication; use shard_map"
    return None
