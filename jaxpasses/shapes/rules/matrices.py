"""Factorizations and solves. A square matrix is continued with the identity, which leaves its own block as it is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.marks import PADDING
from jaxpasses.shapes.padding import Dim, NoExactRule, Sizes, is_dynamic, positions
from jaxpasses.shapes.rules.mixing import by_labels


def _with_identity(matrix: Any, dims: Sequence[Dim], sizes: Sizes) -> Any:
    """Padded matrices of a batch become the identity too."""
    rows, columns = (positions(matrix.shape, axis) for axis in (matrix.ndim - 2, matrix.ndim - 1))
    with PADDING.scope():
        return jnp.where(sizes.is_true(matrix.shape, dims), matrix, (rows == columns).astype(matrix.dtype))


def _on_a_square(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    dims = ir.shape(eqn.invars[0])
    if not any(map(is_dynamic, dims[-2:])):
        return by_labels(eqn, sizes, operands)
    if dims[-2] != dims[-1]:
        raise NoExactRule.of(eqn, "of a matrix that is not square")
    sides = [sizes.mask(value, ir.shape(atom), 0) for value, atom in zip(operands[1:], eqn.invars[1:])]
    return ir.bind(eqn, [_with_identity(operands[0], dims, sizes), *sides])


def _permutation(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (pivots,), dims = operands, ir.shape(eqn.invars[0])
    # A row that is swapped with itself stays.
    stays = positions(pivots.shape, pivots.ndim - 1).astype(pivots.dtype)
    swaps = sizes.mask(pivots, dims, stays)
    return ir.bind(eqn, [swaps], permutation_size=sizes.padded(eqn.params["permutation_size"]))


RULES = {
    **dict.fromkeys(["cholesky", "lu", "triangular_solve"], _on_a_square),
    "lu_pivots_to_permutation": _permutation,
}
