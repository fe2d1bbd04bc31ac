"""One equation on a chunk of flagged rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.axes import Labels
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks import placement
from jaxpasses.analysis.masks.placement import Masking, Ties, positions
from jaxpasses.analysis.views import Step
from jaxpasses.emit.moving import contract
from jaxpasses.emit.resizing import resize
from jaxpasses.passes.zeros.grids import Grid

SUMS = frozenset({"conv_general_dilated", "dot_general", "reduce_sum"})
# These move tied axes, which then have no label.
_SHIFTING = frozenset({"pad", "reshape", "slice"})
_ROW = "row"

# A value, and how the grid lies in it.
Part = tuple[ir.Atom, Ties]


@dataclasses.dataclass(frozen=True)
class GridCut:
    """Where the grid lies in the values of an equation.

    Attributes:
        labels: For each operand. A product reads a shared matrix as it is stored, and not through a transpose.
        lead: The label along which the rows of a chunk run.
    """

    eqn: ir.Eqn
    operands: Sequence[Part]
    results: Sequence[Ties]
    labels: Sequence[Labels] = ()
    lead: int | None = None

    @property
    def regroups(self) -> bool:
        """Whether it merges, splits or shifts the tied axes."""
        sides = [self.operands[0], (self.eqn.outvars[0], self.results[0])] if self.operands else []
        sizes = {tuple(size for size, tie in zip(ir.shape(atom), ties) if tie) for atom, ties in sides}
        return self.eqn.primitive.name in _SHIFTING and len(sizes) > 1

    def is_sum(self, grid: Grid) -> bool:
        """Whether several positions of the grid add to one of the result."""
        return positions(self.results[0]) < grid.size


def cut(eqn: ir.Eqn, place: int, ties: Ties, grid: Grid, graph: Graph) -> GridCut | None:
    """Cut an equation so that one of its values has these ties. Its operands are numbered first, then its results."""
    atoms, inputs = [*eqn.invars, *eqn.outvars], len(eqn.invars)
    if not all(ir.is_unsharded(atom) and ir.has_static_shape(atom) and ir.size(atom) for atom in atoms):
        return None
    is_shifting = eqn.primitive.name in _SHIFTING
    found = _shifted(eqn, ties, grid, graph) if is_shifting else _labelled(eqn, place, ties, grid, graph)
    if found is None or (place >= inputs and any(positions(own) < grid.size for own in found.results)):
        return None
    # Inside shard_map, a part differs between devices wherever the flags do.
    varying = ir.varying_axes(grid.mask.source)
    parts = [atom for atom, own in (*found.operands, *zip(eqn.outvars, found.results)) if any(own)]
    is_typed = all(ir.varying_axes(atom) >= varying for atom in (*parts, *eqn.outvars))
    return found if is_typed and all(isinstance(atom, ir.Var) for atom in parts) else None


def _shifted(eqn: ir.Eqn, ties: Ties, grid: Grid, graph: Graph) -> GridCut | None:
    if eqn.params.get("dimensions") is not None:
        return None
    # No flags are joined on the way, so the mask may as well have just these.
    exact = dataclasses.replace(grid.mask, shape=(grid.size,), hot=None, is_chosen=False)
    before = placement.across(Masking(exact, ties), eqn, len(eqn.invars), 0, graph)
    own = grid.covered_by(Masking(grid.mask, before.ties, grid.picks)) if before else None
    return (
        None if own is None else GridCut(eqn, [(eqn.invars[0], own), *((atom, ()) for atom in eqn.invars[1:])], [ties])
    )


def _labelled(eqn: ir.Eqn, place: int, ties: Ties, grid: Grid, graph: Graph) -> GridCut | None:
    signature, atoms = graph.axes[eqn], [*eqn.invars, *eqn.outvars]
    labels = [*signature.operands, *signature.results]
    tied = placement.by_label(ties, atoms[place], labels[place], signature.blocks)
    if positions(tied.values()) < grid.size:
        return None
    for atom, names in zip(atoms, labels):
        if any(name in tied and size != signature.blocks[name] for name, size in zip(names, ir.shape(atom))):
            return None
    rows = [name for name, tie in tied.items() if grid.is_row(tie)]
    having_rows = [names for names in (*labels, *signature.meetings) if not set(rows).isdisjoint(names)]
    leads = [name for name in rows if all(name in names for names in having_rows)]
    if rows and not leads:
        return None
    if eqn.primitive.name == "conv_general_dilated" and eqn.params["feature_group_count"] > 1 and set(tied) != {0}:
        return None

    def ties_of(names: Sequence[Any]) -> Ties:
        return tuple(tied.get(name) for name in names)

    operands: list[Part] = []
    operand_labels: list[Any] = []
    for atom, names in zip(eqn.invars, signature.operands):
        # With one row in each group, the matrix is the larger operand.
        is_shared = set(rows).isdisjoint(names) if rows else ir.size(atom) > grid.size * ir.size(eqn.outvars[0])
        view = graph.view(atom, Step.TRANSPOSE if eqn.primitive.name == "dot_general" and is_shared else Step.NONE)
        operand_labels.append(tuple(view.labels(names)))
        operands.append((view.source, ties_of(operand_labels[-1])))
    return GridCut(eqn, operands, list(map(ties_of, signature.results)), operand_labels, leads[0] if leads else None)


def apply(cut: GridCut, operands: Sequence[Any], grid: Grid, chunk: int, graph: Graph) -> list[Any]:
    """Run the equation on parts. A part lacks its value's tied axes, and has the rows first if it has any."""
    eqn, name = cut.eqn, cut.eqn.primitive.name
    if name in _SHIFTING:
        return [_shift(cut, operands, chunk if grid.rows > 1 else None)]
    signature = graph.axes[eqn]
    labels = [_of_part(names, ties, grid) for names, (_, ties) in zip(cut.labels, cut.operands)]
    result = _of_part(signature.results[0], cut.results[0], grid)
    if name == "dot_general":
        # XLA has its fastest code for a plain matrix product, with the rows on the left.
        step = -1 if _ROW in labels[1] and _ROW not in labels[0] else 1
        return [contract(eqn, operands[::step], labels[::step], result)]
    if name == "transpose":
        return [lax.transpose(operands[0], [labels[0].index(label) for label in result])]
    if name in families.ELEMENTWISE:
        return ir.bind(eqn, [_like_result(x, part, cut, grid) for x, part in zip(operands, cut.operands)])
    return _resized(cut, operands, chunk, graph)


