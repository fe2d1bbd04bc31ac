"""The Cholesky factors of small matrices, one column after another."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.matrices.batch_last import (
    batch_first,
    batch_last,
    checked,
    is_small_square,
    stored,
)
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite

# Without pivoting, errors grow faster.
_CAUTION = 4


def _factor(x: Any) -> Any:
    x = x.astype(jnp.result_type(x, jnp.float32))
    return jnp.linalg.cholesky(x + 4 * x.shape[-1] * jnp.eye(x.shape[-1], dtype=x.dtype))


@spelling("cholesky", examples=[Example(_factor, [(2000, 3, 3)]), Example(_factor, [(2, 100, 6, 6)])])
def cholesky_by_columns(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    if not is_small_square(eqn.invars[0]):
        return None
    return Rewrite(functools.partial(_factorize, eqn), eqn.invars, "this Cholesky factorization is written out")


def _factorize(eqn: ir.Eqn, matrices: Any) -> list[Any]:
    """As LAPACK does, it reads only the lower triangle, and leaves the upper as it is."""
    given = batch_last(matrices)
    lower, shares = list[Any](), []
    for step in range(len(given)):
        column = given[step:, step]
        for k, earlier in enumerate(lower):
            column = column - earlier[step - k :] * earlier[step - k]
        column = stored(column)
        shares.append(column[0] / (_CAUTION * abs(given[step, step])))
        root = jnp.sqrt(column[:1])
        lower.append(stored(jnp.concatenate([root, column[1:] / root]) if len(column) > 1 else root))
    columns = [lower[0], *(jnp.concatenate([given[:step, step], lower[step]]) for step in range(1, len(lower)))]
    return checked(eqn, matrices, shares, [batch_first(columns).mT])
