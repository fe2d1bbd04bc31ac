"""The flagged positions of a mask as groups of rows, such as experts and their tokens."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.masks.finding import Compared, Mask
from jaxpasses.analysis.masks.placement import Masking, Tie, Ties, positions


@dataclasses.dataclass(frozen=True)
class Grid:
    """Some axes of a mask. Along its others, one flag is picked or any will do.

    Attributes:
        spans: The axes, as the fewest ties that cover them, from the largest stride down.
        group: The axis whose positions run one after another, since each has large operands of its own.
    """

    mask: Mask
    picks: frozenset[Tie]
    spans: tuple[Tie, ...]
    group: Tie | None = None

    @staticmethod
    def of(masking: Masking) -> Grid:
        return Grid(masking.mask, masking.picks, _merged(filter(None, masking.ties)))

    @property
    def size(self) -> int:
        return positions(self.spans)

    @property
    def groups(self) -> int:
        return self.group.size if self.group else 1

    @property
    def rows(self) -> int:
        return self.size // self.groups

    def is_group(self, tie: Tie | None) -> bool:
        return tie is not None and self.group is not None and _lies_in(tie, self.group)

    def is_row(self, tie: Tie | None) -> bool:
        return tie is not None and not self.is_group(tie)

    def has_groups(self, ties: Ties) -> bool:
        return any(map(self.is_group, ties))

    def has_rows(self, ties: Ties) -> bool:
        return any(map(self.is_row, ties))

    def own(self, ties: Ties) -> Ties:
        return tuple(tie if tie and any(_lies_in(tie, span) for span in self.spans) else None for tie in ties)

    def covered_by(self, masking: Masking) -> Ties | None:
        """The ties along this grid, if the masking flags nothing outside its flagged positions."""
        if masking.mask != self.mask or masking.picks != self.picks:
            return None
        ties = self.own(masking.ties)
        covers_groups = positions(tie for tie in ties if self.is_group(tie)) == self.groups
        return ties if covers_groups and positions(ties) == self.size else None

    def flags(self, values: ir.Values, exceptions: Iterable[tuple[ir.Var, Ties]]) -> Any:
        """A matrix of groups by rows."""
        mask = self.mask
        flags, everywhere = jnp.ravel(_flags_of(mask, values[mask.source])), lax.iota(jnp.int32, mask.size)
        for var, ties in exceptions:
            flags |= (values[var] != 0)[tuple(position(tie, everywhere) if tie else 0 for tie in ties)]
        kept = [*filter(None, [self.group]), *self._row_spans()]
        edges = {1, mask.size}.union(*((tie.stride, tie.stride * tie.size) for tie in (*kept, *self.picks)))
        strides = sorted(edges, reverse=True)
        flags = flags.reshape([outer // inner for outer, inner in itertools.pairwise(strides)])
        for pick in self.picks:
            flags = lax.slice_in_dim(flags, pick.start, pick.start + 1, axis=strides.index(pick.stride) - 1)
        axes = [strides.index(tie.stride) - 1 for tie in kept]
        return jnp.moveaxis(flags, axes, range(len(axes))).reshape(self.groups, self.rows, -1).any(2)

    def flat_index(self, group: Any, rows: Any) -> Any:
        """Where some rows of a group lie in the flattened mask."""
        index, spans = group * self.group.stride if self.group else 0, self._row_spans()
        for i, span in enumerate(spans):
            digit = lax.div(rows, jnp.int32(positions(spans[i + 1 :])))
            index += lax.rem(digit, jnp.int32(span.size)) * span.stride
        return index

    def _row_spans(self) -> list[Tie]:
        spans = []
        for span in self.spans:
            if self.group and _lies_in(self.group, span):
                above = self.group.stride * self.group.size
                spans.append(Tie(above, span.stride * span.size // above))
                spans.append(Tie(span.stride, self.group.stride // span.stride))
            else:
                spans.append(span)
        return [span for span in spans if span.size > 1]


def position(tie: Tie, flat_index: Any) -> Any:
    """Where a flag lies along a tied axis."""
    flat_index = jnp.asarray(flat_index, jnp.int32)
    return lax.rem(lax.div(flat_index, jnp.int32(tie.stride)), jnp.int32(tie.size)) + tie.start


def _lies_in(tie: Tie, span: Tie) -> bool:
    return tie.stride % span.stride == 0 and (span.stride * span.size) % (tie.stride * tie.size) == 0


def _merged(ties: Iterable[Tie]) -> tuple[Tie, ...]:
    spans: list[Tie] = []
    for tie in sorted(ties):
        if spans and spans[-1].stride * spans[-1].size == tie.stride:
            spans[-1] = Tie(spans[-1].stride, spans[-1].size * tie.size)
        else:
            spans.append(Tie(tie.stride, tie.size))
    return tuple(reversed(spans))


def _flags_of(mask: Mask, source: Any) -> Any:
    if isinstance(mask.reading, Compared):
        return source == mask.reading.number if mask.reading.is_equal else source != mask.reading.number
    sizes, partners = mask.reading
    batched, indexed = tuple(range(len(partners))), tuple(range(len(partners), len(sizes)))
    numbers = ir.Indexing((), indexed, indexed, batched, partners).for_scatter()
    # An index that is out of range marks the nearest position, which covers every mode.
    return lax.scatter(jnp.zeros(sizes, bool), source, jnp.ones(source.shape[:-1], bool), numbers, mode="clip")
