"""A loop over the set flags of a vector, a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import lax

from jaxpasses.analysis.marks import ALL_LANES

T = TypeVar("T")


class FlaggedChunks:
    """Up to `most` flagged positions, in chunks of `size`. The last chunk is filled by repeating the last position."""

    def __init__(self, flags: Any, size: int, most: int) -> None:
        self._size = size
        self._listed = list_flagged(flags.ravel(), math.ceil(most / size) * size)
        self._flagged = flags.sum(dtype=jnp.int32)
        self.count = (self._flagged + (size - 1)) // size

    def positions(self, chunk: Any) -> Any:
        return lax.dynamic_slice_in_dim(self._listed, chunk * self._size, self._size, allow_negative_indices=False)

    def is_real(self, chunk: Any) -> Any:
        """Which of a chunk's positions are no repeats."""
        return chunk * self._size + lax.iota(jnp.int32, self._size) < self._flagged

    def loop(self, step: Callable[[Any, T], T], start: T) -> T:
        """`step` takes the number of a chunk, and the state."""
        return lax.fori_loop(jnp.int32(0), self.count, step, start)


def list_flagged(flags: Any, length: int) -> Any:
    """The indices of the set flags. Spare places repeat the last, so that they name no other lane."""
    lanes = lax.iota(jnp.int32, flags.size)
    with ALL_LANES.scope():
        places = jnp.where(flags, lax.cumsum(flags.astype(jnp.int32)) - 1, length)
        last = jnp.where(flags, lanes, 0).max()
    return jnp.full(length, last).at[places].set(lanes, mode="drop", wrap_negative_indices=False)
