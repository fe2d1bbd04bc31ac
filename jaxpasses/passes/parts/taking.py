"""The code that takes a part out of an array, works on each of its rows, and puts it among zeros."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.demand.spans import WHOLE, Origin, Part, Span

# The value of each origin. For one row they are scalars; otherwise each has an axis for each of its dims.
Places = Mapping[Origin, Any]


def locate(origin: Origin, indices: Any) -> Any:
    if origin.counts_from is not None:
        return origin.counts_from + lax.iota(jnp.int32, origin.high + 1 - origin.low)
    index = jnp.asarray(indices)
    if origin.column is not None:
        rows = (slice(None) if dim in origin.dims else 0 for dim in range(index.ndim - 1))
        index = index[(*rows, origin.column)]
    # Clamped in its own type, in which the bounds may not fit.
    most = jnp.iinfo(index.dtype).max
    place = jnp.clip(index, min(origin.low, most), min(origin.high, most)).astype(jnp.int32)
    return place if origin.modulus is None else place // origin.divisor % origin.modulus


def first(span: Span, places: Places) -> Any:
    return int(span.start) + (int(span.scale) * places[span.origin] if span.origin else 0)


def positions(span: Span, places: Places) -> Any:
    return first(span, places) + int(span.step) * lax.iota(jnp.int32, span.size)


def where_inside(span: Span, places: Places, axis: int, value: Any, other: Any) -> Any:
    """`value` at the positions that exist, and `other` where the span overhangs."""
    if not span.overhangs:
        return value
    at = positions(span, places)
    inside = lax.broadcast_in_dim((at >= 0) & (at < span.count), value.shape, [axis])
    return lax.select(inside, value, jnp.broadcast_to(other, value.shape))


def for_each_row(
    fun: Callable[..., Sequence[Any]],
    operands: Sequence[tuple[Any, Iterable[int]]],
    results: Sequence[Part],
    origins: Iterable[Origin],
    places: Places,
) -> list[Any]:
    """Map `fun(places, *operands)` over the leading axes. Each operand comes with the dims that it has."""
    own = list(dict.fromkeys(origins))
    dims = [*(origin.dims for origin in own), *(tuple(dims) for _, dims in operands)]
    all_dims = sorted({dim for some in dims for dim in some})

    def for_one_row(*args: Any) -> list[Any]:
        return list(fun(dict(zip(own, args)), *args[len(own) :]))

    mapped = for_one_row
    for dim in reversed(all_dims):
        mapped = jax.vmap(mapped, [0 if dim in some else None for some in dims])
    arrays = mapped(*(places[origin] for origin in own), *(value for value, _ in operands))
    for axis, dim in reversed(list(enumerate(all_dims))):
        arrays = [x if dim in part.rows else lax.index_in_dim(x, 0, axis, False) for x, part in zip(arrays, results)]
    return arrays


def take(value: Any, wanted: Part, places: Places, *, held: Part = WHOLE) -> Any:
    """Narrow an array that holds the part `held`."""
    rest, dims = wanted.within(held), list(held.rows)
    assert rest is not None
    for axis, span in rest.spans:
        # Rows that only count along an axis are that axis, and need no gather.
        if _only_counts(span, value.shape[len(dims) + axis]) and span.dims[0] not in dims:
            lowest, highest = span.reach
            rows = lax.slice_in_dim(value, lowest, highest + 1, axis=len(dims) + axis)
            dims = sorted([*dims, *span.dims])
            value = jnp.moveaxis(jnp.expand_dims(rows, len(dims) + axis), len(dims) - 1 + axis, dims.index(*span.dims))
            rest = rest.having({axis: None})
    if not rest:
        return value
    return for_each_row(lambda at, x: [window(x, rest, at)], [(value, dims)], [wanted], rest.origins, places)[0]


def _only_counts(span: Span, length: int) -> bool:
    is_counting = span.origin is not None and span.origin.counts_from is not None
    return is_counting and (span.size, span.scale, span.count) == (1, 1, length) and not span.overhangs


def window(value: Any, part: Part, places: Places) -> Any:
    """A part of an array, for one row."""
    shape, unfolded, spans = list(jnp.shape(value)), [], {}
    for axis, length in enumerate(jnp.shape(value)):
        if span := part.by_axis.get(axis):
            shape[axis] = length * span.size // span.count
            unfolded += [span.outer] if span.outer > 1 else []
            spans[len(unfolded)] = span
            block = length // (span.outer * span.count)
            unfolded += [span.count, block] if block > 1 else [span.count]
        else:
            unfolded.append(length)
    value = lax.reshape(value, unfolded)

    for axis, span in spans.items():
        if span.origin is None:
            value = lax.slice_in_dim(value, span.start, span.start + span.extent, span.step, axis)
    moving = {axis: span for axis, span in spans.items() if span.origin and span.step == 1 and not span.overhangs}
    if moving:
        starts = [first(moving[axis], places) if axis in moving else jnp.int32(0) for axis in range(value.ndim)]
        sizes = [moving[axis].size if axis in moving else length for axis, length in enumerate(value.shape)]
        value = lax.dynamic_slice(value, starts, sizes, allow_negative_indices=False)
    for axis, span in spans.items():
        if span.origin and axis not in moving:
            value = jnp.take(value, positions(span, places), axis, mode="clip")
    return lax.reshape(value, shape)


def among_zeros(value: Any, part: Part, whole: ir.Var, places: Places) -> Any:
    """The array that is zero outside a part."""
    like = jax.ShapeDtypeStruct(ir.shape(whole), ir.dtype(whole))
    return jax.linear_transpose(lambda x: take(x, part, places), like)(without_repeats(value, part, places))[0]


def without_repeats(value: Any, part: Part, places: Places) -> Any:
    """Keep one of the rows that name the same positions, and zero the others."""
    if has_distinct_rows(part):
        return value
    chosen = representatives(part, places)
    is_kept = chosen == lax.iota(jnp.int32, chosen.size).reshape(chosen.shape)
    return lax.select(lax.broadcast_in_dim(is_kept, value.shape, range(is_kept.ndim)), value, jnp.zeros_like(value))


def has_distinct_rows(part: Part) -> bool:
    return part.rows.keys() <= {origin.dims[0] for origin in part.origins if origin.counts_from is not None}


def representatives(part: Part, places: Places) -> Any:
    """For each row, the flat number of one row among all that have its origins."""
    origins, shape = [origin for origin in part.origins if origin.dims], list(part.rows.values())
    keys = tuple(lax.broadcast_in_dim(places[o], shape, [list(part.rows).index(d) for d in o.dims]) for o in origins)
    numbers = lax.iota(jnp.int32, math.prod(shape)).reshape(shape)
    table = jnp.zeros([origin.bounds[1] + 1 for origin in origins], jnp.int32)
    return table.at[keys].max(numbers)[keys]
