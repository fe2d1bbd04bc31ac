"""A transposed convolution as several plain ones, whose results interleave.

Positions that lie a period apart meet the image's elements with the same taps, and its holes with all others.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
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

_MOST_PHASES = 27
_UPSAMPLING = layer((2, 16, 16, 32), (4, 4, 32, 16), spacing=2)
_EXAMPLES = [gradient(_UPSAMPLING, 1), gradient(layer((2, 32, 32, 64), (3, 3, 1, 64), stride=2), 0)]


@spelling("conv_general_dilated", examples=_EXAMPLES)
def phases(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    conv = convolution(eqn)
    if conv is None or not conv.has_holes or math.prod(axis.spacing for axis in conv.axes) > _MOST_PHASES:
        return None
    if not all(any(taps for taps, _ in _phases(axis)) for axis in conv.axes):  # It meets only holes.
        return None
    return rewrite(conv, functools.partial(_interleaved, conv, ()), "this convolution skips the holes in its image")


def _interleaved(conv: ir.Convolution, done: Sequence[ir.SlidingAxis], image: Any, kernel: Any) -> Any:
    """`done` are the first axes, each as one of its phases."""
    if len(done) == len(conv.axes):
        return sliding(conv, done, image, kernel)
    axis, numbers = conv.axes[len(done)], conv.eqn.params["dimension_numbers"]
    of_kernel, of_result = numbers.rhs_spec[2 + len(done)], numbers.out_spec[2 + len(done)]
    parts: list[Any] = []
    for taps, phase in _phases(axis):
        own = lax.slice_in_dim(kernel, taps.start, taps.stop, taps.step, of_kernel) if taps else None
        parts.append(_interleaved(conv, [*done, phase], image, own) if taps else None)
    # A select interleaves the parts many times as fast as a stack does.
    stored = {
        i: jnp.expand_dims(lax.optimization_barrier(x), of_result + 1) for i, x in enumerate(parts) if x is not None
    }
    sizes = [len(parts) if i == of_result + 1 else 1 for i in range(image.ndim + 1)]
    number, merged = lax.broadcasted_iota(jnp.int32, sizes, of_result + 1), jnp.zeros((), image.dtype)
    for i, part in stored.items():
        merged = jnp.where(number == i, part, merged)
    return lax.slice_in_dim(lax.collapse(merged, of_result, of_result + 2), 0, axis.positions, axis=of_result)


def _phases(axis: ir.SlidingAxis) -> Iterator[tuple[range, ir.SlidingAxis]]:
    """For each phase, the taps that meet elements, and how those slide over the image without its holes."""
    period, step = (axis.spacing // math.gcd(axis.spacing, size) for size in (axis.stride, axis.dilation))
    stride, dilation = period * axis.stride // axis.spacing, step * axis.dilation // axis.spacing
    positions = math.ceil(axis.positions / period)
    for phase in range(period):
        meets = [phase * axis.stride + tap * axis.dilation - axis.padding[0] for tap in range(min(step, axis.taps))]
        first = next((tap for tap, element in enumerate(meets) if element % axis.spacing == 0), axis.taps)
        taps = range(first, axis.taps, step)
        low = -meets[first] // axis.spacing if taps else 0
        high = (positions - 1) * stride + (len(taps) - 1) * dilation + 1 - low - axis.size
        yield taps, ir.SlidingAxis(axis.size, len(taps), positions, stride, dilation, 1, (low, high))
