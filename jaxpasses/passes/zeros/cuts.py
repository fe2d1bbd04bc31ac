"""One equation on a chunk of flagged rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import maskings
from jaxpasses.analysis.axes import Labels, contract
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.maskings import Masking, Ties, positions
from jaxpasses.analysis.views import Step
from jaxpasses.passes.zeros.grids import Grid

SUMS = frozenset({"conv_general_dilated", "dot_general", "reduce_sum"})
# These move tied axes, which then have no label.
_SHIFTING = frozenset({"pad", "reshape", "slice"})

# A value, and how the grid lies in it.
Part = tuple[ir.Atom, Ties]


@dataclasses.dataclass(frozen=True)
class Cut:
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

    def is_sum(self, grid: Grid) -> bool:
        """Whether several positions of the grid add to one of the result."""
        return positions(self.results[0]) < grid.size


def cut(eqn: ir.Eqn, place: int, ties: Ties, grid: Grid, graph: Graph) -> Cut | None:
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


def _shifted(eqn: ir.Eqn, ties: Ties, grid: Grid, graph: Graph) -> Cut | None:
    if eqn.params.get("dimensions") is not None:
        return None
    # No flags are joined on the way, so the mask may as well have just these.
    exact = dataclasses.replace(grid.mask, shape=(grid.size,), hot=None, is_chosen=False)
    before = maskings.across(Masking(exact, ties), eqn, len(eqn.invars), 0, graph)
    own = before and grid.covered_by(Masking(grid.mask, before.ties, grid.picks))
    return None if own is None else Cut(eqn, [(eqn.invars[0], own), *((atom, ()) for atom in eqn.invars[1:])], [ties])


def _labelled(eqn: ir.Eqn, place: int, ties: Ties, grid: Grid, graph: Graph) -> Cut | None:
    signature, atoms = graph.axes[eqn], [*eqn.invars, *eqn.outvars]
    labels = [*signature.operands, *signature.results]
    tied = maskings.by_label(ties, atoms[place], labels[place], signature.blocks)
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
        is_shared = set(rows).isdisjoint(names) if rows else ir.size(atom) > ir.size(eqn.outvars[0])
        view = graph.view(atom, Step.TRANSPOSE if eqn.primitive.name == "dot_general" and is_shared else Step.NONE)
        operand_labels.append(tuple(view.labels(names)))
        operands.append((view.source, ties_of(operand_labels[-1])))
    return Cut(eqn, operands, list(map(ties_of, signature.results)), operand_labels, leads[0] if leads else None)


def apply(cut: Cut, operands: Sequence[Any], grid: Grid, chunk: int, graph: Graph) -> list[Any]:
    """Run the equation on parts, whose shapes `Grid.sizes` gives."""
    eqn, name = cut.eqn, cut.eqn.primitive.name
    if name in _SHIFTING:
        return [_shift(cut, operands, grid.sizes(eqn.outvars[0], cut.results[0], chunk))]
    signature = graph.axes[eqn]

    def swapped(value: Any, ties: Ties, labels: Labels) -> Any:
        first = grid.lead(ties)
        return value if first is None or labels[first] == cut.lead else value.swapaxes(first, labels.index(cut.lead))

    operands = [swapped(x, ties, labels) for x, (_, ties), labels in zip(operands, cut.operands, cut.labels)]
    if name == "dot_general":
        results = [_product(cut, operands, signature.results[0], grid)]
    else:
        values = zip([*cut.labels, *signature.results], [*(ties for _, ties in cut.operands), *cut.results])
        tied = {label for labels, ties in values for label, tie in zip(labels, ties) if tie}
        scales = {label: Fraction(chunk if label == cut.lead else 1, signature.blocks[label or 0]) for label in tied}
        results = graph.axes.resize(eqn, operands, scales)
    return list(map(swapped, results, cut.results, signature.results))


def _shift(cut: Cut, operands: Sequence[Any], sizes: Sequence[int]) -> Any:
    eqn, (ties,) = cut.eqn, cut.results

    def untied(param: str, plain: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(new if tie else old for old, new, tie in zip(eqn.params[param], plain, ties))

    if eqn.primitive.name == "reshape":
        return lax.reshape(operands[0], sizes)
    if eqn.primitive.name == "pad":
        return lax.pad(operands[0], operands[1], untied("padding_config", [(0, 0, 0)] * len(sizes)))
    starts, limits = untied("start_indices", [0] * len(sizes)), untied("limit_indices", sizes)
    return lax.slice(operands[0], starts, limits, eqn.params["strides"])


def _product(cut: Cut, operands: Sequence[Any], result: Labels, grid: Grid) -> Any:
    """XLA has its fastest code for a plain matrix product, with the rows on the left."""
    sides = []
    for value, (_, ties), labels in zip(operands, cut.operands, cut.labels):
        single = [axis for axis, tie in enumerate(ties) if tie and labels[axis] != cut.lead]
        sides.append((lax.squeeze(value, single), [name for axis, name in enumerate(labels) if axis not in single]))
    if cut.lead not in sides[0][1] and cut.lead in sides[1][1]:
        sides.reverse()
    single = [axis for axis, tie in enumerate(cut.results[0]) if tie and result[axis] != cut.lead]
    kept = [name for axis, name in enumerate(result) if axis not in single]
    return jnp.expand_dims(contract(cut.eqn, *zip(*sides), kept), single)  # type: ignore[call-arg, arg-type]
