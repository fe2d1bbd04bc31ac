"""A binary search of a grid that turns out to be evenly spaced, as arithmetic and the search's last step."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.bisection import Bisection, bisection
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import OWN_TEST
from jaxpasses.emit import doubts
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite

_EXAMPLES = [
    Example(lambda x, y: jnp.interp(x, jnp.linspace(-2, 2, 257), y), [(20_000,), (257,)]),
    Example(lambda x: jnp.digitize(x, jnp.arange(-20, 20) / 8, right=True), [(100, 200)]),
]


@spelling("scan", examples=_EXAMPLES)
def even_grid(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    search = bisection(eqn)
    if search is None:
        return None
    table = eqn.invars[search.table]
    if not 4 <= ir.size(table) < min(2 ** eqn.params["length"], 2**24) or not ir.has_dtype(table, jnp.number):
        return None
    is_whole = list(map(graph.constant, eqn.invars[-2:])) == [0, ir.size(table)]
    build = functools.partial(_search, eqn, search, is_whole)
    return Rewrite(build, eqn.invars, "this search computes its place on an even grid")


def _search(eqn: ir.Eqn, search: Bisection, is_whole: bool, *operands: Any) -> list[Any]:
    *constants, low, high = operands
    table, last = constants[search.table], len(constants[search.table]) - 1
    dtype = jnp.promote_types(jnp.result_type(table, 0.0), jnp.float32)

    def place(x: Any) -> Any:
        """It never falls as `x` rises. So if it is nearly right on the grid, it is within one place for all."""
        start, end = table[0].astype(dtype), table[-1].astype(dtype)
        return (x.astype(dtype) - start) * (last / (end - start))

    def in_one_step() -> list[Any]:
        places = place(constants[search.queries])
        with OWN_TEST.scope():
            is_last = (places != places) & (search.puts_nans_last | ~jnp.signbit(constants[search.queries]))
        nearest = jnp.where(is_last, last, jnp.where(places > 0, jnp.minimum(places + 0.5, last), 0)).astype(low.dtype)
        return ir.evaluate(ir.Loop(eqn).body, [*constants, jnp.maximum(nearest, 1) - 1, nearest + 1])

    is_even = (table[0] < table[-1]) & doubts.all_of(abs(place(table) - jnp.arange(last + 1, dtype=dtype)) < 0.25)
    if not is_whole:
        is_even &= doubts.all_of((low == 0) & (high == last + 1))
    return doubts.either(is_even, in_one_step, lambda: ir.bind(eqn, operands))
