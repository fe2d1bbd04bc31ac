"""How an equation runs on entries. NumPy moves the grid, and only arithmetic and long axes make new equations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.axes import rules as axis_rules
from jaxpasses.analysis.copies import has_plain_arrays
from jaxpasses.analysis.marks import STORED
from jaxpasses.passes.short_axes.entries import Entries, Entry, each, grid_shape, long_axes, long_shape
from jaxpasses.targets.prices.entries import MOST_ENTRIES

_COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
# Narrower floats are summed in 32 bits.
_DTYPES = jnp.float32, jnp.float64, jnp.integer, jnp.bool_
_CLAMPING = lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS
# These take no operand that is stretched.
_OF_EQUAL_SHAPES = frozenset({"add_any", "clamp", "polynomial", "select_n"})


def has_rule(eqn: ir.Eqn) -> bool:
    name, atoms = eqn.primitive.name, (*eqn.invars, *eqn.outvars)
    if name == "optimization_barrier" and not STORED.is_on(eqn):
        return False
    if (name not in _RULES and name not in _MOVES) or not has_plain_arrays(eqn) or ir.has_algorithm(eqn):
        return False
    if any(eqn.params.get(param) for param in ("sharding", "out_sharding")):
        return False
    if not all(ir.has_dtype(x, *_DTYPES) and math.prod(grid_shape(ir.shape(x))) <= MOST_ENTRIES for x in atoms):
        return False
    if name == "dot_general":
        return len(set(map(ir.dtype, atoms))) == 1 and ir.has_dtype(atoms[0], jnp.number)
    if name == "gather":
        return _picks_along_a_short_axis(eqn)
    return name not in _MOVES or _keeps_long_axes(eqn)


def apply(eqn: ir.Eqn, operands: Sequence[Entries]) -> list[Entries]:
    if move := _MOVES.get(eqn.primitive.name):
        grids = move([one.grid for one in operands], grid_shape(ir.shape(eqn.outvars[0])), **eqn.params)
    else:
        grids = _RULES[eqn.primitive.name](eqn, *operands)
    shapes = map(ir.shape, eqn.outvars)
    return [Entries(shape, np.reshape(grid, grid_shape(shape))) for shape, grid in zip(shapes, grids, strict=True)]


def _keeps_long_axes(eqn: ir.Eqn) -> bool:
    old, new = ir.shape(eqn.invars[0]), ir.shape(eqn.outvars[0])
    moved = eqn.invars[:1] if eqn.primitive.name == "pad" else eqn.invars
    if len({long_shape(ir.shape(atom)) for atom in (*moved, *eqn.outvars)}) > 1:
        return False
    if eqn.primitive.name == "reshape":
        offsets = [[math.prod(shape[:axis]) for axis in long_axes(shape)] for shape in (old, new)]
        return eqn.params["dimensions"] is None and offsets[0] == offsets[1]
    if eqn.primitive.name == "pad":
        config = eqn.params["padding_config"]
        is_plain = all(min(low, high) >= 0 and not between for low, high, between in config)
        return is_plain and long_axes(old) == long_axes(new) and not any(any(config[a]) for a in long_axes(old))
    if eqn.primitive.name == "rev":
        return set(eqn.params["dimensions"]).isdisjoint(long_axes(old))
    return True


def _elementwise(eqn: ir.Eqn, *operands: Entries) -> list[Any]:
    def compute(*entries: Entry) -> Entry:
        arrays = [entry.array for entry in entries]
        if eqn.primitive.name in _OF_EQUAL_SHAPES:
            shape = np.broadcast_shapes(*map(np.shape, arrays))
            arrays = [x if np.shape(x) == shape else jnp.broadcast_to(x, shape) for x in arrays]
        return Entry.computed(ir.bind(eqn, arrays)[0], entries)

    shape = ir.shape(eqn.outvars[0])
    return [each(compute, *(_spread(one, shape, range(len(one.shape))).grid for one in operands))]


def _spread(value: Entries, shape: tuple[int, ...], places: Sequence[int]) -> Entries:
    """As `broadcast_in_dim`, with the axes in any order."""
    grid = value.grid.transpose(np.argsort(places).astype(int))
    grid = grid.reshape([value.grid.shape[places.index(axis)] if axis in places else 1 for axis in range(len(shape))])
    own, wanted = [places[axis] for axis in long_axes(value.shape)], long_axes(shape)

    def view(array: Any) -> Any:
        ordered = lax.transpose(array, np.argsort(own).tolist())
        return lax.expand_dims(ordered, [i for i, axis in enumerate(wanted) if axis not in own])

    if own != wanted:
        grid = each(lambda entry: entry.viewed(view), grid)
    return Entries(shape, np.broadcast_to(grid, grid_shape(shape)))


def _broadcast(eqn: ir.Eqn, value: Entries) -> list[Any]:
    return [_spread(value, ir.shape(eqn.outvars[0]), eqn.params["broadcast_dimensions"]).grid]


def _transpose(eqn: ir.Eqn, value: Entries) -> list[Any]:
    return [_spread(value, ir.shape(eqn.outvars[0]), np.argsort(eqn.params["permutation"]).tolist()).grid]


def _iota(eqn: ir.Eqn) -> list[Any]:
    (result,), axis = eqn.outvars, eqn.params["dimension"]
    shape = ir.shape(result)
    return [_spread(Entries.of(lax.iota(ir.dtype(result), shape[axis])), shape, [axis]).grid]


def _reduced(value: Entries, axes: Sequence[int], name: str) -> Any:
    """The grid of a reduction. The short axes go first, since that leaves less to reduce."""
    long = long_axes(value.shape)
    grid = np.moveaxis(value.grid, axes, range(len(axes)))
    terms = grid.reshape(-1, 1, *grid.shape[len(axes) :])
    grid = functools.reduce(functools.partial(_combined, _COMBINERS[name]), terms)
    if not (inner := [i for i, axis in enumerate(long) if axis in axes]):
        return grid
    reduce = getattr(lax, name)
    return each(lambda entry: Entry(reduce(jnp.broadcast_to(entry.array, long_shape(value.shape)), inner)), grid)


def _combined(combine: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    return each(lambda a, b: Entry.computed(combine(a.array, b.array), [a, b]), left, right)


def _product(eqn: ir.Eqn, *operands: Entries) -> list[Any]:
    labels, (result,) = axis_rules.label(eqn)
    summed = [label for label in labels[0] if label not in result]
    order = [*result, *summed]
    sizes = {label: size for own, value in zip(labels, operands) for label, size in zip(own, value.shape)}
    shape = tuple(sizes[label] for label in order)
    grids = [_spread(value, shape, list(map(order.index, own))).grid for own, value in zip(labels, operands)]
    return [_reduced(Entries(shape, _combined(lax.mul, *grids)), range(len(result), len(order)), "reduce_sum")]


def _picks_along_a_short_axis(gather: ir.Eqn) -> bool:
    """As `solve` does, to permute the rows of each matrix."""
    indexing, ((own, _), (result,)) = ir.Indexing.of(gather), axis_rules.label(gather)
    if len(indexing.indexed) != 1 or indexing.dropped != indexing.indexed or gather.params["mode"] not in _CLAMPING:
        return False
    is_short = indexing.indexed[0] not in long_axes(ir.shape(gather.invars[0]))
    return is_short and own.count(None) == 1 and None not in result


def _gather(eqn: ir.Eqn, operand: Entries, indices: Entries) -> list[Any]:
    ((own, along), _), shape = axis_rules.label(eqn), ir.shape(eqn.outvars[0])

    def unstacked(value: Entries, labels: Any) -> list[Any]:
        axis = labels.index(None)
        rest, places = ((*axes[:axis], *axes[axis + 1 :]) for axes in (value.shape, labels))
        parts = (np.take(value.grid, [i], axis).squeeze(axis) for i in range(value.shape[axis]))
        return [_spread(Entries(rest, part), shape, places).grid for part in parts]

    def choose(index: Entry, first: Entry, *later: Entry) -> Entry:
        chosen = first.array
        for position, case in enumerate(later, 1):
            chosen = jnp.where(index.array >= position, case.array, chosen)
        return Entry.computed(chosen, [index, first, *later])

    return [each(choose, *unstacked(indices, along), *unstacked(operand, own))]


def _slice(grids: Sequence[Any], _: Any, start_indices: Any, limit_indices: Any, strides: Any) -> list[Any]:
    return [grids[0][(*map(slice, start_indices, limit_indices, strides or [1] * len(start_indices)), ...)]]


def _pad(grids: Sequence[Any], shape: Any, padding_config: Any) -> list[Any]:
    padded = np.broadcast_to(grids[1], shape).copy()
    padded[tuple(slice(low, low + size) for (low, _, _), size in zip(padding_config, grids[0].shape))] = grids[0]
    return [padded]


_RULES: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(families.ELEMENTWISE - {"name"}, _elementwise),
    **dict.fromkeys(_COMBINERS, lambda eqn, value: [_reduced(value, eqn.params["axes"], eqn.primitive.name)]),
    "broadcast_in_dim": _broadcast,
    "dot_general": _product,
    "gather": _gather,
    "iota": _iota,
    "optimization_barrier": lambda eqn, *values: [value.grid for value in values],
    "transpose": _transpose,
}
# These take the operands' grids and the shape of the first result's, and leave each entry as it is.
_MOVES: dict[str, Callable[..., Sequence[Any]]] = {
    "concatenate": lambda grids, _, dimension: [np.concatenate(grids, dimension)],
    "pad": _pad,
    "reshape": lambda grids, _, **params: grids,
    "rev": lambda grids, _, dimensions: [np.flip(grids[0], dimensions)],
    "slice": _slice,
    "split": lambda grids, _, sizes, axis: np.split(grids[0], np.cumsum(sizes[:-1], dtype=int), axis),
    "squeeze": lambda grids, _, dimensions: grids,
    "stack": lambda grids, _, axis: [np.stack(grids, axis)],
    "unstack": lambda grids, _, axis: np.split(grids[0], grids[0].shape[axis], axis),
}
