"""A transposed convolution as one plain convolution, whose further features then become the positions in between.

Legal where the kernel's size is a multiple of the image's spacing, so that all positions have equally many taps.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.convolutions.layers import layer
from jaxpasses.passes.spellings.convolutions.operands import (
    convolution,
    rewrite,
    sliding,
)
from jaxpasses.passes.spellings.spelling import spelling
from jaxpasses.rewriting.answers import Rewrite

_UPSAMPLING = layer((1, 8, 8, 8, 32), (2, 2, 2, 32, 16), spacing=2)


@spelling("conv_general_dilated", examples=[_UPSAMPLING, layer((2, 16, 16, 32), (4, 4, 1, 32), spacing=2)])
def subpixels(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    conv = convolution(eqn)
    if conv is None or not conv.has_holes or any(x.stride * x.dilation > 1 or x.taps % x.spacing for x in conv.axes):
        return None
    return rewrite(conv, functools.partial(_result, conv), "this convolution skips the holes in its image")


def _without_holes(axis: ir.SlidingAxis) -> tuple[ir.SlidingAxis, int]:
    """The plain axis, and how many positions it gives before the first that is wanted."""
    low, extra = axis.padding[0] // axis.spacing, axis.spacing - 1 - axis.padding[0] % axis.spacing
    taps, positions = axis.taps // axis.spacing, math.ceil((extra + axis.positions) / axis.spacing)
    return ir.SlidingAxis(axis.size, taps, positions, 1, 1, 1, (low, positions + taps - 1 - low - axis.size)), extra


def _result(conv: ir.Convolution, image: Any, kernel: Any) -> Any:
    old, new, rank = conv.eqn.params["dimension_numbers"], conv.features_last, len(conv.axes)
    image, kernel = jnp.moveaxis(image, old.lhs_spec, new.lhs_spec), jnp.moveaxis(kernel, old.rhs_spec, new.rhs_spec)
    (plain, extras), spacings = zip(*map(_without_holes, conv.axes)), [axis.spacing for axis in conv.axes]
    within = range(1, 2 * rank, 2)

    cut = [size for axis, spacing in zip(plain, spacings) for size in (axis.taps, spacing)]
    kernel = jnp.flip(kernel.reshape(*cut, conv.inputs, conv.groups, conv.outputs), within)
    kernel = lax.collapse(jnp.moveaxis(kernel, within, range(-rank - 1, -1)), rank + 1)
    result = sliding(conv, plain, image, kernel, dimension_numbers=new)
    result = result.reshape(*result.shape[:-1], conv.groups, *spacings, conv.outputs)
    result = jnp.moveaxis(result, range(-rank - 1, -1), [axis + 1 for axis in within])
    result = result.reshape(conv.batch, *(axis.positions * spacing for axis, spacing in zip(plain, spacings)), -1)
    wanted = (slice(extra, extra + axis.positions) for extra, axis in zip(extras, conv.axes))
    return jnp.moveaxis(result[:, *wanted], new.out_spec, old.out_spec)
