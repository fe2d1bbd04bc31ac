"""A grouped convolution as a loop over its groups, each of which is a plain convolution."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.convolutions.layers import gradient, layer
from jaxpasses.passes.spellings.convolutions.operands import (
    convolution,
    rewrite,
    sliding,
)
from jaxpasses.passes.spellings.spelling import spelling
from jaxpasses.rewriting.answers import Rewrite

_GROUPED = layer((4, 32, 32, 64), (3, 3, 16, 64))


@spelling("conv_general_dilated", examples=[_GROUPED, gradient(layer((2, 16, 16, 32), (3, 3, 8, 32)), 1)])
def groups_in_turn(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    conv = convolution(eqn)
    if conv is None or conv.groups == 1:
        return None
    return rewrite(conv, functools.partial(_result, conv), "this convolution runs one group at a time")


def _result(conv: ir.Convolution, image: Any, kernel: Any) -> Any:
    old, new = conv.eqn.params["dimension_numbers"], conv.features_last

    def by_group(array: Any, axis: int) -> Any:
        return jnp.moveaxis(array.reshape(*array.shape[:axis], conv.groups, -1, *array.shape[axis + 1 :]), axis, 0)

    def one_group(operands: tuple[Any, Any]) -> Any:
        return sliding(conv, conv.axes, *operands, dimension_numbers=new, feature_group_count=1, batch_group_count=1)

    last = image.ndim - 1
    images = by_group(jnp.moveaxis(image, old.lhs_spec, new.lhs_spec), 0 if conv.groups_its_batch else last)
    kernels = by_group(jnp.moveaxis(kernel, old.rhs_spec, new.rhs_spec), last)
    results = jnp.moveaxis(lax.map(one_group, (images, kernels)), 0, last)
    return jnp.moveaxis(lax.collapse(results, last), new.out_spec, old.out_spec)
