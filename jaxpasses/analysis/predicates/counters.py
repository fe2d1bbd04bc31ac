"""The counters of a loop."""

from __future__ import annotations

import jax.numpy as jnp

from jaxpasses import ir


def steps(loop: ir.Loop) -> list[tuple[ir.Carry, int]]:
    """The integer carries that grow by a constant on every trip, with that constant."""
    makers = {var: eqn for eqn in loop.body.eqns if eqn.primitive.name in ("add", "sub") for var in eqn.outvars}
    found = []
    for carry in loop.carries:
        eqn = makers.get(carry.new) if isinstance(carry.new, ir.Var) else None
        if eqn is None or not ir.has_dtype(carry.old, jnp.integer):
            continue
        counter, step = eqn.invars
        if eqn.primitive.name == "add" and step is carry.old:
            counter, step = step, counter
        if counter is carry.old and isinstance(step, ir.Literal) and not ir.shape(step):
            found.append((carry, int(step.val) if eqn.primitive.name == "add" else -int(step.val)))
    return found
