"""Write a `dot_general` again for operands whose axes have moved."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from jax import lax

from jaxpasses import ir


def contract(
    eqn: ir.Eqn, operands: Sequence[Any], labels: Sequence[Sequence[Hashable]], result: Sequence[Hashable]
) -> Any:
    """The einsum `labels -> result`, with the precision and the other parameters of the product `eqn`."""
    left, right = map(list, labels)
    batch = [name for name in result if name in left and name in right]
    summed = [name for name in left if name not in result]
    numbers = tuple(tuple(tuple(map(side.index, names)) for side in (left, right)) for names in (summed, batch))
    (product,) = ir.bind(eqn, operands, dimension_numbers=numbers)
    order = batch + [name for name in (*left, *right) if name in result and name not in batch]
    return lax.transpose(product, [order.index(name) for name in result])
