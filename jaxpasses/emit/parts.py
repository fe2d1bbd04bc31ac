"""Parts of an array along some of its axes, and the code that cuts them out and puts them back.

An axis has `count` positions. A longer dimension, as after a reshape, holds that many blocks.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.axes import Axes
from jaxpasses.analysis.copies import Copies
from jaxpasses.analysis.graph import Graph


@dataclasses.dataclass(frozen=True)
class Window:
    """`size` consecutive positions of one axis. `start` may be traced, and is in range."""

    start: Any
    size: int

    def take(self, value: Any, axis: int, count: int) -> Any:
        if self.size == count:
            return value
        block = value.shape[axis] // count
        start, size = self.start * block, self.size * block
        if isinstance(start, int):
            return lax.slice_in_dim(value, start, start + size, axis=axis)
        return lax.dynamic_slice_in_dim(value, start, size, axis, allow_negative_indices=False)

    def put(self, whole: Any, axis: int, part: Any) -> Any:
        return lax.dynamic_update_slice_in_dim(whole, part, self.start, axis)


@dataclasses.dataclass(frozen=True)
class Rows:
    """Positions that are picked by index: for each of the axes, a vector of indices that are in range."""

    indices: Sequence[Any]

    @property
    def size(self) -> int:
        return len(self.indices[0])

    def take(self, value: Any, axes: Axes, counts: Sequence[int]) -> Any:
        """Stack the block that belongs to each row. The blocks keep all axes of `value`."""
        sizes, starts = list(value.shape), {}
        for axis, count, index in zip(axes, counts, self.indices):
            if axis is not None:
                sizes[axis] //= count
                starts[axis] = index * sizes[axis]
        indexing = ir.Indexing(window=tuple(range(1, value.ndim + 1)), dropped=(), indexed=tuple(starts))
        indices = jnp.stack(list(starts.values()), 1)
        return lax.gather(value, indices, indexing.for_gather(), sizes, mode="promise_in_bounds")

    def put(self, whole: Any, axes: Sequence[int], rows: Any) -> Any:
        """Write `rows`, which have their number as the first axis and lack `axes`."""
        indexing = ir.Indexing(window=tuple(range(1, rows.ndim)), dropped=tuple(sorted(axes)), indexed=tuple(axes))
        indices = jnp.stack(self.indices, 1)
        return lax.scatter(whole, indices, rows, indexing.for_scatter(), mode="promise_in_bounds")

    def put_real(self, whole: Any, axes: Sequence[int], rows: Any, is_real: Any, *, adds: bool) -> Any:
        """Write or add only those of `rows` that are marked."""
        indexing = ir.Indexing(window=tuple(range(1, rows.ndim)), dropped=tuple(sorted(axes)), indexed=tuple(axes))
        indices = jnp.where(is_real[:, None], jnp.stack(self.indices, 1), -1)
        return (lax.scatter_add if adds else lax.scatter)(whole, indices, rows, indexing.for_scatter(), mode="drop")


def corner(value: Any, shape: Sequence[int]) -> Any:
    """The first positions along every axis. It stands for any part of a value that repeats itself."""
    return value if tuple(shape) == getattr(value, "shape", ()) else lax.slice(value, [0] * len(shape), shape)


def one_copy(atom: ir.Atom, copies: Copies, values: ir.Values) -> Any:
    """A traced value, with size 1 along the axes where it only repeats itself."""
    sizes = [1 if copies[atom].get(axis) == size else size for axis, size in enumerate(ir.shape(atom))]
    value = corner(jnp.asarray(values.read(atom)), sizes)
    # XLA would fold the work on a constant one element at a time, which takes seconds for a large mask.
    return lax.optimization_barrier(value) if copies.is_held_as_constant(atom) else value


def spread(flags: Any, shape: Sequence[int], axes: Sequence[int]) -> Any:
    """Broadcast `flags` so that its dimensions lie at `axes`."""
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return lax.broadcast_in_dim(lax.transpose(flags, order), shape, sorted(axes))


def only_flagged(value: Any, axis: int, flags: Any) -> Any:
    """Zeros at the positions along `axis` whose flag is off. Unlike a product, this keeps their NaNs out."""
    return jnp.where(lax.broadcast_in_dim(flags, value.shape, [axis]), value, jnp.zeros_like(value))


def zeros_for_sums(var: ir.Var) -> Any:
    """A product sums narrow floats as float32, and so must a loop that adds up its parts."""
    zeros = ir.with_weak_type(ir.full_like(var, 0), False)
    return zeros.astype(jnp.float32) if ir.has_dtype(var, jnp.floating) and ir.dtype(var).itemsize < 4 else zeros


def reading_order(var: ir.Var, graph: Graph) -> list[int]:
    """The order of axes that the one reader of a value wants. XLA folds a transpose into a product, but not a loop."""
    order = list(range(len(ir.shape(var))))
    while len(users := graph.users(var)) == 1 and users[0].primitive.name == "transpose":
        var, order = users[0].outvars[0], [order[axis] for axis in users[0].params["permutation"]]
    return order
