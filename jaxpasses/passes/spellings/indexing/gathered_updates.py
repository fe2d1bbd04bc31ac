"""A scatter to distinct places, as a gather of the update for each place. XLA is slow to scatter columns."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit import doubts
from jaxpasses.passes.spellings.indexing.combiners import COMBINERS, single_axis
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite

_EXAMPLES = [
    Example(lambda x, y: x.at[:, ::2].add(y), [(64, 512), (64, 256)]),
    Example(lambda x, y: x.at[:, (99 * y[0]).astype(int)].set(y), [(64, 300), (64, 256)]),
    Example(lambda x, y: x.at[..., np.arange(200) * 7 % 300].max(y), [(8, 8, 300), (8, 8, 200)]),
]


@spelling(*COMBINERS, examples=_EXAMPLES)
def gathered_updates(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    axis, indexing, indices = single_axis(eqn), ir.Indexing.of(eqn), eqn.invars[1]
    if axis is None or indexing.batched or not indexing.window or len(ir.shape(indices)) != 2:
        return None
    # Of several updates to one place, a plain write keeps the last. The others are tested, if they may well pass.
    may_meet = eqn.primitive.name != "scatter" and not eqn.params["unique_indices"]
    if may_meet and isinstance(indices, ir.Var) and indices not in graph.constants:
        return None
    (along,) = set(range(len(ir.shape(eqn.invars[2])))) - set(indexing.window)

    def build(operand: Any, indices: Any, updates: Any) -> Any:
        numbers, none = jnp.arange(len(indices), dtype=jnp.int32), jnp.full(operand.shape[axis], -1, jnp.int32)
        sources = none.at[indices[:, 0]].max(numbers, mode=eqn.params["mode"], wrap_negative_indices=False)

        def gathered() -> Any:
            new = jnp.take(jnp.moveaxis(updates, along, axis), sources, axis, mode="clip")
            is_written = lax.broadcast_in_dim(sources >= 0, operand.shape, [axis])
            return jnp.where(is_written, COMBINERS[eqn.primitive.name](operand, new), operand)

        if eqn.primitive.name == "scatter":
            return gathered()
        are_distinct = (sources >= 0).sum() == len(indices)
        return doubts.either(are_distinct, gathered, lambda: ir.bind(eqn, [operand, indices, updates])[0])

    return Rewrite(build, eqn.invars, "this scatter gathers the update for each place")
