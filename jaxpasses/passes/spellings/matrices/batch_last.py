"""What the spellings of small linear algebra share. They put the batch last, so that XLA vectorizes along it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.marks import STORED
from jaxpasses.emit.doubts import all_of, unless_doubted

# Beyond this many rows, LAPACK is as fast.
MOST_ROWS = 8
# A pivot is in doubt if so many roundings could make it.
_ROUNDINGS = 32
_MATRICES_OF_A_CHUNK = 64


def is_small_square(matrices: ir.Atom, most_rows: int = MOST_ROWS) -> bool:
    *_, rows, columns = ir.shape(matrices)
    return rows == columns <= most_rows and ir.has_dtype(matrices, jnp.float32, jnp.float64)


def stored(values: Any) -> Any:
    """Without this, XLA computes each step again for every later one."""
    with STORED.scope():
        return lax.optimization_barrier(values)


def batch_last(matrices: Any) -> Any:
    return stored(jnp.moveaxis(matrices, (-2, -1), (0, 1)))


def batch_first(rows: Sequence[Any]) -> Any:
    return jnp.moveaxis(jnp.stack(rows), (0, 1), (-2, -1))


def _are_clear(shares: Sequence[Any]) -> Any:
    """Otherwise rounding decides whether a matrix counts as singular, and so whether results are finite.

    A small pivot magnifies the error of each later one.
    """
    least: Any = 1.0
    are_clear = True
    for share in shares:
        are_clear &= share * least > _ROUNDINGS * jnp.finfo(share.dtype).eps
        least = jnp.minimum(share, least)
    return are_clear


def checked(eqn: ir.Eqn, matrices: Any, shares: Sequence[Any], results: list[Any]) -> list[Any]:
    """The results, with those of the original equation for the matrices that are almost singular.

    Args:
        shares: Each pivot, as a share of the terms that cancelled to leave it.
    """
    are_clear = _are_clear(shares)
    count = are_clear.size

    def mend_chunk(chunk: Any) -> list[Any]:
        own, are_clear, results = chunk
        return lax.cond(are_clear.all(), lambda: results, lambda: ir.bind(eqn, [own]))

    def in_chunks(x: Any) -> Any:
        flat = x.reshape(count, *x.shape[are_clear.ndim :])
        padded = jnp.pad(flat, [(0, -count % _MATRICES_OF_A_CHUNK)] + [(0, 0)] * (flat.ndim - 1))
        return padded.reshape(-1, _MATRICES_OF_A_CHUNK, *flat.shape[1:])

    def mended() -> list[Any]:
        if count <= 4 * _MATRICES_OF_A_CHUNK:
            return ir.bind(eqn, [matrices])
        chunks = lax.map(mend_chunk, jax.tree.map(in_chunks, (matrices, are_clear, results)))
        return [new.reshape(-1, *new.shape[2:])[:count].reshape(old.shape) for new, old in zip(chunks, results)]

    return unless_doubted((all_of(are_clear), results), mended)


def dominant(x: Any) -> Any:
    """For examples: matrices that are far from singular, and whose rows must be swapped."""
    size = x.shape[-1]
    return x + 4 * size * np.roll(np.eye(size, dtype=np.float32), 1, 0).astype(x.dtype)
