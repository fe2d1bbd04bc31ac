"""Which blocks of keys each block of queries sees."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.copies import Copies
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit.parts import one_copy
from jaxpasses.passes.attention import exactness
from jaxpasses.passes.attention.hiding import ScoreMask
from jaxpasses.passes.attention.softmax import Softmax

# For an estimate, a mask is read at this many places in each block.
_SAMPLES = 4


@dataclasses.dataclass(frozen=True)
class Sight:
    """A block counts as seen if it is in any row of the batch, or in any head. `sizes` are those of a block."""

    softmax: Softmax
    queries: int
    sizes: tuple[int, int]
    copies: Copies
    graph: Graph

    @property
    def _counts(self) -> tuple[int, int]:
        shape = ir.shape(self.softmax.exp.outvars[0])
        return shape[self.queries] // self.sizes[0], shape[self.softmax.axis] // self.sizes[1]

    def seen(self, values: ir.Values) -> Any:
        hiding, seen = self.softmax.hiding, jnp.ones(self._counts, bool)
        for mask in hiding.masks:
            seen &= self._by_block(mask.shows(one_copy(mask.operand, self.copies, values)), mask)
        return seen | ~exactness.stays_hidden(hiding, values) if hiding.addends else seen

    def estimate(self) -> tuple[np.ndarray, bool]:
        """The blocks that may be seen, by a sample, and whether all data shows the same."""
        seen, is_fixed = np.ones(self._counts, bool), True
        for mask in self.softmax.hiding.masks:
            chosen = {}
            for axis, count, size in zip((self.queries, self.softmax.axis), self._counts, self.sizes):
                if axis in mask.places and ir.shape(mask.operand)[mask.places.index(axis)] > 1:
                    within = np.linspace(0, size - 1, _SAMPLES).astype(int)
                    chosen[mask.places.index(axis)] = (size * np.arange(count)[:, None] + within).ravel()
            surely, possibly = mask.shown_bounds(self.graph, chosen)
            seen &= self._by_block(possibly, mask)
            is_fixed &= bool(np.all(surely == possibly))
        return seen, is_fixed

    def _by_block(self, shown: Any, mask: ScoreMask) -> Any:
        """For arrays of NumPy or of JAX."""
        if self.queries not in mask.places:
            shown, places = shown[..., None], [*mask.places, self.queries]
        else:
            places = list(mask.places)
        axes = places.index(self.queries), places.index(self.softmax.axis)
        shown = shown.transpose(*(axis for axis in range(shown.ndim) if axis not in axes), *axes)
        *_, queries, keys = shown.shape
        rows, columns = min(queries, self._counts[0]), min(keys, self._counts[1])
        by_key = shown.reshape(-1, rows, queries // rows, keys).any((0, 2))
        return by_key.reshape(rows, columns, -1).any(2)
