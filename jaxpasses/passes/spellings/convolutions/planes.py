"""A convolution of volumes as a sum of convolutions of planes, one for each tap along the first axis."""

from __future__ import annotations

import functools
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

_MOST_TAPS = 7
_OF_PLANES = lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HWIO", "NHWC"))


@spelling("conv_general_dilated", examples=[layer((1, 12, 12, 12, 16), (3, 3, 3, 16, 16))])
def planes(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    conv = convolution(eqn)
    if conv is None or len(conv.axes) != 3 or conv.axes[0].taps > _MOST_TAPS or conv.groups_its_batch or conv.has_holes:
        return None
    return rewrite(conv, functools.partial(_sum, conv), "this convolution of volumes is a sum over planes")


def _sum(conv: ir.Convolution, image: Any, kernel: Any) -> Any:
    (depth, *plane), old, new = conv.axes, conv.eqn.params["dimension_numbers"], conv.features_last
    image, kernel = jnp.moveaxis(image, old.lhs_spec, new.lhs_spec), jnp.moveaxis(kernel, old.rhs_spec, new.rhs_spec)
    image = lax.pad(image, jnp.zeros((), image.dtype), [(0, 0, 0), (*depth.padding, 0), *[(0, 0, 0)] * 3])
    terms = []
    for tap in range(depth.taps):
        met = image[:, tap * depth.dilation :: depth.stride][:, : depth.positions]
        terms.append(sliding(conv, plane, lax.collapse(met, 0, 2), kernel[tap], dimension_numbers=_OF_PLANES))
    total = functools.reduce(jnp.add, terms)
    return jnp.moveaxis(total.reshape(conv.batch, -1, *total.shape[1:]), new.out_spec, old.out_spec)
