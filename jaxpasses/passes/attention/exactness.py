"""Tests at run time that hidden positions weigh exactly zero."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.passes.attention.masks import Hiding

_LARGEST = float(np.finfo(np.float32).max)


def stands_out(hiding: Hiding, peak: Any) -> Any:
    """For each row, whether its largest score is a number far above the hidden ones."""
    peak = lax.convert_element_type(peak, jnp.float32)
    return lax.bitwise_and(lax.gt(peak, np.float32(max(hiding.floor, -_LARGEST))), lax.is_finite(peak))


def hides_exactly(hiding: Hiding, peak: Any, divisors: Iterable[Any]) -> Any:
    """Whether the positions that were left out would have weighed exactly zero, and not 0 / 0."""
    # Flags of one shape share one reduction, which on a GPU is a kernel.
    by_shape = {jnp.shape(peak): stands_out(hiding, peak)}
    for divisor in map(jnp.asarray, divisors):
        flags = lax.gt(lax.abs(divisor), np.zeros((), divisor.dtype))
        by_shape[flags.shape] = flags & by_shape[flags.shape] if flags.shape in by_shape else flags
    return functools.reduce(jnp.logical_and, map(_all, by_shape.values()))


def stays_hidden(hiding: Hiding, values: ir.Values) -> Any:
    """Whether what is added after a mask is too small to lift a hidden score. A NaN is not."""
    lift = jnp.float32(0)
    for addend in hiding.addends:
        lift += jnp.max(addend.factor * jnp.asarray(values.read(addend.operand), jnp.float32), initial=0)
    return lift < most_lift(hiding)


def most_lift(hiding: Hiding) -> float:
    return min(-hiding.floor / 2, _LARGEST)


def _all(flags: Any) -> Any:
    return lax.reduce_and(flags, tuple(range(flags.ndim)))
