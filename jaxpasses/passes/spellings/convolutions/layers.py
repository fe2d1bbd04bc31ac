"""Examples of convolutions."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses.passes.spellings.spelling import Example


def layer(image: tuple[int, ...], kernel: tuple[int, ...], stride: int = 1, spacing: int = 1) -> Example:
    """With features last, as many groups as the shapes imply, and padding that keeps the size."""
    space = "DHW"[5 - len(image) :]

    def fun(x: Any, w: Any) -> Any:
        return lax.conv_general_dilated(
            x,
            w,
            window_strides=[stride] * len(space),
            padding=[(taps // 2, (taps - 1) // 2) for taps in w.shape[:-2]],
            lhs_dilation=[spacing] * len(space),
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
            feature_group_count=x.shape[-1] // w.shape[-2],
        )

    return Example(fun, [image, kernel])


def gradient(example: Example, argument: int) -> Example:
    """The gradient for the image, which is argument 0, or for the kernel. The cotangent is made of the image."""

    def fun(image: Any, kernel: Any) -> Any:
        result, backward = jax.vjp(example.fun, image, kernel)
        corner = image[tuple(slice(size) for size in result.shape)]
        pads = [(0, size - own) for size, own in zip(result.shape, corner.shape)]
        return backward(jnp.pad(corner, pads, constant_values=1))[argument]

    return Example(fun, example.shapes)
