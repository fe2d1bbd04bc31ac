"""Examples of convolutions."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses.passes.spellings.spelling import Example


def layer(image: tuple[int, ...], kernel: tuple[int, ...], stride: int = 1, spacing: int = 1) -> Example:
    """With features last, as many groups as the shapes imply, and padding that keeps the size."""
    space = "DHW"[5 - len(image) :]
    fun = functools.partial(
        lax.conv_general_dilated,
        window_strides=[stride] * len(space),
        padding=[(taps // 2, (taps - 1) // 2) for taps in kernel[:-2]],
        lhs_dilation=[spacing] * len(space),
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=image[-1] // kernel[-2],
    )
    return Example(fun, [image, kernel])


def gradient(example: Example, argument: int) -> Example:
    """The gradient for the image, which is argument 0, or for the kernel."""

    def fun(image: Any, kernel: Any) -> Any:
        result, backward = jax.vjp(example.fun, image, kernel)
        return backward(jnp.resize(image, result.shape))[argument]

    return Example(fun, example.shapes)
