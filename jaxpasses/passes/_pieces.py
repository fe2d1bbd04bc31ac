"""Run a loop's body with some values held as lists of pieces. A part of `SplitStackedCarries`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.axes import AxisTable
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.families import WRITES
from jaxpasses.analysis.terms import Terms

_VIEWS = families.REARRANGING | {"copy", "slice"}


class Pieces:
    """A body, and the values in it that are split along an axis into pieces of size 1."""

    def __init__(self, jaxpr: ir.Jaxpr) -> None:
        self.jaxpr, self.terms, self.table = jaxpr, Terms.of(jaxpr), AxisTable()
        self._axis: dict[ir.Var, int] = {}

    @functools.cached_property
    def graph(self) -> DependenceGraph:
        return DependenceGraph.of(self.jaxpr)

    def splitting(self, start: ir.Var, axis: int, result: ir.Atom | None, position: int) -> Pieces | ir.Eqn:
        """These pieces and those of one more carry, or the equation that needs that carry whole.

        Args:
            result: What the body returns for the carry, as its result number `position`.
        """
        split = {start: axis}
        if result is not None and (made := self._stacked(result, axis)):
            split[made[0].outvars[0]] = made[1]
        for eqn in self.jaxpr.eqns:
            uses = [i for i, atom in enumerate(eqn.invars) if isinstance(atom, ir.Var) and atom in split]
            if not uses:
                continue
            own = split.get(eqn.invars[0], -1) if isinstance(eqn.invars[0], ir.Var) else -1
            if uses != [0] or not self._axis.keys().isdisjoint(ir.variables(eqn.invars)):
                return eqn
            if (kept := self._kept_axis(eqn, own)) is not None:
                split[eqn.outvars[0]] = kept
            elif self.index(eqn, own) is None and not _unstacks(eqn, own):
                return eqn
            elif eqn.primitive.name in WRITES:
                split[eqn.outvars[0]] = own
        for i, atom in enumerate(self.jaxpr.outvars):
            wanted = axis if result is not None and i == position else None
            if (split.get(atom) if isinstance(atom, ir.Var) else None) != wanted or (
                wanted is not None and atom in self._axis
            ):
                return self.graph.definition(atom) or self.jaxpr.eqns[-1]
        extended = copy.copy(self)
        extended._axis = self._axis | split
        return extended

    def _stacked(self, atom: ir.Atom, axis: int) -> tuple[ir.Eqn, int] | None:
        """The stack that `atom` is a view of, if its pieces lie along `axis`."""
        return next(
            ((eqn, own) for outer, eqn, own in self.makers(atom) if outer == axis and eqn.primitive.name not in WRITES),
            None,
        )

    def makers(self, atom: ir.Atom) -> Iterator[tuple[int, ir.Eqn, int]]:
        """(axis of `atom`, equation, its own axis) for each way in which `atom` is put together from pieces."""
        axes = {axis: axis for axis in range(len(ir.shape(atom)))}
        while (eqn := self.graph.definition(atom)) and eqn.primitive.name in _VIEWS:
            atom = eqn.invars[0]
            kept = {self._kept_axis(eqn, axis): axis for axis in range(len(ir.shape(atom)))}
            axes = {outer: kept[own] for outer, own in axes.items() if own in kept}
        for outer, own in axes.items() if eqn else ():
            assert eqn is not None
            name = eqn.primitive.name
            is_stack = name == "stack" and eqn.params["axis"] == own
            is_join = (
                name == "concatenate" and eqn.params["dimension"] == own and len(eqn.invars) == ir.shape(atom)[own]
            )
            is_join = is_join and all(ir.shape(part)[own] == 1 for part in eqn.invars)
            if is_stack or is_join or (name in WRITES and self.index(eqn, own) is not None):
                yield outer, eqn, own

    def _kept_axis(self, eqn: ir.Eqn, axis: int) -> int | None:
        """Where a view has the axis, if it keeps it as it is."""
        if eqn.primitive.name not in _VIEWS:
            return None
        label, labels = self.table[eqn].operands[0][axis], self.table[eqn].results[0]
        kept = labels.index(label) if label is not None and label in labels else None
        return kept if kept is not None and ir.shape(eqn.outvars[0])[kept] == ir.shape(eqn.invars[0])[axis] else None

    def index(self, eqn: ir.Eqn, axis: int) -> int | None:
        """The one piece that a slice reads or a write changes."""
        name, index, extent = eqn.primitive.name, None, None
        if name == "slice":
            index, extent = eqn.params["start_indices"][axis], ir.shape(eqn.outvars[0])[axis]
        elif name == "dynamic_slice":
            index, extent = self.terms[eqn.invars[1 + axis]].range.value, ir.shape(eqn.outvars[0])[axis]
        elif name == "dynamic_update_slice":
            index, extent = self.terms[eqn.invars[2 + axis]].range.value, ir.shape(eqn.invars[1])[axis]
        elif name in WRITES and axis in (numbers := eqn.params["dimension_numbers"]).scatter_dims_to_operand_dims:
            index = self._component(eqn.invars[1], numbers.scatter_dims_to_operand_dims.index(axis))
            extent = int(axis in numbers.inserted_window_dims)
        return int(index) if extent == 1 and index is not None and 0 <= index < ir.shape(eqn.invars[0])[axis] else None

    def _component(self, indices: ir.Atom, component: int) -> float | None:
        eqn = self.graph.definition(indices)
        joins = eqn and eqn.primitive.name == "concatenate" and eqn.params["dimension"] == len(ir.shape(indices)) - 1
        if eqn and joins and all(ir.shape(part)[-1] == 1 for part in eqn.invars):
            indices = eqn.invars[component]
        return self.terms[indices].range.value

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
        if self._kept_axis(eqn, axis) is not None:
            scale = {self.table[eqn].operands[0][axis] or 0: Fraction(1, len(pieces))}
            return [[self.table.resize(eqn, [piece], scale)[0] for piece in pieces]]
        if (index := self.index(eqn, axis)) is None:
            return [jnp.squeeze(piece, axis) if name == "unstack" else piece for piece in pieces]
        if name.startswith("scatter"):
            operands[1] = self._indices_in_piece(eqn, operands[1], axis)
        result = _on_piece(eqn, [pieces[index], *operands[1:]], axis)
        return [[*pieces[:index], result, *pieces[index + 1 :]] if name in WRITES else result]

    def _indices_in_piece(self, scatter: ir.Eqn, indices: Any, axis: int) -> Any:
        """Constant components stay constants, so that the piece can be split in its turn."""
        columns = []
        for i, indexed in enumerate(scatter.params["dimension_numbers"].scatter_dims_to_operand_dims):
            column, known = indices[..., i : i + 1], 0 if indexed == axis else self._component(scatter.invars[1], i)
            columns.append(column if known is None else jnp.full_like(column, known))
        return jnp.concatenate(columns, -1)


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
