"""A batch of scatters of a few updates into a few bins, as a comparison of each update with each bin."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.indexing.combiners import COMBINERS, single_axis
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite

_MOST_UPDATES = 16
_EXAMPLES = [
    Example(jax.vmap(lambda x: jnp.bincount((2 * x).astype(int), length=4)), [(20_000, 2)]),
    Example(jax.vmap(lambda x, y: x.at[(2 * y).astype(int)].max(y)), [(20_000, 3), (20_000, 4)]),
]


@spelling(*COMBINERS, examples=_EXAMPLES)
def few_bins(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    axis, indexing, shape = single_axis(eqn), ir.Indexing.of(eqn), ir.shape(eqn.invars[0])
    if axis is None or indexing.window or not indexing.batched:
        return None
    if ir.size(eqn.invars[2]) * shape[axis] > _MOST_UPDATES * math.prod(shape):
        return None
    lanes = [partner for _, partner in sorted(zip(indexing.batched, indexing.partners))]

    def in_turn(x: Any) -> Any:
        """One array for each update of a lane, with the operand's axes."""
        by_lane = jnp.moveaxis(x, lanes, range(-len(lanes), 0))
        return by_lane.reshape(-1, *shape[:axis], 1, *shape[axis + 1 :])

    def build(operand: Any, indices: Any, updates: Any) -> Any:
        bins = lax.broadcasted_iota(indices.dtype, shape, axis)
        if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
            indices = jnp.clip(indices, 0, shape[axis] - 1)
        for index, update in zip(in_turn(indices[..., 0]), in_turn(updates)):
            operand = jnp.where(
                jnp.broadcast_to(index, shape) == bins, COMBINERS[eqn.primitive.name](operand, update), operand
            )
        return operand

    return Rewrite(build, eqn.invars, "this scatter compares its few updates with its few bins")
