"""Reads and writes at computed indices, which are clamped or dropped at the true bounds."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.identities import identity
from jaxpasses.shapes.padding import Dim, Sizes, fit, is_dynamic, positions

_DROP = lax.GatherScatterMode.FILL_OR_DROP
# Gather fills, and scatter drops, a window that starts here.
_NOWHERE = -1


def _with_room(value: Any, dims: Sequence[Dim], window: Sequence[Dim], sizes: Sizes) -> Any:
    """Extend the padding so that a padded window fits wherever the true one may start."""
    shape = [sizes.padded(dim - size) + sizes.padded(size) for dim, size in zip(dims, window)]
    return fit(value, list(map(max, shape, value.shape)))


def _as_signed(indices: Any) -> Any:
    """In a type that holds -1 and every size."""
    wide = jnp.result_type(int)
    if jnp.iinfo(indices.dtype).max > jnp.iinfo(wide).max:
        indices = jnp.minimum(indices, jnp.asarray(jnp.iinfo(wide).max, indices.dtype))
    return jnp.asarray(indices, wide)


def _clamped(starts: Sequence[Any], dims: Sequence[Dim], window: Sequence[Dim], sizes: Sizes) -> list[Any]:
    limits = [sizes.true(dim - size) for dim, size in zip(dims, window)]
    return [jnp.clip(_as_signed(jnp.asarray(start)), 0, limit) for start, limit in zip(starts, limits)]


def _dynamic_slice(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    dims, window = ir.shape(eqn.invars[0]), eqn.params["slice_sizes"]
    value, starts = _with_room(operands[0], dims, window, sizes), _clamped(operands[1:], dims, window, sizes)
    return ir.bind(eqn, [value, *starts], slice_sizes=sizes.shape(eqn.outvars[0]))


def _dynamic_update_slice(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (value, update, *starts), (dims, window) = operands, map(ir.shape, eqn.invars[:2])
    value, starts = _with_room(value, dims, window, sizes), _clamped(starts, dims, window, sizes)
    partial = [axis for axis, (dim, size) in enumerate(zip(dims, window)) if dim != size]
    if (true := sizes.is_true(update.shape, window, partial)) is not None:
        update = jnp.where(true, update, lax.dynamic_slice(value, starts, update.shape))
    return ir.bind(eqn, [value, update, *starts])


def _true_indices(eqn: ir.Eqn, sizes: Sizes, indices: Any, indexed: Sequence[int], window: Sequence[Dim]) -> Any:
    """Indices that are in bounds for the true operand, or `_NOWHERE`."""
    if not indexed:
        return indices
    dims, indices = ir.shape(eqn.invars[0]), _as_signed(indices)
    limits = jnp.array([sizes.true(dims[axis] - window[axis]) for axis in indexed], indices.dtype)
    limits = lax.expand_dims(limits, range(indices.ndim - 1))
    mode = eqn.params["mode"]
    # Where bounds were promised and broken, XLA clamps a gather and drops a scatter.
    if mode == lax.GatherScatterMode.CLIP or (eqn.primitive.name == "gather" and mode != _DROP):
        return jnp.clip(indices, 0, limits)
    return jnp.where(indices > limits, _NOWHERE, indices)


def _gather(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (value, indices), indexing, window = operands, ir.Indexing.of(eqn), eqn.params["slice_sizes"]
    dims = ir.shape(eqn.invars[0])
    if any(is_dynamic(dims[axis]) or is_dynamic(window[axis]) for axis in indexing.indexed):
        indices = _true_indices(eqn, sizes, indices, indexing.indexed, window)
    sliced = [dim if axis in indexing.batched else size for axis, (dim, size) in enumerate(zip(dims, window))]
    return ir.bind(
        eqn,
        [_with_room(value, dims, sliced, sizes), indices],
        slice_sizes=tuple(map(sizes.padded, window)),
        indices_are_sorted=False,
        unique_indices=False,
    )


def _scatter(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (value, indices, updates), indexing = operands, ir.Indexing.of(eqn)
    dims, index_dims, update_dims = map(ir.shape, eqn.invars)
    spans = indexing.spans()
    window = [dims[axis] if axis in indexing.batched else size for axis, size in enumerate(ir.slice_sizes(eqn))]

    indices = _true_indices(eqn, sizes, indices, indexing.indexed, window)
    indices = sizes.mask(indices, index_dims, _NOWHERE)
    # The padding of such a window lies over true elements.
    for axis in [axis for axis in spans if is_dynamic(window[axis]) and window[axis] != dims[axis]]:
        if eqn.primitive.name == "scatter":
            indices, indexing = _index_each(indices, indexing, axis, spans[axis], window[axis], sizes)
        else:
            updates = sizes.mask(updates, update_dims, identity(eqn.primitive.name, updates.dtype), [spans[axis]])
    return ir.bind(
        eqn,
        [_with_room(value, dims, window, sizes), indices, updates],
        dimension_numbers=indexing.for_scatter(),
        mode=_DROP,
        indices_are_sorted=False,
        unique_indices=False,
    )


def _index_each(
    indices: Any, indexing: ir.Indexing, axis: int, span: int, size: Dim, sizes: Sizes
) -> tuple[Any, ir.Indexing]:
    """Give each position of a window an index of its own, so that the padded ones can be dropped."""
    indexed, place = indexing.indexed, span - indexing.window.index(span)
    if axis not in indexed:
        indexed = (*indexed, axis)
        indices = fit(_as_signed(indices), [*indices.shape[:-1], len(indexed)])
    shape = [*indices.shape[:place], sizes.padded(size), *indices.shape[place:]]
    starts, steps = lax.expand_dims(indices, [place]), positions(shape, place)
    moved = starts + jnp.where(positions(shape, len(shape) - 1) == indexed.index(axis), steps, 0)
    return jnp.where((starts < 0) | (steps >= sizes.true(size)), _NOWHERE, moved), dataclasses.replace(
        indexing,
        window=tuple(other for other in indexing.window if other != span),
        dropped=tuple(sorted((*indexing.dropped, axis))),
        indexed=indexed,
        partners=tuple(i + (i >= place) for i in indexing.partners),
    )


RULES = {
    **dict.fromkeys(families.SCATTERS, _scatter),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
}
