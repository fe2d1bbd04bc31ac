"""Sum over a convolution's taps in a loop, so that neither its code nor its scratch memory grows with them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses.passes.spellings.convolutions.operands import Lettered, Operands


def summed_in_blocks(
    operands: Operands, rows: int, terms: Callable[[Operands], list[Any]], finish: Callable[[list[Any]], Any]
) -> Any:
    """A block is one input feature, and `rows` taps along the first axis.

    Args:
        terms: Gives some arrays for a block, which are summed over the blocks.
        finish: Gives the result from such sums, and is linear.
    """
    whole, rest = divmod(operands.conv.axes[0].taps, rows)
    runs = [(0, rows, whole), (whole * rows, rest, 1)]
    results = [finish(_summed(operands, first, size, count, terms)) for first, size, count in runs if size and count]
    return functools.reduce(jnp.add, results)


def _summed(operands: Operands, first: int, rows: int, count: int, terms: Callable[[Operands], list[Any]]) -> list[Any]:
    """Over all features, and `count` blocks from the tap `first` on."""
    conv, axis = operands.conv, operands.conv.axes[0]
    narrow = dataclasses.replace(conv, inputs=1, axes=(axis._replace(taps=rows), *conv.axes[1:]))
    reach = (rows - 1) * axis.dilation + (axis.positions - 1) * axis.stride + 1

    def of_block(number: Any) -> list[Any]:
        feature, tap = number // count, first + number % count * rows
        image = _block(operands.image, feature, tap * axis.dilation, reach)
        return terms(Operands(narrow, image, _block(operands.kernel, feature, tap, rows), operands.result))

    if conv.inputs * count == 1:
        return of_block(np.uint32(0))
    zeros = [jnp.zeros_like(term) for term in of_block(np.uint32(0))]
    numbers = jnp.arange(conv.inputs * count, dtype=jnp.uint32)
    return lax.scan(lambda sums, number: (list(map(jnp.add, sums, of_block(number))), None), zeros, numbers)[0]


def _block(value: Lettered, feature: Any, start: Any, length: int) -> Lettered:
    windows = {"i": (feature, 1), "x": (start, length)}
    starts, sizes = zip(*(windows.get(letter, (0, size)) for letter, size in zip(value.letters, value.array.shape)))
    block = lax.dynamic_slice(value.array, [jnp.uint32(start) for start in starts], sizes)
    return value._replace(array=block).at("i", [0])
