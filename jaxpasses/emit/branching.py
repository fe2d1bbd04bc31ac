"""Branch on the predicate of a choice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.choices import Choice


def switch_on(choice: Choice, values: ir.Values, cases: Sequence[Any], first: int = 0) -> list[Any]:
    """Run the one of `cases` that the predicate of `choice` picks. The case `first` becomes the first branch."""
    selector = jnp.asarray(values.read(choice.selector))
    if selector.ndim:
        selector = selector[(0,) * selector.ndim]
    ordered = [*cases[first:], *cases[:first]]
    if len(cases) > 2:
        case = case_number(selector, len(cases))
        return lax.switch((case + (len(cases) - first)) % len(cases) if first else case, ordered)
    is_set = selector if selector.dtype == jnp.bool_ else selector > 0
    is_negated = choice.value_of(choice.selector, 1) == 0
    is_set_in_first = (first == 1) != is_negated
    return lax.cond(lax.bitwise_not(is_set) if is_set_in_first else is_set, ordered[1], ordered[0])


def written_anew(value: Any) -> Any:
    """The same floats, as a result that XLA computes into a buffer of its own. It would drop a plain copy."""
    if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return value
    widest = jnp.finfo(jnp.float64)
    return lax.reduce_precision(value, widest.nexp, widest.nmant)


def case_number(which: Any, count: int) -> Any:
    """The case that a select takes, as an int32. It is clamped first, since converting could wrap it around."""
    if jnp.issubdtype(which.dtype, jnp.integer):
        which = jnp.clip(which, 0, min(count - 1, jnp.iinfo(which.dtype).max))
    return jnp.clip(which.astype(jnp.int32), 0, count - 1)


def branch_number(index: Any, count: int) -> Any:
    """The branch that a cond takes. Unlike `lax.switch`, it sends a negative index to its last."""
    return jnp.where(index < 0, count - 1, case_number(jnp.asarray(index), count))
