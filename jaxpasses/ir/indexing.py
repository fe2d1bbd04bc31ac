"""One decoding of the dimension numbers of gathers and scatters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection

from jax import lax

from jaxpasses.ir import read
from jaxpasses.ir.read import Atom, Eqn


@dataclasses.dataclass(frozen=True)
class Indexing:
    """How a gather or a scatter relates its operand, its indices and its slices, which are its result or updates.

    Attributes:
        window: The axes of the slices that run within one slice. Their others run along the indices.
        dropped: The operand's axes of which a slice holds one position, and has no axis.
        indexed: For each component of an index, the operand's axis.
        batched, partners: Axes of the operand and of the indices that run together.
    """

    window: tuple[int, ...]
    dropped: tuple[int, ...]
    indexed: tuple[int, ...]
    batched: tuple[int, ...] = ()
    partners: tuple[int, ...] = ()

    @staticmethod
    def of(eqn: Eqn) -> Indexing:
        # Both kinds of dimension numbers list these five in this order, under different names.
        return Indexing(*map(tuple, eqn.params["dimension_numbers"]))

    def for_gather(self) -> lax.GatherDimensionNumbers:
        return lax.GatherDimensionNumbers(self.window, self.dropped, self.indexed, self.batched, self.partners)

    def for_scatter(self) -> lax.ScatterDimensionNumbers:
        return lax.ScatterDimensionNumbers(self.window, self.dropped, self.indexed, self.batched, self.partners)

    def spans(self) -> dict[int, int]:
        """By each axis of the operand that a slice keeps, the axis of the slices that runs along it."""
        rank = len(self.window) + len(self.dropped) + len(self.batched)
        kept = [axis for axis in range(rank) if axis not in self.dropped and axis not in self.batched]
        return dict(zip(kept, self.window))

    def renumbered(self, new_axis: Callable[[int], int]) -> Indexing:
        """The same indexing of an operand whose axes have moved."""
        pairs = sorted(zip(map(new_axis, self.batched), self.partners))
        return Indexing(
            self.window,
            dropped=tuple(sorted(map(new_axis, self.dropped))),
            indexed=tuple(map(new_axis, self.indexed)),
            batched=tuple(own for own, _ in pairs),
            partners=tuple(partner for _, partner in pairs),
        )

    def unbatched(self, axis: int) -> Indexing:
        """The same indexing of an operand whose one position along a batch axis serves all indices."""
        pairs = [(own, partner) for own, partner in zip(self.batched, self.partners) if own != axis]
        return dataclasses.replace(
            self,
            dropped=tuple(sorted([*self.dropped, axis])),
            batched=tuple(own for own, _ in pairs),
            partners=tuple(partner for _, partner in pairs),
        )

    def without(self, axes: Collection[int]) -> Indexing:
        """The same indexing once some axes that are spanned, and not indexed, have left the operand and the slices."""
        gone = [self.spans()[axis] for axis in axes]
        window = tuple(axis - sum(other < axis for other in gone) for axis in self.window if axis not in gone)
        return dataclasses.replace(self, window=window).renumbered(lambda a: a - sum(other < a for other in axes))


def slices_of(eqn: Eqn) -> Atom:
    """What a gather or a dynamic slice reads, or what a scatter or a dynamic update writes."""
    if eqn.primitive.name in ("gather", "dynamic_slice"):
        return eqn.outvars[0]
    return eqn.invars[update_position(eqn)]


def update_position(write: Eqn) -> int:
    return 1 if write.primitive.name == "dynamic_update_slice" else 2


def slice_sizes(eqn: Eqn) -> list[int]:
    """The size of one slice of a gather or a scatter, along each axis of the operand."""
    spans, sizes = Indexing.of(eqn).spans(), read.shape(slices_of(eqn))
    return [sizes[spans[axis]] if axis in spans else 1 for axis in range(len(read.shape(eqn.invars[0])))]
