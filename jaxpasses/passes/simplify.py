"""Put a program in the form that the other passes read best.

    jit(g)(x) + g(x) + cond(True, f, h)   ->   y = g(x); y + y + f()

Inlines plain inner jits, resolves constant predicates, shares repeated pure values and drops dead
code. XLA does all of this too, so by itself it gains nothing.
"""

from __future__ import annotations

import dataclasses

from jaxpasses import ir
from jaxpasses.context import Context
from jaxpasses.rewriting import Note, Pass, resolving, sharing


@dataclasses.dataclass(frozen=True)
class Simplify(Pass):
    """Inline plain jits, resolve constant predicates, share repeated values and drop dead code."""

    _prunes = True
    _keeps_flat_form = True

    def _rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> tuple[ir.Jaxpr, list[Note]]:
        resolved, notes = resolving.resolve_choices(jaxpr, learn=False)
        if resolved is not jaxpr and super()._lost_callback(jaxpr, resolved):
            resolved, notes = jaxpr, []
        return sharing.share_values(resolved, differentiable=context.differentiable), notes

    def _lost_callback(self, before: ir.Jaxpr, after: ir.Jaxpr) -> None:
        """Sharing values loses none, and need not be undone with the rest."""
