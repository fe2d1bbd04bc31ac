"""The LU factors of small matrices, by elimination with row pivots as in LAPACK."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.matrices.batch_last import (
    MOST_ROWS,
    batch_first,
    batch_last,
    checked,
    dominant,
    is_small_square,
    stored,
)
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite
from jaxpasses.targets.model import releases


def _factors(x: Any) -> Any:
    return lax.linalg.lu(dominant(x).astype(jnp.result_type(x, jnp.float32)))


@spelling("lu", examples=[Example(_factors, [(2000, 3, 3)]), Example(_factors, [(2, 100, 4, 4)])])
def elimination(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    # Where XLA repeats the swaps of rows in every later step, more than four rows take too long.
    if not is_small_square(eqn.invars[0], 4 if releases.fuses_across_barriers() else MOST_ROWS):
        return None
    return Rewrite(functools.partial(_factorize, eqn), eqn.invars, "this LU factorization is written out")


class _Rows(NamedTuple):
    """The rows that have not been a pivot yet.

    Attributes:
        factors, rest: Their columns that have been eliminated, if any have, and the others.
        origins: Where they stood in the matrix.
    """

    factors: Any
    rest: Any
    origins: Any


def _factorize(eqn: ir.Eqn, matrices: Any) -> list[Any]:
    size, batch = matrices.shape[-1], matrices.shape[:-2]
    rows = _Rows(None, batch_last(matrices), lax.broadcasted_iota(jnp.int32, (size, *batch), 0))
    done, swaps, origins, shares = list[Any](), [], [], []
    for step in range(size):
        winner = stored(_first_largest(abs(rows.rest[:, 0])))
        top = stored(jax.tree.map(functools.partial(_row, winner), rows))
        done.append(jnp.concatenate([top.factors, top.rest]) if step else top.rest)
        shares.append(abs(top.rest[0]) / sum(abs(row[step]) for row in done))
        swaps.append(step + winner)
        origins.append(top.origins)
        if step < size - 1:
            rows = _eliminated(jax.tree.map(functools.partial(_others, winner), rows), top.rest)
    return checked(eqn, matrices, shares, [batch_first(done), jnp.stack(swaps, -1), jnp.stack(origins, -1)])


def _first_largest(sizes: Any) -> Any:
    largest, winner = sizes[0], jnp.zeros(sizes.shape[1:], jnp.int32)
    for row in range(1, len(sizes)):
        winner = jnp.where(sizes[row] > largest, row, winner)
        largest = jnp.maximum(sizes[row], largest)
    return winner


def _row(winner: Any, rows: Any) -> Any:
    return functools.reduce(lambda top, row: jnp.where(winner == row, rows[row], top), range(1, len(rows)), rows[0])


def _others(winner: Any, rows: Any) -> Any:
    """All rows but the first, which takes the place of the winner."""
    numbers = 1 + lax.broadcasted_iota(jnp.int32, (len(rows) - 1, *[1] * (rows.ndim - 1)), 0)
    return jnp.where(numbers == winner, rows[:1], rows[1:])


def _eliminated(rows: _Rows, top: Any) -> _Rows:
    column = stored(rows.rest[:, :1] / top[:1])
    factors = column if rows.factors is None else jnp.concatenate([rows.factors, column], 1)
    return stored(_Rows(factors, rows.rest[:, 1:] - column * top[1:], rows.origins))
