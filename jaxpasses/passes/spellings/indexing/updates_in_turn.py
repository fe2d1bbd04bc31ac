"""A scatter as a loop of dynamic updates. It gains nothing by itself, but a loop around it can be one kernel."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.indexing.combiners import COMBINERS, is_plain
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite

_MOST_UPDATES = 256
_EXAMPLES = [
    Example(lambda x, y: x.at[(y[:, 0] * 6).astype(int)].add(y), [(8, 3), (12, 3)]),
    Example(jax.vmap(lambda x, y: x.at[(y * 3).astype(int)].set(y, mode="clip")), [(4, 8), (4, 5)]),
]


@spelling(*COMBINERS, examples=_EXAMPLES)
def updates_in_turn(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    if not is_plain(eqn) or math.prod(ir.shape(eqn.invars[1])[:-1]) > _MOST_UPDATES:
        return None
    # Under an explicit mesh, a dynamic update wants its operand typed with that mesh already.
    if len({ir.aval(atom).sharding.mesh for atom in (eqn.invars[0], eqn.invars[2], eqn.outvars[0])}) > 1:
        return None
    return Rewrite(functools.partial(_scatter, eqn), eqn.invars, "this scatter makes its updates in turn")


def _scatter(eqn: ir.Eqn, operand: Any, indices: Any, updates: Any) -> Any:
    indexing, sizes, places = ir.Indexing.of(eqn), ir.slice_sizes(eqn), indices.shape[:-1]
    starts = dict(zip(indexing.indexed, jnp.unstack(indices, axis=-1)))
    starts |= {
        own: lax.broadcasted_iota(indices.dtype, places, partner)
        for own, partner in zip(indexing.batched, indexing.partners)
    }
    windows = jnp.moveaxis(updates, indexing.window, range(-len(indexing.window), 0)).reshape(-1, *sizes)

    def update(operand: Any, one: tuple[dict[int, Any], Any]) -> tuple[Any, None]:
        start, window = one
        corner = [start.get(axis, np.zeros((), indices.dtype)) for axis in range(operand.ndim)]
        old = lax.dynamic_slice(operand, corner, sizes, allow_negative_indices=False)
        new = COMBINERS[eqn.primitive.name](old, window)
        if eqn.params["mode"] != lax.GatherScatterMode.CLIP:
            for axis in indexing.indexed:
                new = jnp.where((start[axis] >= 0) & (start[axis] <= operand.shape[axis] - sizes[axis]), new, old)
        return lax.dynamic_update_slice(operand, new, corner, allow_negative_indices=False), None

    each = jax.tree.map(jnp.ravel, starts), windows
    if len(windows) == 1:
        return update(operand, jax.tree.map(lambda x: x[0], each))[0]
    return lax.scan(update, operand, each)[0]
