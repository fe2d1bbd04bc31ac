"""The code that `WindowAttention` puts in the place of an attention."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.demand.restriction import Restriction
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import ATTENTION_WINDOW
from jaxpasses.analysis.views import Step, View
from jaxpasses.emit import restricted
from jaxpasses.emit.attempts import attempt_one, or_else
from jaxpasses.emit.parts import Window
from jaxpasses.emit.resizing import resize
from jaxpasses.passes.attention import exactness
from jaxpasses.passes.attention.hiding import ScoreMask
from jaxpasses.passes.attention.softmax import Attention


@dataclasses.dataclass(frozen=True)
class Windowed:
    """`operands` computes what the attention reads along its positions."""

    attention: Attention
    operands: Restriction

    @property
    def _graph(self) -> Graph:
        return self.operands.graph

    @functools.cached_property
    def outputs(self) -> list[ir.Var]:
        return self._graph.order.escaping(self.attention.nodes)

    @functools.cached_property
    def _masks(self) -> list[tuple[ScoreMask, View]]:
        return [(mask, self._graph.view(mask.operand, Step.SPREAD)) for mask in self.attention.hiding.masks]

    @property
    def mask_sources(self) -> list[ir.Var]:
        return list(ir.variables(view.source for _, view in self._masks))

    @property
    def eqns(self) -> list[ir.Eqn]:
        """The work that a window shortens."""
        return [*self.operands.partial_eqns(), *(self._graph.eqns[node] for node in self.attention.nodes)]

    def inputs(self) -> list[ir.Var]:
        read: list[ir.Atom] = [*self.operands.inputs(), *self.mask_sources]
        read += [addend.operand for addend in self.attention.hiding.addends]
        return ir.free_variables([self._graph.eqns[node] for node in self.attention.nodes], read)

    @ATTENTION_WINDOW.scope()
    def switch(self, windows: Sequence[int], values: ir.Values) -> list[Any]:
        """The outputs, from the shortest window that is enough."""
        length = self.attention.length
        first, span = self._visible_span(values)

        def windowed(size: int) -> tuple[Any, list[Any]]:
            inner = self._attend(values, Window(lax.min(first, np.int32(length - size)), size))
            return self._is_exact(inner), inner.read_all(self.outputs)

        def whole() -> list[Any]:
            return self._attend(values, Window(0, length)).read_all(self.outputs)

        if self.attention.hiding.addends:
            span = jnp.where(exactness.stays_hidden(self.attention.hiding, values), span, length)
        index = sum((span > size).astype(jnp.int32) for size in windows)
        attempts = [functools.partial(windowed, size) for size in windows]
        return or_else(attempt_one(index, attempts, self.outputs, [self.attention.peak]), whole)

    def on_first_positions(self, values: ir.Values, size: int) -> tuple[Any, list[Any]]:
        """For masks that show no others. Gives whether the hidden ones would have weighed zero, and the outputs."""
        inner, hiding = self._attend(values, Window(0, size)), self.attention.hiding
        is_exact = self._is_exact(inner) & (exactness.stays_hidden(hiding, values) if hiding.addends else True)
        return is_exact, inner.read_all(self.outputs)

    def visible_end(self, values: ir.Values) -> Any:
        first, span = self._visible_span(values)
        return first + span

    def _is_exact(self, values: ir.Values) -> Any:
        eqns = (self._graph.eqns[node] for node in self.attention.labels)
        divisors = [values.read(eqn.invars[1]) for eqn in eqns if eqn.primitive.name == "div"]
        return exactness.hides_exactly(self.attention.hiding, values[self.attention.peak], divisors)

    def _visible_span(self, values: ir.Values) -> tuple[Any, Any]:
        """The first position that any row sees, and how many there are up to the last."""
        length = self.attention.length
        seen, every_row_sees = jnp.ones(length, bool), jnp.array(True)
        for mask, view in self._masks:
            if mask.axis in view.axes:
                source = jnp.reshape(values.read(view.source), view.shape)
                visible = mask.shows((source == 0 if view.negated else source).astype(ir.dtype(mask.operand)))
                rows = jnp.moveaxis(visible, view.axes.index(mask.axis), -1).reshape(-1, length)
                seen, every_row_sees = seen & rows.any(0), every_row_sees & rows.any(1).all()
        positions = lax.iota(jnp.int32, length)
        first, last = jnp.where(seen, positions, length).min(), jnp.where(seen, positions, -1).max()
        # A row that sees nothing spreads its weight over every position.
        return first, jnp.where(every_row_sees & (first <= last), last + 1 - first, length)

    def _attend(self, outer: ir.Values, window: Window) -> ir.Values:
        """Run the attention on a window, and pad its weights back to all positions."""
        attention, values = self.attention, outer.fork()
        parts = dict(zip(self.operands.wanted, restricted.on_window(self.operands, outer, window)))

        def on_window(atom: ir.Atom, axis: int) -> Any:
            if isinstance(atom, ir.Var) and (atom, (axis,)) in parts:
                return parts[atom, (axis,)]
            value = values.read(atom)
            is_cut = value.shape[axis] != ir.shape(atom)[axis]
            return value if is_cut else window.take(value, axis, attention.length)

        def rule(eqn: ir.Eqn) -> list[Any] | None:
            label = attention.labels.get(self._graph.order.node(eqn))
            if label is None:
                return None
            operands = [
                on_window(atom, labels.index(label)) if label in labels else values.read(atom)
                for atom, labels in zip(eqn.invars, self._graph.axes[eqn].operands)
            ]
            return resize(self._graph.axes, eqn, operands, {label: Fraction(window.size, attention.length)})

        values.replay([self._graph.eqns[node] for node in attention.nodes], rule)
        for var in self.outputs:
            if var in attention.weights and window.size < attention.length:
                values[var] = window.put(ir.full_like(var, 0), attention.weights[var], values[var])
        return values
