"""The positions at which a one-hot mask is set, as rows of the values that it masks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import counting, families
from jaxpasses.analysis.demand.restriction import Restriction, restrict
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import IN_RANGE
from jaxpasses.analysis.masks.finding import Mask
from jaxpasses.analysis.masks.zeros import Zero
from jaxpasses.emit.parts import Rows


@dataclasses.dataclass(frozen=True)
class HotRows:
    """One row for each id.

    Attributes:
        axes: Where each axis of the mask lies in the masked value.
        hot: Which of the mask's axes the ids count along.
    """

    mask: Mask
    axes: tuple[int, ...]
    hot: int
    found: counting.OneHot

    @staticmethod
    def of(mask: Mask, axes: Sequence[int], graph: Graph) -> HotRows | None:
        found = counting.one_hot(mask.source, graph)
        if found is None or mask.hot is None or not axes or not ir.is_unsharded(mask.source):
            return None
        return HotRows(mask, tuple(axes), mask.hot, found)

    @staticmethod
    def masking(atom: ir.Atom, zeros: Iterable[Zero], graph: Graph) -> HotRows | None:
        """Of the one-hot masks that make a value zero, the one with the most positions to an id."""
        found = []
        for zero in zeros:
            if zero.masking is None:
                continue
            rows = HotRows.of(zero.masking.mask, zero.along(atom), graph)
            # The rows read a factor that has a number for each id. Any other could hold a NaN that they miss.
            if rows and all(ir.size(var) >= rows.count for var in zero.masking.beside):
                found.append(rows)
        return max(found, key=lambda rows: rows.width, default=None)

    @property
    def width(self) -> int:
        return self.mask.shape[self.hot]

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the mask, with one position along the hot axis."""
        return tuple(1 if axis == self.hot else size for axis, size in enumerate(self.mask.shape))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def indices(self, values: ir.Values) -> tuple[Rows, Any]:
        """The rows, and which of them are real. An id that is out of range names position 0."""
        ids, (_, axis, first) = jnp.asarray(values.read(self.found.ids)), self.found
        sizes = [1 if i == axis else size for i, size in enumerate(ir.shape(self.mask.source))]
        ids = jnp.broadcast_to(lax.slice_in_dim(ids, 0, 1, axis=axis) if ids.ndim else ids, sizes).ravel()
        ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
        low, high = (jnp.asarray(limit, ids.dtype) for limit in (first, first + self.width - 1))
        with IN_RANGE.scope():
            is_real = (ids >= low) & (ids <= high)
        indices = [lax.broadcasted_iota(jnp.int32, self.shape, own).ravel() for own in range(len(self.shape))]
        indices[self.hot] = jnp.where(is_real, (ids - low).astype(jnp.int32), 0)
        return Rows(indices), is_real

    def part_of(self, atom: ir.Atom, graph: Graph) -> Restriction:
        """How to compute a value on these rows, without the elementwise work on all others."""
        varying = ir.varying_axes(self.found.ids)
        return restrict(
            graph,
            [(atom, self.axes)],
            self.mask.shape,
            may_repeat=lambda node, _: graph.eqns[node].primitive.name in families.FUSIBLE,
            may_take=lambda operand: ir.varying_axes(operand) >= varying,
        )
