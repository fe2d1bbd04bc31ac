"""A sort of many short rows, with no branch: each element goes to the place that counts the elements before it."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit import doubts
from jaxpasses.passes.spellings.matrices.batch_last import stored
from jaxpasses.passes.spellings.sorts.keys import can_be_ordered, ordered, ties_are_alike
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite

_LONGEST = 32
_EXAMPLES = [
    Example(lambda x: lax.sort(x, 0, is_stable=False), [(9, 4000)]),
    Example(lambda *each: lax.sort(each, num_keys=2), [(4000, 5)] * 3),
]


@spelling("sort", examples=_EXAMPLES)
def ranks_by_counting(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    keys, is_stable = eqn.invars[: eqn.params["num_keys"]], eqn.params["is_stable"]
    if ir.shape(keys[0])[eqn.params["dimension"]] > _LONGEST or not all(map(can_be_ordered, keys)):
        return None
    if not is_stable and len(eqn.invars) > 1:
        return None
    return Rewrite(functools.partial(_sort, eqn), eqn.invars, "these short rows are sorted by counting")


def _sort(eqn: ir.Eqn, *operands: Any) -> list[Any]:
    axis, given = eqn.params["dimension"], list(operands)
    if not eqn.params["is_stable"] and jnp.issubdtype(given[0].dtype, jnp.floating):
        # Only XLA knows its order of ties. What it has sorted stays as it is below.
        given = doubts.unless_doubted((ties_are_alike(given[0]), given), lambda: ir.bind(eqn, operands))
    rows = [stored(jnp.moveaxis(x, axis, 0)) if axis else x for x in given]
    keys = [stored(ordered(x)) for x in rows[: eqn.params["num_keys"]]]
    places = lax.broadcasted_iota(jnp.int32, keys[0].shape, 0)

    def is_before(position: int) -> Any:
        flags = position < places
        for key in reversed(keys):
            flags = (key[position] < key) | ((key[position] == key) & flags)
        return flags.astype(jnp.int32)

    def placed(x: Any) -> Any:
        result = jnp.broadcast_to(x[0], x.shape)
        for position in range(1, len(x)):
            result = jnp.where(ranks[position] == places, x[position], result)
        return jnp.moveaxis(result, 0, axis)

    ranks = stored(functools.reduce(jnp.add, map(is_before, range(len(places)))))
    return list(map(placed, rows))
