"""The code that `WindowAttention` puts in the place of an attention."""

from __future__ import annotations

import dataclasses
import functools
import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.attention import Attention, Mask, masking_bias
from jaxpasses.analysis.axes import AxisTable, Slicing, plan_slicing
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.lanes import Lanes
from jaxpasses.analysis.marks import ATTENTION_WINDOW
from jaxpasses.context import Context
from jaxpasses.passes._base import memory_note


def plan_operands(attention: Attention, graph: DependenceGraph, table: AxisTable, fixed: set[int]) -> Slicing:
    """Cut the window out as early as possible: before any view, and before work that nothing else uses."""
    inside = set(attention.nodes)
    wanted = [
        (atom, (labels.index(label),))
        for node, label in attention.labels.items()
        for atom, labels in zip(graph.eqns[node].invars, table[graph.eqns[node]].operands)
        if label in labels and not _is_made_inside(atom, attention, graph)
    ]
    upstream: set[int] = set()
    pending = [-node for node in graph.producers(atom for atom, _ in wanted)]
    heapq.heapify(pending)
    while pending:
        node = -heapq.heappop(pending)
        eqn, name = graph.eqns[node], graph.eqns[node].primitive.name
        # Before `pvary` a value is the same on all devices, and a part cut at a per-device position is not.
        if node in upstream or node in inside or not graph.pure[node] or name == "pvary":
            continue
        is_private = all(
            v not in graph.results and all(u in inside or u in upstream for u in graph.users[v]) for v in eqn.outvars
        )
        is_long = any(
            size % attention.length == 0 for var in eqn.outvars for size in ir.shape(var) if isinstance(size, int)
        )
        is_cheap = name in families.VIEWS or name in families.CHEAP_ELEMENTWISE
        is_movable = is_private and node not in fixed and (name in families.ELEMENTWISE or name == "dot_general")
        if is_long and (is_cheap or is_movable):
            upstream.add(node)
            for source in graph.producers(eqn.invars):
                heapq.heappush(pending, -source)
    slicing = plan_slicing(graph, table, wanted, upstream, [attention.length])
    # Whatever is not cut stays outside, as it was.
    return dataclasses.replace(slicing, whole=[], sliced=[entry for entry in slicing.sliced if entry[0] not in inside])


@dataclasses.dataclass(frozen=True)
class Windowed:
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
        inputs += ir.variables(addend.operand for addend in attention.hiding.addends)
        builder.emit(self._outputs, [var for var in inputs if var not in made], self._build, attention.exp)
        lengths = ", ".join(map(str, self.windows))
        copied = sum(ir.nbytes(var) for var, _ in self.slicing.taken) * max(self.windows) / attention.length
        message = f"reads only {lengths} of {attention.length} positions when the mask allows"
        context.applied(attention.exp, message + memory_note(copied))

    @ATTENTION_WINDOW.scope()
    def _build(self, values: ir.Values) -> list[Any]:
        length = self.attention.length
        first, span = self._visible_span(values)

        def windowed(size: int) -> tuple[Any, list[Any]]:
            inner = self._attend(values, jnp.minimum(first, length - size), size)
            return self._is_exact(inner), inner.read_all(self._outputs)

        def too_long() -> tuple[Any, list[Any]]:
            peak = ir.full_like(self.attention.peak, 0)
            return (peak > 0).all(), [ir.full_like(var, 0) for var in self._outputs]

        span = jnp.where(self._stays_hidden(values), span, length)
        index = sum((span > size).astype(jnp.int32) for size in self.windows)
        exact, results = lax.switch(index, [*(functools.partial(windowed, size) for size in self.windows), too_long])
        return lax.cond(exact, lambda: results, lambda: self._attend(values, None, length).read_all(self._outputs))

    def _is_exact(self, values: ir.Values) -> Any:
        """Whether the positions outside the window would have weighed exactly zero, and not 0 / 0."""
        peak = values[self.attention.peak].astype(jnp.float32)
        exact = ((peak > self.attention.hiding.floor) & (peak < jnp.inf)).all()
        for eqn in (self.slicing.graph.eqns[node] for node in self.attention.labels):
            if eqn.primitive.name == "div":
                exact &= (jnp.abs(values.read(eqn.invars[1])) > 0).all()
        return exact

    def _stays_hidden(self, values: ir.Values) -> Any:
        """Whether what is added after a mask is too small to lift a hidden score. A NaN is not."""
        hiding, lift = self.attention.hiding, jnp.float32(0)
        for addend in hiding.addends:
            lift += jnp.max(addend.factor * jnp.asarray(values.read(addend.operand), jnp.float32), initial=0)
        return lift < min(-hiding.floor / 2, float(jnp.finfo(jnp.float32).max))

    def _visible_span(self, values: ir.Values) -> tuple[Any, Any]:
        """The first position that any row sees, and how many there are up to the last."""
        length = self.attention.length
        seen, every_row_sees = jnp.ones(length, bool), jnp.array(True)
        for mask, lanes in self.masks:
            visible = _visible(mask, lanes, jnp.reshape(values[lanes.source], lanes.shape))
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


def _visible(mask: Mask, lanes: Lanes, source: Any) -> Any:
    if mask.hidden_when is not None:
        return (source > 0) ^ (lanes.negated != mask.hidden_when)
    bias = (1 - source if lanes.negated else source).astype(ir.dtype(mask.operand))
    return ~(mask.sign * bias <= masking_bias(bias.dtype))


def _is_made_inside(atom: ir.Atom, attention: Attention, graph: DependenceGraph) -> bool:
    return any(node in attention.nodes for node in graph.producers([atom]))
