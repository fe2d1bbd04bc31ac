"""A convolution with few features in a group, as a sum of shifted images times weights."""

from __future__ import annotations

import functools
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

# With more terms than the first number, a loop adds up to the second number on each trip.
_MOST_TERMS, _TERMS_OF_A_TRIP = 49, 32
_DEPTHWISE = layer((2, 32, 32, 64), (3, 3, 1, 64))
_EXAMPLES = [
    _DEPTHWISE,
    gradient(_DEPTHWISE, 0),
    layer((1, 20000, 1), (15, 1, 1)),
    layer((1, 64, 64, 8), (11, 11, 1, 8)),
]


@spelling("conv_general_dilated", examples=_EXAMPLES)
def shifted_products(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    conv = convolution(eqn)
    if conv is None or conv.taps // conv.axes[0].taps > _MOST_TERMS or conv.taps > conv.positions * conv.batch:
        return None
    if conv.inputs > 1 and conv.taps * conv.inputs > _MOST_TERMS:
        return None
    return lettered(conv, _result, "this convolution is a sum of shifted products")


def _result(operands: Operands) -> Lettered:
    conv = operands.conv
    if conv.taps * conv.inputs <= _MOST_TERMS:
        total = _sum(operands.stored())
    else:
        rows = max(_TERMS_OF_A_TRIP * conv.axes[0].taps // conv.taps, 1)
        total = summed_in_blocks(operands, rows, lambda block: [_sum(block)], lambda sums: sums[0])
    return Lettered(total, operands.result)


def _sum(operands: Operands) -> Any:
    conv, order, terms = operands.conv, operands.result, []
    for feature, *tap in np.ndindex(conv.inputs, *(axis.taps for axis in conv.axes)):
        image = operands.under_tap(tap).at("i", [feature])
        weight = operands.kernel.at("i" + SPACE, [feature, *tap])
        terms.append(image.along(order) * weight.along(order))
    return functools.reduce(jnp.add, terms)