def _of_part(labels: Labels, ties: Ties, grid: Grid) -> list[Hashable]:
    untied: list[Hashable] = [label for label, tie in zip(labels, ties) if not tie]
    return [_ROW, *untied] if grid.has_rows(ties) else untied


def _like_result(value: Any, operand: Part, cut: GridCut, grid: Grid) -> Any:
    """An operand that is stretched has axes of size 1 where the result has ties."""
    (atom, ties), (result,) = operand, cut.results
    if not ir.shape(atom):
        return value
    rows = value.shape[:1] if grid.has_rows(ties) else (1,) * grid.has_rows(result)
    return lax.reshape(value, [*rows, *(size for size, tie in zip(ir.shape(atom), result) if not tie)])


def _resized(cut: GridCut, operands: Sequence[Any], chunk: int, graph: Graph) -> list[Any]:
    """The rows go where the leading label lies, and the other tied axes get size 1."""
    signature, scales = graph.axes[cut.eqn], {}

    def with_axes(value: Any, labels: Labels, ties: Ties) -> Any:
        if cut.lead is not None and cut.lead in labels:
            value = jnp.moveaxis(value, 0, sum(not tie for tie in ties[: labels.index(cut.lead)]))
        return jnp.expand_dims(value, _single(labels, ties, cut)) if any(ties) else value

    def without_axes(value: Any, labels: Labels, ties: Ties) -> Any:
        value = lax.squeeze(value, _single(labels, ties, cut))
        if cut.lead is not None and cut.lead in labels:
            return jnp.moveaxis(value, sum(not tie for tie in ties[: labels.index(cut.lead)]), 0)
        return value

    operand_ties = [ties for _, ties in cut.operands]
    for labels, ties in zip([*cut.labels, *signature.results], [*operand_ties, *cut.results]):
        for label in (label for label, tie in zip(labels, ties) if tie and label is not None):
            scales[label] = Fraction(chunk if label == cut.lead else 1, signature.blocks[label])
    results = resize(graph.axes, cut.eqn, list(map(with_axes, operands, cut.labels, operand_ties)), scales)
    return list(map(without_axes, results, signature.results, cut.results))


def _single(labels: Labels, ties: Ties, cut: GridCut) -> list[int]:
    return [axis for axis, tie in enumerate(ties) if tie and labels[axis] != cut.lead]


def _shift(cut: GridCut, operands: Sequence[Any], rows: int | None) -> Any:
    eqn, (ties,) = cut.eqn, cut.results

    def untied(each: Sequence[Any], for_rows: Any) -> list[Any]:
        return [for_rows] * (rows is not None) + [one for one, tie in zip(each, ties) if not tie]

    if eqn.primitive.name == "reshape":
        return lax.reshape(operands[0], untied(ir.shape(eqn.outvars[0]), rows))
    if eqn.primitive.name == "pad":
        return lax.pad(operands[0], operands[1], untied(eqn.params["padding_config"], (0, 0, 0)))
    strides = untied(eqn.params["strides"] or [1] * len(ties), 1)
    return lax.slice(
        operands[0], untied(eqn.params["start_indices"], 0), untied(eqn.params["limit_indices"], rows), strides
    )
