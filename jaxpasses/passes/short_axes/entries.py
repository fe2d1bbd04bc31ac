"""An array that has been taken apart along its short axes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses.targets.prices.entries import LONGEST_SHORT_AXIS, MOST_FUSED


def long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > LONGEST_SHORT_AXIS]


def long_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(size for size in shape if size > LONGEST_SHORT_AXIS)


def grid_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if size > LONGEST_SHORT_AXIS else size for size in shape)


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """The elements at one position of all short axes.

    Attributes:
        array: A scalar, or an array with the long axes. Along one of size 1 it repeats itself.
        work: A token for each operation that XLA would fuse into its reader.
    """

    array: Any
    work: frozenset[object] = frozenset()

    @staticmethod
    def computed(array: Any, operands: Sequence[Entry]) -> Entry:
        """XLA repeats fused work in every kernel that needs it, so a long chain is stored."""
        work = frozenset([object()]).union(*(one.work for one in operands))
        return Entry(lax.optimization_barrier(array)) if len(work) > MOST_FUSED else Entry(array, work)

    def viewed(self, view: Callable[[Any], Any]) -> Entry:
        return Entry(view(self.array), self.work) if np.shape(self.array) else self


class Entries(NamedTuple):
    """`grid` holds an `Entry` for each position of the short axes, and has size 1 along the long ones."""

    shape: tuple[int, ...]
    grid: Any

    @staticmethod
    def of(array: Any) -> Entries:
        shape = np.shape(array)
        grid = np.empty(grid_shape(shape), object)
        short = [axis for axis in range(len(shape)) if axis not in long_axes(shape)]
        for start in np.ndindex(grid.shape):
            ends = [start[axis] + 1 if axis in short else size for axis, size in enumerate(shape)]
            grid[start] = Entry(lax.squeeze(lax.slice(array, start, ends), short) if short else array)
        return Entries(shape, grid)

    def joined(self) -> Any:
        long, sizes = long_axes(self.shape), long_shape(self.shape)
        short = [axis for axis in range(len(self.shape)) if axis not in long]
        arrays = [jnp.broadcast_to(entry.array, sizes) for entry in self.grid.flat]
        if len(arrays) == 1:
            return arrays[0].reshape(self.shape)
        leads = not long or all(self.shape[axis] == 1 for axis in short if axis > long[-1])
        order = [*short, *long] if leads else [*long, *short]
        stacked = jnp.stack(arrays, 0 if leads else -1)
        return stacked.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))


def each(function: Callable[..., Entry], *grids: Any) -> Any:
    """Apply a function across grids that broadcast, and only once to entries that repeat."""
    result = np.empty(np.broadcast_shapes(*(grid.shape for grid in grids)), object)
    result[...] = np.frompyfunc(functools.cache(function), len(grids), 1)(*grids)
    return result
