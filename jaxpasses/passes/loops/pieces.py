"""Run a loop's body with some values held as lists of pieces. A part of `SplitStackedCarries`."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import views
from jaxpasses.analysis.families import WRITES
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.views import Step
from jaxpasses.emit.resizing import resize

_VIEWS = Step.REARRANGE | Step.SLICE | Step.COPY


class Pieces:
    """A body, and the values in it that are split along an axis into pieces of size 1."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.jaxpr = graph, graph.jaxpr
        self._axis: dict[ir.Var, int] = {}

    def splitting(self, start: ir.Var, axis: int, result: int | None = None) -> Pieces | ir.Eqn:
        """These pieces and those of one more carry, or the equation that needs that carry whole.

        Args:
            result: The place among the body's results of what it returns for the carry.
        """
        split = {start: axis}
        if result is not None:
            for outer, maker, own in self.makers(self.jaxpr.outvars[result]):
                if outer == axis and maker.primitive.name not in WRITES:
                    split[maker.outvars[0]] = own
        for eqn in self.jaxpr.eqns:
            if not split.keys().isdisjoint(ir.variables(eqn.invars)) and not self._follow(eqn, split):
                return eqn
        for i, atom in enumerate(self.jaxpr.outvars):
            found = split.get(atom) if isinstance(atom, ir.Var) else None
            is_right = found == axis and atom not in self._axis if i == result else found is None
            if not is_right:
                return self.graph.producer(atom) or self.jaxpr.eqns[-1]
        extended = copy.copy(self)
        extended._axis = self._axis | split
        return extended

    def _follow(self, eqn: ir.Eqn, split: dict[ir.Var, int]) -> bool:
        """Whether a user of the values in `split` can work on their pieces. If its result is split too, add it."""
        first, *others = eqn.invars
        if not isinstance(first, ir.Var) or not split.keys().isdisjoint(ir.variables(others)):
            return False
        if not self._axis.keys().isdisjoint(ir.variables(eqn.invars)):
            return False
        axis = split[first]
        if (kept := _kept_axis(eqn, axis)) is not None:
            split[eqn.outvars[0]] = kept
        elif self._index(eqn, axis) is None:
            return _unstacks(eqn, axis)
        elif eqn.primitive.name in WRITES:
            split[eqn.outvars[0]] = axis
        return True

    def makers(self, atom: ir.Atom) -> Iterator[tuple[int, ir.Eqn, int]]:
        """(axis of `atom`, equation, its own axis) for each way in which `atom` is put together from pieces."""
        view = self.graph.view(atom, _VIEWS)
        eqn = self.graph.producer(view.source)
        if eqn is None:
            return
        for outer, own in sorted((outer, own) for own, outer in enumerate(view.places) if outer is not None):
            if _stacks(eqn, own) or (eqn.primitive.name in WRITES and self._index(eqn, own) is not None):
                yield outer, eqn, own

    def _index(self, eqn: ir.Eqn, axis: int) -> int | None:
        """The one piece that a slice reads or a write changes."""
        name = eqn.primitive.name
        if name == "slice":
            index, extent = eqn.params["start_indices"][axis], ir.shape(eqn.outvars[0])[axis]
        elif name in ("dynamic_slice", "dynamic_update_slice"):
            starts = eqn.invars[-len(ir.shape(eqn.invars[0])) :]
            index, extent = self.graph.constant(starts[axis]), ir.shape(ir.slices_of(eqn))[axis]
        elif name in WRITES and axis in (indexing := ir.Indexing.of(eqn)).indexed and axis in indexing.dropped:
            index, extent = self._component(eqn.invars[1], indexing.indexed.index(axis)), 1
        else:
            return None
        is_one_piece = extent == 1 and index is not None and 0 <= index < ir.shape(eqn.invars[0])[axis]
        return int(index) if is_one_piece else None

    def _component(self, indices: ir.Atom, component: int) -> float | None:
        """One component of all of a scatter's indices, if it is constant."""
        eqn = self.graph.producer(indices)
        if eqn and eqn.primitive.name == "concatenate" and _stacks(eqn, len(ir.shape(indices)) - 1):
            indices = eqn.invars[component]
        return self.graph.constant(indices)

    def run(self, args: Sequence[Any]) -> list[Any]:
        values = ir.Values.entering(self.jaxpr, args)
        values.replay(self.jaxpr.eqns, lambda eqn: self._apply(eqn, values.read_all(eqn.invars)))
        return values.read_all(self.jaxpr.outvars)

    def _apply(self, eqn: ir.Eqn, operands: list[Any]) -> list[Any] | None:
        name = eqn.primitive.name
        axis = self._axis.get(eqn.invars[0]) if operands and isinstance(eqn.invars[0], ir.Var) else None
        if axis is None:
            if not eqn.outvars or (axis := self._axis.get(eqn.outvars[0])) is None:
                return None
            return [[jnp.expand_dims(piece, axis) if name == "stack" else piece for piece in operands]]
        pieces = list(operands[0])
        if _kept_axis(eqn, axis) is not None:
            scale = {self.graph.axes[eqn].operands[0][axis]: Fraction(1, len(pieces))}
            return [[resize(self.graph.axes, eqn, [piece], scale)[0] for piece in pieces]]
        if (index := self._index(eqn, axis)) is None:
            return [jnp.squeeze(piece, axis) if name == "unstack" else piece for piece in pieces]
        if name.startswith("scatter"):
            operands[1] = self._indices_in_piece(eqn, operands[1], axis)
        result = _on_piece(eqn, [pieces[index], *operands[1:]], axis)
        return [[*pieces[:index], result, *pieces[index + 1 :]] if name in WRITES else result]

    def _indices_in_piece(self, scatter: ir.Eqn, indices: Any, axis: int) -> Any:
        """Constant components stay constants, so that the piece can be split in its turn."""
        columns = []
        for i, indexed in enumerate(ir.Indexing.of(scatter).indexed):
            column = indices[..., i : i + 1]
            known = 0 if indexed == axis else self._component(scatter.invars[1], i)
            columns.append(column if known is None else jnp.full_like(column, known))
        return jnp.concatenate(columns, -1)


