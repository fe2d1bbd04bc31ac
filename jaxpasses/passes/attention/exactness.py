"""Tests at run time that hidden positions weigh exactly zero."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.marks import OWN_TEST
from jaxpasses.passes.attention.hiding import Hiding

_LARGEST = float(np.finfo(np.float32).max)


@OWN_TEST.scope()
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
    """Whether the addends are too small to lift a hidden score. A NaN is not."""

    def read(atom: ir.Atom) -> Any:
        return jnp.asarray(values.read(atom), jnp.float32)

    lift = jnp.float32(0)
    for addend in hiding.addends:
        if addend.partner is None:
            lift += jnp.max(addend.factor * read(addend.operand), initial=0)
        else:
            lift += addend.factor * jnp.abs(read(addend.operand)).max() * jnp.abs(read(addend.partner)).max()
    return lift < most_lift(hiding)


def most_lift(hiding: Hiding) -> float:
    return min(-hiding.floor / 2, _LARGEST)


def _all(flags: Any) -> Any:
    return lax.reduce_and(flags, tuple(range(flags.ndim)))
