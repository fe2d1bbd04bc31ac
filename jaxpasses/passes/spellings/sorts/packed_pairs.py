"""A stable sort by one key, as a sort of 64-bit integers that hold the key and its position."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.sorts.keys import can_be_ordered, ordered
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite

_EXAMPLES = [Example(jnp.argsort, [(20_000,)]), Example(lambda *pair: lax.sort(pair, 0), [(500, 20), (500, 20)])]


@spelling("sort", examples=_EXAMPLES)
def packed_pairs(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    keys, axis = eqn.invars[0], eqn.params["dimension"]
    if not eqn.params["is_stable"] or eqn.params["num_keys"] > 1 or not can_be_ordered(keys):
        return None
    if ir.dtype(keys).itemsize > 4 or ir.shape(keys)[axis] >= 2**31:
        return None

    def build(*operands: Any) -> list[Any]:
        high = ordered(operands[0])
        with jax.enable_x64(True):
            packed = high.astype(jnp.int64) << 32 | lax.broadcasted_iota(jnp.int64, high.shape, axis)
            order = lax.sort(packed, axis).astype(jnp.int32)
        return [jnp.take_along_axis(x, order, axis, mode="promise_in_bounds") for x in operands]

    return Rewrite(build, eqn.invars, "this sort packs each key and its position into one integer")