def _kept_axis(eqn: ir.Eqn, axis: int) -> int | None:
    """Where a view has the axis, if it keeps it as it is."""
    return views.kept_axes(eqn)[axis] if views.kind_of(eqn) & _VIEWS else None


def _stacks(eqn: ir.Eqn, axis: int) -> bool:
    if eqn.primitive.name == "concatenate":
        return eqn.params["dimension"] == axis and all(ir.shape(part)[axis] == 1 for part in eqn.invars)
    return eqn.primitive.name == "stack" and eqn.params["axis"] == axis


def _unstacks(eqn: ir.Eqn, axis: int) -> bool:
    by_ones = eqn.primitive.name == "split" and set(eqn.params["sizes"]) == {1}
    return (by_ones or eqn.primitive.name == "unstack") and eqn.params["axis"] == axis


def _on_piece(eqn: ir.Eqn, operands: list[Any], axis: int) -> Any:
    """A slice or a write, applied to the piece that it concerns. Dynamic slices clamp their own start."""
    name, piece = eqn.primitive.name, operands[0]
    if name == "slice":
        starts, limits = list(eqn.params["start_indices"]), list(eqn.params["limit_indices"])
        starts[axis], limits[axis] = 0, 1
        return lax.slice(piece, starts, limits, eqn.params["strides"])
    if name == "dynamic_update_slice" and jnp.shape(operands[1]) == piece.shape:
        return operands[1]
    sets = name == "scatter" and eqn.params["update_jaxpr"] is None
    if sets and operands[1].shape == (1,) and jnp.size(operands[2]) == piece.size:
        return jnp.reshape(operands[2], piece.shape)
    return ir.bind(eqn, operands)[0]
