"""Small triangular systems, solved one unknown after another."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.matrices.batch_last import batch_first, batch_last, is_small_square, stored
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite


def _both_ways(b: Any, a: Any) -> Any:
    b, a = (x.astype(jnp.result_type(x, jnp.float32)) for x in (b, a))
    a = a / 8 + jnp.eye(a.shape[-1], dtype=a.dtype)
    halfway = lax.linalg.triangular_solve(a, b, left_side=True, lower=True, unit_diagonal=True)
    return lax.linalg.triangular_solve(a, halfway, left_side=True)


_EXAMPLES = [Example(_both_ways, [(2000, 3, 1), (2000, 3, 3)]), Example(_both_ways, [(200, 6, 2), (200, 6, 6)])]


@spelling("triangular_solve", examples=_EXAMPLES)
def substitution(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    if not is_small_square(eqn.invars[0]):
        return None
    return Rewrite(functools.partial(_solve, **eqn.params), eqn.invars, "this triangular solve is written out")


def _solve(a: Any, b: Any, *, left_side: bool, lower: bool, transpose_a: bool, unit_diagonal: bool, **_: Any) -> Any:
    # To solve from the right is to solve the transposed system from the left.
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    a, b = batch_last(a), batch_last(b if left_side else b.mT)
    known: dict[int, Any] = {}
    for row in range(len(a)) if lower else reversed(range(len(a))):
        rest = b[row]
        for column, unknown in known.items():
            rest = rest - a[row, column] * unknown
        known[row] = stored(rest if unit_diagonal else rest / a[row, row])
    solution = batch_first([known[row] for row in range(len(a))])
    return solution if left_side else solution.mT
