"""The gradient of a kernel, as one matrix product for each of its few positions."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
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

_MOST_POSITIONS = 64
_EXAMPLES = [
    gradient(layer((2, 16, 16, 32), (3, 3, 8, 32)), 1),
    gradient(layer((1, 8, 8, 8, 16), (3, 3, 3, 16, 16)), 1),
]


@spelling("conv_general_dilated", examples=_EXAMPLES)
def products_by_position(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    conv = convolution(eqn)
    if conv is None or conv.positions > _MOST_POSITIONS or 1 in (conv.batch, conv.outputs):
        return None
    return lettered(conv, _products, "this convolution is a matrix product for each position")


def _products(operands: Operands) -> Lettered:
    if operands.conv.positions > 1:
        operands = operands.stored()
    kept = "".join(letter for letter in "gno" if letter in operands.result)
    counts = [axis.positions for axis in operands.conv.axes]
    images = map(operands.at_position, np.ndindex(*counts))
    products = jnp.stack([operands.product(image, operands.kernel, kept) for image in images])
    return Lettered(products.reshape(*counts, *products.shape[1:]), SPACE[: len(counts)] + kept)
