"""A convolution whose windows tile its image, as in a patch embedding, as one matrix product."""

from __future__ import annotations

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


@spelling("conv_general_dilated", examples=[layer((1, 16, 16, 16, 16), (2, 2, 2, 16, 32), stride=2)])
def product_of_tiles(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    conv = convolution(eqn)
    if conv is None or conv.taps == 1 or any(axis.stride != axis.taps or axis.dilation > 1 for axis in conv.axes):
        return None
    return lettered(conv, _result, "this convolution is one matrix product with the tiles of its image")


def _result(operands: Operands) -> Lettered:
    """Capitals stand for the taps."""
    axes, kernel = dict(zip(SPACE, operands.conv.axes)), operands.kernel
    image = operands.image.every([0] * len(axes), [1] * len(axes), [x.positions * x.taps for x in axes.values()])
    sizes: list[int] = []
    for letter, size in zip(image.letters, image.array.shape):
        sizes += [axes[letter].positions, axes[letter].taps] if letter in axes else [size]
    tiles = Lettered(image.array.reshape(sizes), "".join(x + x.upper() if x in axes else x for x in image.letters))
    kernel = kernel._replace(letters="".join(x.upper() if x in axes else x for x in kernel.letters))
    return Lettered(operands.product(tiles, kernel, operands.result), operands.result)
