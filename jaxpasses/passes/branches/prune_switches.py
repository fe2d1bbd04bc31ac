"""Resolve choices that an enclosing branch has already made.

    cond(p, lambda: where(p, a, b), f)   ->   cond(p, lambda: a, f)
    where(p, where(p, a, b), c)          ->   where(p, a, c)

Legal when the branch's condition implies the inner predicate or its negation, and the arm that goes
is not all that keeps a `pure_callback` running.
"""

from __future__ import annotations

import dataclasses

from jaxpasses import ir
from jaxpasses.context import Context
from jaxpasses.rewriting import Note, Pass, resolving


@dataclasses.dataclass(frozen=True)
class PruneSwitches(Pass):
    """Inside a branch, resolve every cond, switch and select that the branch has decided."""

    _prunes = True

    def _rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> tuple[ir.Jaxpr, list[Note]]:
        return resolving.resolve_choices(jaxpr, learn=True)
