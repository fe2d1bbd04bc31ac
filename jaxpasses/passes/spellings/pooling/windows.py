"""What the windows of a pooling meet, as slices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.identities import identity
from jaxpasses.passes.spellings.spelling import Example

MOST_TAPS = 32


def taps(eqn: ir.Eqn, operand: Any, counts: Sequence[int], filling: Any) -> Iterator[Any]:
    """For each place in a window, in XLA's order, what all `counts` windows have there."""
    strides, ones = eqn.params["window_strides"], [1] * len(counts)
    spacings, dilations = (eqn.params.get(name, ones) for name in ("base_dilation", "window_dilation"))
    pads = [(low, high, spacing - 1) for (low, high), spacing in zip(eqn.params["padding"], spacings)]
    if any(map(any, pads)):
        operand = lax.pad(operand, jnp.asarray(filling, operand.dtype), pads)
    for tap in np.ndindex(*eqn.params["window_dimensions"]):
        starts = np.multiply(tap, dilations)
        yield lax.slice(operand, starts.tolist(), (starts + np.subtract(counts, 1) * strides + 1).tolist(), strides)


def pool(shape: tuple[int, ...], size: int, stride: int, combine: Any = lax.max) -> Example:
    """For images whose features come last."""
    start = identity(f"reduce_{combine.__name__}", np.float32)
    windows = (1, size, size, 1), (1, stride, stride, 1)
    return Example(lambda x: lax.reduce_window(x, start, combine, *windows, "SAME"), [shape])
