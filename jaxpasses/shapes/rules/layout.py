"""Operations that move elements by amounts that depend on the sizes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import axes
from jaxpasses.shapes.padding import Dim, NoExactRule, Sizes, fit, is_dynamic, positions
from jaxpasses.shapes.rules.mixing import by_labels


def _slice(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (value,), dims = operands, ir.shape(eqn.outvars[0])
    strides = eqn.params["strides"] or [1] * len(dims)
    if any(map(is_dynamic, strides)):
        raise NoExactRule.of(eqn, "with a size as its stride")
    for axis, (start, size, stride) in enumerate(zip(eqn.params["start_indices"], dims, strides)):
        value = sizes.window(value, axis, start, size, stride)
    return [value]


def _split(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    lengths = eqn.params["sizes"]
    starts = itertools.accumulate(lengths, initial=0)
    return [sizes.window(operands[0], eqn.params["axis"], start, size) for start, size in zip(starts, lengths)]


def _reverse(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (value,), dims = ir.bind(eqn, operands), ir.shape(eqn.invars[0])
    for axis in eqn.params["dimensions"]:
        value = sizes.window(value, axis, value.shape[axis] - dims[axis], dims[axis])
    return [value]


def _pad(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (value, fill), config = operands, eqn.params["padding_config"]
    if any(is_dynamic(interior) for _, _, interior in config):
        raise NoExactRule.of(eqn, "with a size as its interior padding")
    return [sizes.pad(value, ir.shape(eqn.invars[0]), fill, config, sizes.shape(eqn.outvars[0]))]


def _concatenate(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    """Each piece is written at its true offset, over the padding of the one before."""
    axis, (whole,) = eqn.params["dimension"], ir.bind(eqn, operands)
    offsets = itertools.accumulate((ir.shape(atom)[axis] for atom in eqn.invars), initial=0)
    shifted = False
    for piece, offset in zip(operands, offsets):
        if shifted := shifted or is_dynamic(offset):
            whole = lax.dynamic_update_slice_in_dim(whole, piece, sizes.true(offset), axis)
    return [whole]


def _tile(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (value,) = operands
    for axis, (old, new) in enumerate(zip(ir.shape(eqn.invars[0]), ir.shape(eqn.outvars[0]))):
        if old != new:
            value = _take(value, positions([sizes.padded(new)], 0) % sizes.true(old), axis)
    return [value]


def _reshape(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (value,), old, new = operands, ir.shape(eqn.invars[0]), ir.shape(eqn.outvars[0])
    if order := eqn.params["dimensions"]:
        value, old = lax.transpose(value, order), tuple(old[axis] for axis in order)
    if 0 in value.shape:
        return [jnp.zeros(sizes.shape(eqn.outvars[0]), value.dtype)]
    groups = _groups(old, new)
    if all(_is_dense(before) and _is_dense(after) for before, after in groups) and (
        value.size == math.prod(sizes.shape(eqn.outvars[0]))
    ):
        lengths = [[math.prod(map(sizes.padded, side)) for side in group] for group in groups]
        if all(a == b for a, b in lengths):
            return ir.bind(eqn, [value], new_sizes=sizes.shape(eqn.outvars[0]), dimensions=None)
    value = value.reshape([math.prod(map(sizes.padded, before)) for before, _ in groups])
    for axis, (before, after) in enumerate(groups):
        value = _spread(_pack(value, axis, before, sizes), axis, after, sizes)
    return [value.reshape(sizes.shape(eqn.outvars[0]))]


def _groups(old: Sequence[Dim], new: Sequence[Dim]) -> list[tuple[Sequence[Dim], Sequence[Dim]]]:
    """Cut both shapes wherever the same number of elements lies before the cut."""
    cuts = {math.prod(new[:j]): j for j in range(1, len(new))}
    pairs = [(i, cuts[count]) for i in range(1, len(old)) if (count := math.prod(old[:i])) in cuts]
    edges = [(0, 0), *pairs, (len(old), len(new))]
    return [(old[i:k], new[j:m]) for (i, j), (k, m) in itertools.pairwise(edges)]


def _is_dense(dims: Sequence[Dim]) -> bool:
    """Whether the true elements all come first once these axes are merged."""
    return not any(map(is_dynamic, [dim for dim in dims if dim != 1][1:]))


def _pack(value: Any, axis: int, dims: Sequence[Dim], sizes: Sizes) -> Any:
    """Close the gaps that padding leaves in the merged axes `dims`."""
    if _is_dense(dims):
        return value
    at = _reindex(value.shape[axis], list(map(sizes.true, dims)), list(map(sizes.padded, dims)))
    return _take(value, at, axis)


def _spread(value: Any, axis: int, dims: Sequence[Dim], sizes: Sizes) -> Any:
    """The inverse of `_pack`."""
    padded = list(map(sizes.padded, dims))
    if _is_dense(dims):
        return fit(value, [math.prod(padded) if i == axis else size for i, size in enumerate(value.shape)])
    return _take(value, _reindex(math.prod(padded), padded, list(map(sizes.true, dims))), axis)


def _reindex(count: int, shape: Sequence[Any], other: Sequence[Any]) -> Any:
    """For each flat position in `shape`, that of the same coordinates in the shape `other`."""
    rest, found, stride = positions([count], 0), jnp.zeros(count, int), 1
    for size, other_size in zip(shape[:0:-1], other[:0:-1]):
        size = jnp.asarray(size, rest.dtype)
        rest, found, stride = lax.div(rest, size), found + lax.rem(rest, size) * stride, stride * other_size
    return found + rest * stride


def _take(value: Any, at: Any, axis: int) -> Any:
    return value.at[(slice(None),) * axis + (at,)].get(mode="clip", wrap_negative_indices=False)


def _random(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    """What a key gives depends on each element's flat position in the true shape, and on nothing else."""
    dims, keys = eqn.params["shape"], operands[0].shape
    if not any(map(is_dynamic, dims)):
        return by_labels(eqn, sizes, operands)
    if not axes.has_rule(eqn) or not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        raise NoExactRule.of(eqn, "with a generator other than partitionable threefry")
    padded = tuple(map(sizes.padded, dims))
    if _is_dense(dims):
        return ir.bind(eqn, operands, shape=padded)
    (drawn,) = ir.bind(eqn, operands, shape=(math.prod(padded),))
    return [_spread(drawn, len(keys), dims, sizes).reshape(keys + padded)]


RULES = {
    "concatenate": _concatenate,
    "pad": _pad,
    "random_bits": _random,
    "random_split": _random,
    "reshape": _reshape,
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
    "tile": _tile,
}
