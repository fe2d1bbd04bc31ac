"""Put a program in the form that the other passes read best.

    jit(g)(x) + g(x) + cond(True, f, h)   ->   y = g(x); y + y + f()

Inlines plain inner jits, resolves constant predicates, shares repeated pure values and drops dead
code. XLA does all of this too, so by itself it gains nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from jaxpasses import ir
from jaxpasses.analysis import effects
from jaxpasses.context import Context
from jaxpasses.passes._resolve import callback_at_risk, resolve_choices


@dataclasses.dataclass(frozen=True)
class Simplify:
    """Inline plain jits, resolve constant predicates, share repeated values and drop dead code."""

    def __call__(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        with ir.standard_settings(jaxpr):
            return self._run(jaxpr, context)

    def _run(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        context, reported = dataclasses.replace(context, pass_name=type(self).__name__), len(context.remarks)
        flat = ir.flatten(jaxpr, differentiable=context.differentiable)
        resolved = resolve_choices(flat, context, learn=False)
        if resolved is not flat and callback_at_risk(resolved):
            resolved = flat
            del context.remarks[reported:]
        shared = ir.rewrite_everywhere(resolved, lambda body, _: _share_values(body, context))
        return flat if shared is flat else ir.drop_dead_code(shared)


def _share_values(jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
    builder = ir.Builder(jaxpr)
    first: dict[Hashable, ir.Eqn] = {}
    for eqn in jaxpr.eqns:
        earlier = eqn
        if effects.is_pure(eqn, differentiable=context.differentiable) and not _is_barrier(eqn):
            operands = [ir.atom_key(builder.current(atom)) for atom in eqn.invars]
            dropped = [ir.is_dropped(var) for var in eqn.outvars]
            earlier = first.setdefault((ir.operation_key(eqn), *operands, *dropped), eqn)
        if earlier is eqn:
            builder.keep(eqn)
        else:
            builder.define(eqn.outvars, earlier.outvars, eqn)
    return builder.finish()


def _is_barrier(eqn: ir.Eqn) -> bool:
    """A remat asks for its work to be repeated."""
    return eqn.primitive.name == "remat2"
