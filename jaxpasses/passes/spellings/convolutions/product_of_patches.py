"""A convolution as a matrix product of its kernel with all that its taps meet. With one tap, nothing is copied."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.convolutions.layers import layer
from jaxpasses.passes.spellings.convolutions.operands import (
    SPACE,
    Lettered,
    Operands,
    convolution,
    lettered,
)
from jaxpasses.passes.spellings.spelling import spelling
from jaxpasses.rewriting.answers import Rewrite

_MOST_TAPS = 32


@spelling("conv_general_dilated", examples=[layer((2, 16, 16, 64), (3, 3, 8, 64)), layer((2, 16, 16, 8), (1, 1, 8, 8))])
def product_of_patches(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    conv = convolution(eqn)
    if conv is None or conv.taps > _MOST_TAPS:
        return None
    return lettered(conv, _product, "this convolution is a matrix product with its patches")


def _product(operands: Operands) -> Lettered:
    space = SPACE[: len(operands.conv.axes)]
    g, n, i, o = (letter if letter in operands.result + operands.kernel.letters else "" for letter in "gnio")
    taps = np.ndindex(*(axis.taps for axis in operands.conv.axes))
    patches = jnp.stack([operands.under_tap(tap).along(g + n + space + i) for tap in taps], len(g + n + space))
    kernel = operands.kernel.along(g + space + i + o)
    kernel = lax.collapse(kernel, len(g), len(g + space))
    kept = g + n + space + o
    product = operands.product(Lettered(patches, g + n + space + "t" + i), Lettered(kernel, g + "t" + i + o), kept)
    return Lettered(product, kept)
