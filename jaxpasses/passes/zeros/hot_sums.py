"""A sum or a product over a one-hot mask reads or writes one row for each id. A part of `IndexOneHots`.

one_hot(ids) @ table       ->   table[ids]
one_hot(ids).T @ updates   ->   zeros.at[ids].add(updates)
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.axes import Signature
from jaxpasses.analysis.demand.restriction import Restriction
from jaxpasses.analysis.marks import IN_RANGE
from jaxpasses.analysis.masks.zeros import zeros_of
from jaxpasses.emit import restricted
from jaxpasses.emit.moving import contract
from jaxpasses.emit.parts import Rows, only_flagged, zeros_for_sums
from jaxpasses.passes.zeros.hot_rows import HotRows
from jaxpasses.rewriting import Hazard, Offer, Proposal, Site
from jaxpasses.targets.prices import one_hots

_ROW = "row"


def index_sum(eqn: ir.Eqn, site: Site) -> Proposal:
    graph, (result,) = site.graph, eqn.outvars
    if "eq" not in ir.nodes_by_primitive(graph.jaxpr.jaxpr) or not ir.has_dtype(result, jnp.number):
        return None
    if not all(ir.is_unsharded(atom) and ir.has_static_shape(atom) and ir.size(atom) for atom in (*eqn.invars, result)):
        return None
    if ir.has_algorithm(eqn):
        return None
    for side, zeros in enumerate(zeros_of(graph).of_operands(eqn, graph)):
        if (hot := HotRows.masking(eqn.invars[side], zeros, graph)) is None:
            continue
        is_flags = any(zero.origin is eqn and zero.key == hot.mask for zero in zeros)
        found = _HotSum(eqn, graph.axes[eqn], side, hot, None if is_flags else hot.part_of(eqn.invars[side], graph))
        if set(found.labels).issubset(found.signature.results[0]):
            continue
        reads = [
            hot.found.ids,
            *eqn.invars[:side],
            *eqn.invars[side + 1 :],
            *(found.part.inputs() if found.part else ()),
        ]
        what = "a scatter-add" if found.scatters else "a gather"
        return Offer.replaying(
            found.build,
            reads,
            f"this {eqn.primitive.name} over a one-hot axis of {hot.width} became {what}",
            price=functools.partial(one_hots.indexing, eqn, found.moved_shapes(), hot.count, found.scatters, graph),
            hazards=Hazard.INDEXES | (Hazard.DROPS_NAN if ir.has_dtype(result, jnp.inexact) else Hazard.NONE),
        )
    return None


@dataclasses.dataclass(frozen=True)
class _HotSum:
    """`part` computes the masked operand on the rows. It is None if that operand is the mask itself."""

    eqn: ir.Eqn
    signature: Signature
    side: int
    hot: HotRows
    part: Restriction | None

    @property
    def labels(self) -> list[Any]:
        """Those of the mask's axes."""
        return [self.signature.operands[self.side][axis] for axis in self.hot.axes]

    @property
    def scatters(self) -> bool:
        return self.labels[self.hot.hot] in self.signature.results[0]

    def moved_shapes(self) -> list[one_hots.IndexedRow]:
        """What one row holds of each value that has an axis of the mask."""
        values = zip([*self.eqn.invars, *self.eqn.outvars], [*self.signature.operands, *self.signature.results])
        return [one_hots.IndexedRow(atom, [name in self.labels for name in names]) for atom, names in values]

    def build(self, values: ir.Values) -> list[Any]:
        rows, is_real = self.hot.indices(values)
        terms, names = self._terms(values, rows)
        result, (var,) = list(self.signature.results[0]), self.eqn.outvars
        zeros = zeros_for_sums(var)
        summed = [axis for axis, name in enumerate(names) if name != _ROW and name not in result]
        terms, rest = (
            lax.reduce_sum(terms.astype(zeros.dtype), summed),
            [name for name in result if name not in self.labels],
        )
        kept = [name for name in names if name == _ROW or name in result]
        terms = _arranged(terms, kept, [_ROW, *rest], {_ROW: self.hot.count, **dict(zip(result, ir.shape(var)))})
        written = [i for i, name in enumerate(self.labels) if name in result]
        order = [*(self.labels[i] for i in written), *rest]
        if self.scatters:
            # Rows are written whole, and XLA cancels the transpose that often follows.
            zeros = lax.transpose(zeros, [result.index(name) for name in order])
            places = Rows([rows.indices[i] for i in written])
            total = places.put_real(zeros, range(len(written)), terms, is_real, adds=True)
        else:
            with IN_RANGE.scope():
                terms = only_flagged(terms, 0, is_real)
            terms = terms.reshape(*self.hot.shape, *terms.shape[1:])
            total = lax.reduce_sum(terms, [i for i in range(len(self.labels)) if i not in written])
        return [lax.transpose(total, [order.index(name) for name in result]).astype(ir.dtype(var))]

    def _terms(self, values: ir.Values, rows: Rows) -> tuple[Any, list[Hashable]]:
        """What each row adds to the result, and its labels."""
        eqn, own = self.eqn, self.signature.operands[self.side]
        own_names: list[Hashable] = [_ROW, *(name for name in own if name not in self.labels)]
        if self.part:
            with IN_RANGE.scope():
                (factor,) = restricted.on_rows(self.part, values, rows)
        else:
            atom = eqn.invars[self.side]
            sizes = [size for name, size in zip(own, ir.shape(atom)) if name not in self.labels]
            factor = jnp.ones([rows.size, *sizes], ir.dtype(atom))
        if eqn.primitive.name == "reduce_sum":
            return factor, own_names
        other, other_labels = values.read(eqn.invars[1 - self.side]), self.signature.operands[1 - self.side]
        axes = tuple(other_labels.index(name) if name in other_labels else None for name in self.labels)
        other = rows.take(jnp.asarray(other), axes, self.hot.mask.shape)
        other = lax.squeeze(other, [axis + 1 for axis in axes if axis is not None])
        other_names: list[Hashable] = [_ROW, *(name for name in other_labels if name not in self.labels)]
        if self.part is None:
            return other, other_names
        names: list[Hashable] = [_ROW, *(name for name in self.signature.results[0] if name not in self.labels)]
        return contract(eqn, [ir.varying_like(factor, eqn.invars), other], [own_names, other_names], names), names


def _arranged(value: Any, names: Sequence[Hashable], wanted: Sequence[Hashable], sizes: dict[Any, int]) -> Any:
    present = [name for name in wanted if name in names]
    value = lax.transpose(value, [names.index(name) for name in present])
    return lax.broadcast_in_dim(value, [sizes[name] for name in wanted], [wanted.index(name) for name in present])
