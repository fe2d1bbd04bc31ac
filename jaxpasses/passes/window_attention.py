"""Read only the part of a cache that the mask leaves visible.

    softmax(where(mask, q @ k.T, -inf)) @ v   ->   the same on k[a : a + n] and v[a : a + n]

`a` and the choice among a few static lengths `n` come from the mask at run time. Legal when the other
positions weigh exactly zero. That is checked at run time too, on each row's largest score, and otherwise
the original runs. A NaN in the part that is not read no longer spreads, so `strict` turns this off.
"""

from __future__ import annotations

import dataclasses
import functools
import heapq
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import cost, families
from jaxpasses.analysis.attention import Attention, AttentionFinder, Mask, masking_bias
from jaxpasses.analysis.axes import AxisTable, Slicing, plan_slicing
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.lanes import Lanes, find_lanes
from jaxpasses.analysis.terms import Terms
from jaxpasses.analysis.transposes import reads_in_place
from jaxpasses.context import Context
from jaxpasses.passes import _branching, _devices
from jaxpasses.passes._base import Pass
from jaxpasses.passes._scopes import ATTENTION_WINDOW

_SHORTEST = 32
# Each window compiles an attention again, so a program with many layers gets fewer for each.
_WINDOWS_PER_PROGRAM = 64
_WINDOWS_PER_ATTENTION = range(2, 6)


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
        softmaxes = sum(eqn.primitive.name == "exp" for eqn in ir.walk(jaxpr))
        count = min(
            max(_WINDOWS_PER_PROGRAM // max(softmaxes, 1), _WINDOWS_PER_ATTENTION[0]), _WINDOWS_PER_ATTENTION[-1]
        )
        return ir.rewrite_everywhere(jaxpr, functools.partial(self._rewrite_body, context, count))

    def _rewrite_body(self, context: Context, count: int, jaxpr: ir.Jaxpr, scope: ir.Scope) -> ir.Jaxpr:
        names = {eqn.primitive.name for eqn in jaxpr.eqns}
        if not {"exp", "dot_general", "reduce_max"} <= names or ATTENTION_WINDOW in scope.names:
            return jaxpr
        graph, terms, table = DependenceGraph(jaxpr, differentiable=context.differentiable), Terms(jaxpr), AxisTable()
        finder, fixed = AttentionFinder(graph, terms, table), _branching.hoisted_nodes(graph, scope)
        plans: dict[tuple[int, ...], _Windowed] = {}
        for eqn in jaxpr.eqns:
            attention = finder.at(eqn) if eqn.primitive.name == "exp" and ir.has_static_shape(eqn.invars[0]) else None
            if attention is None or not fixed.isdisjoint(attention.nodes):
                continue
            slicing = _plan_operands(attention, graph, table, fixed)
            windows = self._windows(attention, slicing, jaxpr, count, cost.machine(context.platform))
            if windows and (reason := _objection(attention, context)):
                context.missed(eqn, f"reads all {attention.length} positions: {reason}")
            elif windows:
                masks = [(mask, find_lanes(mask.operand, graph, terms)) for mask in attention.masks]
                plans[tuple(attention.nodes)] = _Windowed(attention, slicing, masks, windows)
                fixed.update(attention.nodes)
        return _branching.replace_groups(
            jaxpr, graph, {nodes: functools.partial(p.emit, context) for nodes, p in plans.items()}
        )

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
        upstream = [graph.eqns[node] for node in graph.ancestors(graph.producers(m.operand for m in attention.masks))]
        if 2 * scores > cache or inputs.isdisjoint(ir.free_variables(upstream, [m.operand for m in attention.masks])):
            return []
        if machine.total(eqns) < 10 * (2 * machine.branch + 6 * machine.kernel):
            return []
        # A window is a copy, so half the length pays only where the whole would be copied too.
        longest = length // (4 if all(map(reads_in_place, dots)) else 2)
        ratio = max(2, 2 ** math.ceil(math.log2(max(longest / _SHORTEST, 1)) / (count - 1) - 0.5))
        return [window for i in reversed(range(count)) if (window := longest // ratio**i) >= _SHORTEST]


def _objection(attention: Attention, context: Context) -> str | None:
    if context.strict:
        return "strict=True keeps a NaN that a zero weight would hide"
    if attention.obstacle:
        return f"{attention.obstacle.primitive.name} at {ir.short_source(attention.obstacle)} needs the masked ones"
    if _devices.is_partitioned(attention.exp, context):
        return "on several devices a window may add communication; use shard_map"
    return None


def _plan_operands(attention: Attention, graph: DependenceGraph, table: AxisTable, fixed: set[int]) -> Slicing:
    """Cut the window out as early as possible: before any view, and before work that nothing else uses."""
    inside = set(attention.nodes)
    wanted = [
        (atom, (labels.index(label),))
        for node, label in attention.labels.items()
        for atom, labels in zip(graph.eqns[node].invars, table[graph.eqns[node]].operands)
        if label in labels and not (_is_made_inside(atom, attention, graph))
    ]
    upstream: set[int] = set()
    pending = [-node for node in graph.producers(atom for atom, _ in wanted)]
    heapq.heapify(pending)
    while pending:
        node = -heapq.heappop(pending)
        eqn, name = graph.eqns[node], graph.eqns[node].primitive.name
        if node in upstream or node in inside or not graph.pure[node]:
            continue
        is_private = all(
            v not in graph.results and all(u in inside or u in upstream for u in graph.users[v]) for v in eqn.outvars
        )
        is_long = any(
            size % attention.length == 0 for var in eqn.outvars for size in ir.shape(var) if isinstance(size, int)
        )
        is_cheap = name in families.VIEWS or name in families.CHEAP_ELEMENTWISE
        if is_long and (
            is_cheap or (is_private and node not in fixed and name in families.ELEMENTWISE | {"dot_general"})
        ):
            upstream.add(node)
            for source in graph.producers(eqn.invars):
                heapq.heappush(pending, -source)
    slicing = plan_slicing(graph, table, wanted, upstream, [attention.length])
    # Whatever is not cut stays outside, as it was.
    return dataclasses.replace(slicing, whole=[], sliced=[entry for entry in slicing.sliced if entry[0] not in inside])


def _is_made_inside(atom: ir.Atom, attention: Attention, graph: DependenceGraph) -> bool:
    return any(node in attention.nodes for node in graph.producers([atom]))


@dataclasses.dataclass(frozen=True)
class _Windowed:
    attention: Attention
    slicing: Slicing
    masks: Sequence[tuple[Mask, Lanes]]
    windows: Sequence[int]

    @property
    def _outputs(self) -> list[ir.Var]:
        return self.slicing.graph.escaping(self.attention.nodes)

    def emit(self, context: Context, builder: ir.Builder) -> None:
        attention, graph = self.attention, self.slicing.graph
        made = {var for node in attention.nodes for var in graph.eqns[node].outvars}
        eqns = [graph.eqns[node] for node in attention.nodes]
        inputs = [*self.slicing.inputs(), *ir.free_variables(eqns), *(lanes.source for _, lanes in self.masks)]
        builder.emit(self._outputs, [var for var in inputs if var not in made], self._build, attention.exp)
        lengths = ", ".join(map(str, self.windows))
        context.applied(attention.exp, f"reads only {lengths} of {attention.length} positions when the mask allows")

    @jax.named_scope(ATTENTION_WINDOW)
    def _build(self, values: ir.Values) -> list[Any]:
        length = self.attention.length
        first, span = self._visible_span(values)

        def windowed(size: int) -> tuple[Any, list[Any]]:
            inner = self._attend(values, jnp.minimum(first, length - size), size)
            peak = inner[self.attention.peak].astype(jnp.float32)
            return ((peak > self.attention.floor) & (peak < jnp.inf)).all(), inner.read_all(self._outputs)

        def too_long() -> tuple[Any, list[Any]]:
            peak = ir.full_like(self.attention.peak, 0)
            return (peak > 0).all(), [ir.full_like(var, 0) for var in self._outputs]

        index = sum((span > size).astype(jnp.int32) for size in self.windows)
        exact, results = lax.switch(index, [*(functools.partial(windowed, size) for size in self.windows), too_long])
        return lax.cond(exact, lambda: results, lambda: self._attend(values, None, length).read_all(self._outputs))

    def _visible_span(self, values: ir.Values) -> tuple[Any, Any]:
        """The first position that any row sees, and how many there are up to the last."""
        length = self.attention.length
        seen, every_row_sees = jnp.ones(length, bool), jnp.array(True)
        for mask, lanes in self.masks:
            source = jnp.reshape(values[lanes.source], lanes.shape)
            if mask.hidden_when is None:
                bias = (1 - source if lanes.negated else source).astype(ir.dtype(mask.operand))
                narrowest = min(source.dtype, bias.dtype, key=lambda dtype: dtype.itemsize)
                visible = ~(
                    mask.sign * bias
                    <= masking_bias(narrowest if jnp.issubdtype(narrowest, jnp.floating) else bias.dtype)
                )
            else:
                visible = (source > 0) ^ (lanes.negated != mask.hidden_when)
            if mask.axis in lanes.axes:
                rows = jnp.moveaxis(visible, lanes.axes.index(mask.axis), -1).reshape(-1, length)
                seen, every_row_sees = seen & rows.any(0), every_row_sees & rows.any(1).all()
        positions = lax.iota(jnp.int32, length)
        first, last = jnp.where(seen, positions, length).min(), jnp.where(seen, positions, -1).max()
        # A row that sees nothing spreads its weight over every position.
        return first, jnp.where(every_row_sees & (first <= last), last + 1 - first, length)

    def _attend(self, outer: ir.Values, start: Any, size: int) -> ir.Values:
        """Run the attention on `size` positions, and pad its weights back to all of them."""
        attention, slicing, values = self.attention, self.slicing, outer.fork()
        scale = Fraction(size, attention.length)

        def cut(value: Any, axis: int) -> Any:
            block = value.shape[axis] // attention.length
            if start is None or value.shape[axis] == size:
                return value
            return lax.dynamic_slice_in_dim(value, start * block, size * block, axis, allow_negative_indices=False)

        part = slicing.run(outer, [cut(outer[var], axis or 0) for var, (axis,) in slicing.taken], [scale])
        for node in attention.nodes:
            eqn, label = slicing.graph.eqns[node], attention.labels.get(node)
            operands = []
            for atom, labels in zip(eqn.invars, slicing.table[eqn].operands):
                if label is None or label not in labels:
                    operands.append(values.read(atom))
                elif isinstance(atom, ir.Literal) or _is_made_inside(atom, attention, slicing.graph):
                    operands.append(cut(values.read(atom), labels.index(label)))
                else:
                    operands.append(part(atom, (labels.index(label),)))
            with ir.located_at(eqn):
                results = (
                    ir.bind(eqn, operands) if label is None else slicing.table.resize(eqn, operands, {label: scale})
                )
            values.update(zip(eqn.outvars, results))
        for var in self._outputs:
            if var in attention.weights and start is not None:
                axis = attention.weights[var]
                values[var] = lax.dynamic_update_slice_in_dim(ir.full_like(var, 0), values[var], start, axis)
        return values
