"""Convolutions and pooling. Along a dynamic axis the window's own padding is applied first, at the true size."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.identities import identity
from jaxpasses.analysis.marks import OWN_TEST
from jaxpasses.shapes.padding import Dim, NoExactRule, Sizes, is_dynamic


@dataclasses.dataclass(frozen=True)
class _Slide:
    """How a window moves along one axis of an operand, in `steps` steps."""

    axis: int
    steps: Dim
    width: Dim
    stride: int
    padding: tuple[Dim, Dim]
    base_dilation: int = 1
    window_dilation: int = 1

    def span(self, sizes: Sizes) -> int:
        """How much of the operand the padded steps cover."""
        return (sizes.padded(self.steps) - 1) * self.stride + (sizes.padded(self.width) - 1) * self.window_dilation + 1


def _dynamic(eqn: ir.Eqn, dims: Sequence[Dim], slides: Sequence[_Slide]) -> list[_Slide]:
    if any(is_dynamic(n) for s in slides for n in (s.stride, s.base_dilation, s.window_dilation)):
        raise NoExactRule.of(eqn, "with a size as its stride")
    return [s for s in slides if any(map(is_dynamic, (dims[s.axis], s.steps, s.width, *s.padding)))]


def _prepadded(value: Any, dims: Sequence[Dim], fill: Any, slides: Sequence[_Slide], sizes: Sizes) -> Any:
    config, shape = [(0, 0, 0)] * len(dims), list(value.shape)
    for slide in slides:
        config[slide.axis], shape[slide.axis] = (*slide.padding, slide.base_dilation - 1), slide.span(sizes)
    return sizes.pad(value, dims, fill, config, shape)


def _without_padding(slides: Sequence[_Slide], done: Sequence[_Slide]) -> tuple[tuple[Any, ...], tuple[int, ...]]:
    """The padding and the base dilation that are left for the primitive."""
    padding = tuple((0, 0) if slide in done else slide.padding for slide in slides)
    return padding, tuple(1 if slide in done else slide.base_dilation for slide in slides)


def _pool_slides(eqn: ir.Eqn, steps: Sequence[Dim]) -> list[_Slide]:
    if any(map(is_dynamic, eqn.params["window_dimensions"])):
        raise NoExactRule.of(eqn, "with a size as its window")
    keys = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    columns = [eqn.params[key] for key in keys if key in eqn.params]
    return [_Slide(axis, *row) for axis, row in enumerate(zip(steps, *columns))]


def _losing(eqn: ir.Eqn, dtype: Any) -> Any:
    """What the window's selection never prefers."""
    return identity("max" if eqn.params["select_prim"].name in ("ge", "gt") else "min", dtype)


def _pool(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    name, dims, dtype = eqn.primitive.name, ir.shape(eqn.invars[0]), ir.dtype(eqn.invars[0])
    if name == "reduce_window":
        fills = operands[len(eqn.outvars) :]
    else:
        fills = [0, _losing(eqn, dtype)] if name == "select_and_gather_add" else [identity(name, dtype)]
    slides = _pool_slides(eqn, ir.shape(eqn.outvars[0]))
    dynamic = _dynamic(eqn, dims, slides)
    operands[: len(fills)] = [_prepadded(x, dims, fill, dynamic, sizes) for x, fill in zip(operands, fills)]
    padding, dilation = _without_padding(slides, dynamic)
    return ir.bind(eqn, operands, padding=padding, base_dilation=dilation)


def _pool_gradient(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (source, value), (steps, dims) = operands, map(ir.shape, eqn.invars)
    slides = _pool_slides(eqn, steps)
    dynamic = _dynamic(eqn, dims, slides)
    value = _prepadded(value, dims, _losing(eqn, value.dtype), dynamic, sizes)
    (result,) = ir.bind(eqn, [sizes.mask(source, steps, 0), value], padding=_without_padding(slides, dynamic)[0])
    for slide in dynamic:
        result = sizes.window(result, slide.axis, slide.padding[0], dims[slide.axis])
    return [result]


def _convolution(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    (image, kernel), (dims, kernel_dims), params = operands, map(ir.shape, eqn.invars), eqn.params
    (batch, features, *spatial), (outputs, inputs, *taps), (_, _, *moves) = params["dimension_numbers"]
    counts = {}
    for key, grouped in (("feature_group_count", dims[features]), ("batch_group_count", dims[batch])):
        # Groups lie one after another, so there may be more of them, but none may grow.
        counts[key] = sizes.padded(params[key])
        if params[key] != 1 and any(is_dynamic(size // params[key]) for size in (grouped, kernel_dims[outputs])):
            raise NoExactRule.of(eqn, "with a dynamic axis within its groups")

    steps, widths = [ir.shape(eqn.outvars[0])[axis] for axis in moves], [kernel_dims[axis] for axis in taps]
    columns = [params[key] for key in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")]
    slides = [_Slide(*row) for row in zip(spatial, steps, widths, *columns)]
    dynamic = _dynamic(eqn, dims, slides)
    image = _prepadded(sizes.mask(image, dims, 0, [features]), dims, 0, dynamic, sizes)
    kernel = sizes.mask(kernel, kernel_dims, 0, [inputs, *taps])
    padding, dilation = _without_padding(slides, dynamic)

    def convolve(image: Any, kernel: Any) -> Any:
        return ir.bind(eqn, [image, kernel], padding=padding, lhs_dilation=dilation, **counts)[0]

    if not any(map(is_dynamic, widths)) or not ir.has_dtype(eqn.invars[0], jnp.inexact):
        return [convolve(image, kernel)]

    # The kernel's masked taps pass over true elements, and would spread a NaN there to other results.
    def contain(spread: Any) -> Any:
        true_taps = sizes.mask(jnp.ones_like(kernel), kernel_dims, 0, [inputs, *taps])
        reached = convolve((~finite).astype(image.dtype), true_taps) != 0
        return jnp.where(reached, spread, convolve(jnp.where(finite, image, 0), kernel))

    with OWN_TEST.scope():
        finite = jnp.isfinite(image)
    return [lax.cond(finite.all(), lambda result: result, contain, convolve(image, kernel))]


RULES = {
    **dict.fromkeys(["reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"], _pool),
    "conv_general_dilated": _convolution,
    "select_and_gather_add": _pool,
    "select_and_scatter_add": _pool_gradient,
}
