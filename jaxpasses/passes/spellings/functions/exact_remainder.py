"""The remainder of floats without `fmod`, with the same bits.

The divisor is split into two halves of its bits. A quotient of as few bits times either half is exact, and so is what
subtracting them leaves. Two such steps serve all quotients that a float can count.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import OWN_TEST
from jaxpasses.emit import doubts
from jaxpasses.passes.spellings.spelling import Example, spelling
from jaxpasses.rewriting.answers import Rewrite

# Beyond this size of the divisor, or its reciprocal, a step could overflow or lose bits.
_LIMIT = 2.0**60
# For fewer, the test of their range takes as long as `fmod` does for a small quotient.
_LEAST_ELEMENTS = 8192


@spelling("rem", examples=[Example(lambda x: 100 * x % 7.3, [(100_000,)]), Example(jnp.fmod, [(100_000,), (1,)])])
def exact_remainder(eqn: ir.Eqn, graph: Graph) -> Rewrite | None:
    if not ir.has_dtype(eqn.outvars[0], jnp.float32, jnp.float64) or ir.size(eqn.outvars[0]) < _LEAST_ELEMENTS:
        return None
    return Rewrite(_remainder, eqn.invars, "this remainder is taken without a call to fmod")


def _remainder(x: Any, y: Any) -> Any:
    unit = 2.0 ** ((jnp.finfo(x.dtype).nmant + 1) // 2 - 1)
    divisor = abs(y)
    with OWN_TEST.scope():
        is_in_range = (abs(x) < unit * unit * divisor) | ~jnp.isfinite(x)
        is_served = is_in_range & (divisor > 1 / _LIMIT) & (divisor < _LIMIT)

    def in_two_steps() -> Any:
        rest = _reduced(_reduced(abs(x), unit * divisor), divisor)
        return jnp.where(abs(x) < divisor, x, jnp.where(x < 0, -rest, rest))

    return doubts.either(doubts.all_of(is_served), in_two_steps, lambda: lax.rem(x, y))


def _reduced(x: Any, y: Any) -> Any:
    info = jnp.finfo(x.dtype)
    high = lax.reduce_precision(y, info.nexp, (info.nmant + 1) // 2 - 1)
    # The nearest quotient leaves at most the divisor's size, on either side of zero.
    quotient = lax.round(x / y, lax.RoundingMethod.TO_NEAREST_EVEN)
    rest = (x - quotient * high) - quotient * (y - high)
    return jnp.where(rest < 0, rest + y, rest)
