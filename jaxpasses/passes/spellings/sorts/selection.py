"""A sort of which only a few neighbouring positions are read, as for a median, finds only those."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.folding import folded
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit import doubts
from jaxpasses.passes.spellings.sorts.keys import flipped, ties_are_alike
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite

_MOST_POSITIONS, _LONGEST_FOR_A_NETWORK = 3, 32


def _example(quantile: Callable[[Any], Any], shape: tuple[int, ...]) -> Example:
    return Example(lambda x: quantile(x.astype(jnp.result_type(x, jnp.float32))), [shape])


_EXAMPLES = [
    _example(jnp.median, (20_000,)),
    _example(lambda x: jnp.quantile(x, 0.3, 0), (9, 4000)),
    _example(lambda x: jnp.sort(x)[:, 700:702], (4, 1000)),
]


@spelling("sort", examples=_EXAMPLES)
def selection(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    if len(eqn.invars) > 1 or not ir.has_dtype(eqn.invars[0], jnp.float32, jnp.float64):
        return None
    read = positions_read(eqn.outvars[0], eqn.params["dimension"], graph)
    if len(read) > _MOST_POSITIONS:
        return None
    remark = f"this sort finds only {len(read)} of its positions, from {read.start} on"
    return Rewrite(functools.partial(_select, eqn, read), eqn.invars, remark)


def positions_read(result: ir.Var, axis: int, graph: Graph) -> range:
    """A range that holds all positions along an axis that anything reads."""
    everything, ends = range(ir.shape(result)[axis]), list[int]()
    for reader in graph.users(result):
        name = reader.primitive.name
        if name == "slice":
            ends += [reader.params["start_indices"][axis], reader.params["limit_indices"][axis] - 1]
        elif name == "gather" and ir.Indexing.of(reader).indexed == (axis,) and ir.slice_sizes(reader)[axis] == 1:
            index = reader.invars[1]
            if (
                ir.size(index) > 1
                or (known := folded(index, graph) if isinstance(index, ir.Var) else index.val) is None
            ):
                return everything
            ends.append(int(np.clip(known, 0, everything[-1]).item()))
        else:
            return everything
    return everything if result in graph.order.results or not ends else range(min(ends), max(ends) + 1)


def _select(eqn: ir.Eqn, read: range, x: Any) -> Any:
    axis = eqn.params["dimension"]

    def fast() -> list[Any]:
        keys = flipped(x.view(f"int{8 * x.dtype.itemsize}"))
        find = _by_network if x.shape[axis] <= _LONGEST_FOR_A_NETWORK else _by_bits
        return [flipped(key).view(x.dtype) for key in find(keys, axis, read)]

    def original() -> list[Any]:
        (result,) = ir.bind(eqn, [x])
        return [lax.index_in_dim(result, position, axis) for position in read]

    first, *later = doubts.either(ties_are_alike(x), fast, original)
    result, places = jnp.broadcast_to(first, x.shape), lax.broadcasted_iota(jnp.int32, x.shape, axis)
    for position, value in zip(read[1:], later):
        result = jnp.where(places == position, value, result)
    return result


def _by_network(keys: Any, axis: int, read: range) -> list[Any]:
    """Batcher's merge exchange. XLA drops the comparisons that lead to no position that is read."""
    rows = list(jnp.split(keys, keys.shape[axis], axis))
    top = 2 ** max(len(rows) - 1, 1).bit_length() // 2
    for bit in (top >> shift for shift in range(top.bit_length())):
        merges = [
            (bit, 0),
            *((wider - bit, bit) for wider in (top >> i for i in range(top.bit_length())) if wider > bit),
        ]
        for distance, wanted in merges:
            for i in (i for i in range(len(rows) - distance) if i & bit == wanted):
                rows[i], rows[i + distance] = lax.min(rows[i], rows[i + distance]), lax.max(rows[i], rows[i + distance])
    return [rows[position] for position in read]


def _by_bits(keys: Any, axis: int, read: range) -> list[Any]:
    """The largest number with few enough keys below it, found one bit after another."""
    info = jnp.iinfo(keys.dtype)

    def count(flags: Any) -> Any:
        return flags.sum(axis, jnp.int32, keepdims=True)

    def step(found: Any, bit: Any) -> tuple[Any, None]:
        return jnp.where(count(keys < found + bit) <= read.start, found + bit, found), None

    bits = (1 << np.arange(info.bits, dtype=np.uint64)[::-1]).astype(keys.dtype)
    found = [lax.scan(step, jnp.full_like(lax.index_in_dim(keys, 0, axis), info.min), bits)[0]]
    for position in read[1:]:
        following = jnp.where(keys > found[-1], keys, info.max).min(axis, keepdims=True)
        found.append(jnp.where(count(keys <= found[-1]) > position, found[-1], following))
    return found
