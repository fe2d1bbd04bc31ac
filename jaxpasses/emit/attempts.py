"""Try code that is exact only on most data, and fall back on the original if it turns out not to be.

The original stands in a second branch of its own, so that it is compiled once however many attempts there are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir

# Whether the results are exact, and the results.
Outcome = tuple[Any, list[Any]]
Attempt = Callable[[], Outcome]


def attempt_if(flag: Any, attempt: Attempt, outputs: Sequence[ir.Var], tested: Sequence[ir.Atom]) -> Outcome:
    """Whether it is exact differs between devices wherever `tested` do."""
    return lax.cond(flag, attempt, lambda: _not_attempted(outputs, tested))


def attempt_one(
    number: Any, attempts: Sequence[Attempt], outputs: Sequence[ir.Var], tested: Sequence[ir.Atom]
) -> Outcome:
    """The number after the last attempts none."""
    return lax.switch(number, [*attempts, lambda: _not_attempted(outputs, tested)])


def or_else(outcome: Outcome, original: Callable[[], list[Any]]) -> list[Any]:
    is_exact, results = outcome
    return lax.cond(is_exact, lambda: results, original)


def _not_attempted(outputs: Sequence[ir.Var], tested: Sequence[ir.Atom]) -> Outcome:
    return ir.varying_like(jnp.array(False), tested), [ir.full_like(var, 0) for var in outputs]
