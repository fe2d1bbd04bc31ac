"""A sort of floats as a sort of their bits. XLA compares integers without calling a comparator."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit import doubts
from jaxpasses.passes.spellings.sorts.keys import flipped, ties_are_alike
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite


@spelling("sort", examples=[Example(lambda x: jnp.sort(x.astype(jnp.result_type(x, jnp.float32))), [(20, 1000)])])
def integer_keys(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    if len(eqn.invars) > 1 or not ir.has_dtype(eqn.invars[0], jnp.float32, jnp.float64):
        return None

    def by_bits(x: Any) -> Any:
        # XLA's stable sort is its faster one.
        return flipped(lax.sort(flipped(x.view(f"int{8 * x.dtype.itemsize}")), eqn.params["dimension"])).view(x.dtype)

    def build(x: Any) -> Any:
        return doubts.either(ties_are_alike(x), lambda: by_bits(x), lambda: ir.bind(eqn, [x])[0])

    return Rewrite(build, eqn.invars, "these floats are sorted by their bits")
