"""The gradient of a depthwise kernel, as one sum of products for each of its few positions.

XLA would store each position's products whole before it sums them. A loop adds them up in blocks that fit the cache.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.convolutions.blocks import summed_in_blocks
from jaxpasses.passes.spellings.convolutions.layers import gradient, layer
from jaxpasses.passes.spellings.convolutions.operands import (
    SPACE,
    Lettered,
    Operands,
    convolution,
    lettered,
)
from jaxpasses.passes.spellings.spelling import spelling
from jaxpasses.rewriting.answers import Rewrite

_MOST_POSITIONS = 49
_ELEMENTS_OF_A_BLOCK = 2**13


@spelling("conv_general_dilated", examples=[gradient(layer((2, 32, 32, 128), (3, 3, 1, 128)), 1)])
def sums_by_position(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    conv = convolution(eqn)
    if conv is None or conv.positions > min(_MOST_POSITIONS, conv.taps * conv.inputs) or conv.batch > 1:
        return None
    return lettered(conv, _result, "this convolution is a sum of products for each position")


def _result(operands: Operands) -> Lettered:
    conv, order = operands.conv, operands.kernel.letters.replace("i", "")
    counts = [axis.positions for axis in conv.axes]

    def products(block: Operands) -> list[Any]:
        return [block.at_position(position).along(order) * block.kernel.array for position in np.ndindex(*counts)]

    def finish(sums: list[Any]) -> Any:
        totals = jnp.stack([one.sum([order.index(letter) for letter in SPACE[: len(counts)]]) for one in sums])
        return totals.reshape(*counts, *totals.shape[1:])

    rows = conv.axes[0].taps
    # Along the last axis in memory, a block takes whole rows.
    if order[-1] != "x" or rows > _ELEMENTS_OF_A_BLOCK:
        rows = min(max(_ELEMENTS_OF_A_BLOCK * conv.inputs * rows // operands.kernel.array.size, 1), rows)
    kept = "".join(letter for letter in order if letter in "go")
    return Lettered(summed_in_blocks(operands, rows, products, finish), SPACE[: len(counts)] + kept)
