"""The time of a convolution on a CPU. Only a plain layer runs near the speed of a matrix product.

The constants are in cheap elementwise operations. They were measured on JAX 0.10.2 and 0.12.2.
"""

from __future__ import annotations

import math

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.targets.model import releases
from jaxpasses.targets.model.rates import Rates

# XLA's library copies a patch for each position. To begin one, and for each of its elements:
_TO_BEGIN_A_PATCH, _TO_COPY = 200, 2
# It takes one image at a time, and reads the whole kernel for each. That shows where an image has few positions.
_TO_READ_A_WEIGHT = 0.75
# For each element of the result, and for each of an operand that must first get its features last.
_TO_WRITE, _TO_TRANSPOSE = 12, 16
# The same in each of several groups.
_TO_BEGIN_IN_A_GROUP = 1200 if releases.slows_grouped_convolutions_further() else 500
_TO_COPY_IN_A_GROUP = 14
# With three spatial axes: for each tap, and for each element.
_TO_FIND_IN_A_VOLUME, _TO_COPY_IN_A_VOLUME = 160, 16
_TO_FIND_A_DILATED_TAP = 80
# For each element, where holes are copied too.
_TO_COPY_WITH_HOLES = 90
# For each multiplication: in XLA's own loop, and in its gradient of grouped kernels for each group.
_IN_A_LOOP, _IN_A_GROUPED_GRADIENT = 8, 25
# That loop skips holes. It is vectorized if a result has at most so many terms.
_UNROLLED, _MOST_UNROLLED = 3, 32


def has_library_kernel(conv: ir.Convolution) -> bool:
    """The library multiplies the padding's zeros. XLA's own loop, which runs all other convolutions, skips them."""
    return len(conv.axes) <= 3 and ir.has_dtype(conv.eqn.outvars[0], jnp.float32, jnp.float16, jnp.bfloat16)


def mixes_groups(conv: ir.Convolution) -> bool:
    """Whether XLA's own loop sums over all groups, with zeros for the others. A NaN then spreads to all of them."""
    return conv.groups > 1 and not has_library_kernel(conv)


def on_cpu(conv: ir.Convolution, rates: Rates) -> float:
    patches = conv.batch * conv.positions * conv.groups
    products = patches * conv.taps * conv.inputs * conv.outputs
    # XLA puts the features last only outside all loops and branches.
    if not has_library_kernel(conv) or (rates.place == "body" and not conv.has_features_last):
        groups = 1 if has_library_kernel(conv) else conv.groups
        weight = _IN_A_LOOP if conv.taps * conv.inputs > _MOST_UNROLLED else _UNROLLED
        return rates.element * weight * products * groups / math.prod(axis.spacing for axis in conv.axes)
    if conv.groups_its_batch and conv.outputs > 1:
        return rates.element * _IN_A_GROUPED_GRADIENT * products * conv.groups

    moving = _TO_WRITE * patches * conv.outputs
    if not conv.has_features_last:
        moving += _TO_TRANSPOSE * sum(map(ir.size, conv.eqn.invars))
    return _in_the_library(conv, patches, rates) + rates.element * moving


def _in_the_library(conv: ir.Convolution, patches: int, rates: Rates) -> float:
    elements = patches * conv.taps * conv.inputs
    multiplying = 2 * rates.flop * elements * conv.outputs
    if conv.groups_its_batch:  # All pairs of groups are computed.
        multiplying *= conv.groups
    elif conv.groups > 1:
        return multiplying + rates.element * (_TO_BEGIN_IN_A_GROUP * patches + _TO_COPY_IN_A_GROUP * elements)
    copying: float = _TO_BEGIN_A_PATCH * patches + _TO_COPY * elements
    copying += _TO_READ_A_WEIGHT * conv.batch * ir.size(conv.eqn.invars[1])
    if conv.has_holes and (len(conv.axes) == 3 or conv.taps > conv.positions):
        copying += _TO_COPY_WITH_HOLES * elements
    elif conv.has_holes:  # XLA skips them.
        return (multiplying + rates.element * copying) / math.prod(axis.spacing for axis in conv.axes)
    if any(axis.dilation > 1 for axis in conv.axes):
        copying += _TO_FIND_A_DILATED_TAP * patches * conv.taps
    if len(conv.axes) == 3:
        copying += _TO_FIND_IN_A_VOLUME * patches * conv.taps + _TO_COPY_IN_A_VOLUME * elements
    return multiplying + rates.element * copying
