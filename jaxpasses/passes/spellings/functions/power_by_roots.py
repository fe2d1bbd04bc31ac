"""A small constant power, by products and one square root."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite

# Each product adds half a rounding.
_LARGEST = 4.5
_EXAMPLES = [Example(lambda x, power=power: x**power, [(100_000,)]) for power in (-1.5, 2.5, -2.0)]


@spelling("pow", examples=_EXAMPLES)
def power_by_roots(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    base, power = eqn.invars[0], graph.constant(eqn.invars[1])
    if power is None or not 0 < abs(power) <= _LARGEST or power % 0.5 or ir.shape(base) != ir.shape(eqn.outvars[0]):
        return None
    if not ir.has_dtype(base, jnp.float32, jnp.float64):
        return None
    whole = int(abs(power))

    def build(x: Any) -> Any:
        # The reciprocal comes first, so that no product overflows unless the result does.
        if whole == abs(power):
            return (x if power > 0 else 1 / x) ** whole
        # A power of -0 and of -inf is positive, and their roots are not.
        x = jnp.where((x == 0) | (x == -np.inf), abs(x), x)
        return jnp.sqrt(x) * x**whole if power > 0 else lax.rsqrt(x) / x**whole

    return Rewrite(build, [base], f"this power of {power:g} is written with products and a root")
