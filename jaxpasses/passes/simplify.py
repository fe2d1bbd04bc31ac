"""Put a program in the form that the other passes read best.

    jit(g)(x) + g(x) + cond(True, f, h)   ->   y = g(x); y + y + f()

Inlines plain inner jits, resolves constant predicates, shares repeated pure values and drops dead
code. XLA does all of this too, so by itself it gains nothing.
"""

from __future__ import annotations

import dataclasses

from jaxpasses import ir
from jaxpasses.context import Context
from jaxpasses.rewriting import Note, Pass, guards, resolving, sharing


@dataclasses.dataclass(frozen=True)
class Simplify(Pass):
    """Inline plain jits, resolve constant predicates, share repeated values and drop dead code."""

    def _run(self, jaxpr: ir.Jaxpr, context: Context) -> tuple[ir.Jaxpr, list[Note]]:
        flat = ir.flatten(jaxpr, differentiable=context.differentiable)
        resolved, notes = resolving.resolve_choices(flat, learn=False)
        if resolved is not flat and guards.lost_callback(None, resolved):
            resolved, notes = flat, []
        shared = sharing.share_values(resolved, differentiable=context.differentiable)
        return ir.drop_dead_code(shared), notes
