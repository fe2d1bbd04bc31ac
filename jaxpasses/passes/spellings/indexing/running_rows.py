"""A running sum or its kin along an axis that is not the last, as a loop over whole rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite

_COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    "cumsum": lax.add,
    "cumprod": lax.mul,
    "cummax": lax.max,
    "cummin": lax.min,
}
# A sum of floats starts anew after so many rows, so that its error grows no faster than XLA's.
_ROWS_OF_A_BLOCK = 64
_EXAMPLES = [
    Example(lambda x: jnp.cumsum(x.astype(jnp.result_type(x, jnp.float32)), 0), [(200, 2048)]),
    Example(lambda x: lax.cummax(x.astype(jnp.result_type(x, jnp.float32)), 1, reverse=True), [(4, 50, 1024)]),
]


@spelling(*_COMBINERS, examples=_EXAMPLES)
def running_rows(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    shape = ir.shape(eqn.invars[0])
    if math.prod(shape[eqn.params["axis"] + 1 :]) < 8 or not ir.has_dtype(
        eqn.invars[0], jnp.float32, jnp.float64, jnp.integer
    ):
        return None
    return Rewrite(functools.partial(_running, eqn), eqn.invars, "this running total takes one row at a time")


def _running(eqn: ir.Eqn, x: Any) -> Any:
    axis, combine = eqn.params["axis"], _COMBINERS[eqn.primitive.name]
    count, rounds = x.shape[axis], combine is lax.add and jnp.issubdtype(x.dtype, jnp.floating)

    def step(state: tuple[Any, Any, Any], trip: Any) -> tuple[tuple[Any, Any, Any], None]:
        earlier, recent, results = state
        place = count - 1 - trip if eqn.params["reverse"] else trip
        if rounds:
            is_new = trip % _ROWS_OF_A_BLOCK == 0
            earlier, recent = jnp.where(is_new, earlier + recent, earlier), jnp.where(is_new, 0, recent)
        recent = combine(recent, lax.dynamic_slice_in_dim(x, place, 1, axis))
        total = earlier + recent if rounds else recent
        return (earlier, recent, lax.dynamic_update_slice_in_dim(results, total, place, axis)), None

    first = lax.index_in_dim(x, -1 if eqn.params["reverse"] else 0, axis)
    start = {"cumsum": jnp.zeros_like(first), "cumprod": jnp.ones_like(first)}.get(eqn.primitive.name, first)
    return lax.scan(step, (start, start, jnp.zeros_like(x)), jnp.arange(count, dtype=jnp.uint32))[0][2]
