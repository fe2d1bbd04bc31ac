"""A convolution as a sum of matrix products, one for each tap. A 1 x 1 layer is a single product."""

from __future__ import annotations

import functools

import jax.numpy as jnp
import numpy as np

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


@spelling(
    "conv_general_dilated", examples=[layer((4, 16, 16, 64), (1, 1, 64, 128)), layer((2, 16, 16, 8), (3, 3, 4, 8))]
)
def products_by_tap(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    conv = convolution(eqn)
    if conv is None or conv.taps > _MOST_TAPS or 1 in (conv.inputs, conv.outputs):
        return None
    return lettered(conv, _result, "this convolution is a matrix product for each tap")


def _result(operands: Operands) -> Lettered:
    if operands.conv.taps > 1:
        operands = operands.stored()
    taps = np.ndindex(*(axis.taps for axis in operands.conv.axes))
    order = "".join(sorted(operands.result, key=("gn" + SPACE + "o").index))
    terms = [operands.product(operands.under_tap(tap), operands.kernel.at(SPACE, tap), order) for tap in taps]
    return Lettered(functools.reduce(jnp.add, terms), order)
