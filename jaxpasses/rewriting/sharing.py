"""Compute each repeated pure value once."""

from __future__ import annotations

from collections.abc import Hashable

from jaxpasses import ir
from jaxpasses.analysis import effects, memo


def share_values(program: ir.Jaxpr, *, differentiable: bool) -> ir.Jaxpr:
    def share(jaxpr: ir.Jaxpr) -> ir.Jaxpr:
        repeats = memo.recall(jaxpr, (share_values, differentiable), lambda: _find_repeats(jaxpr, differentiable))
        if not repeats:
            return jaxpr
        builder = ir.Builder(jaxpr)
        for eqn in jaxpr.eqns:
            if eqn in repeats:
                builder.define(eqn.outvars, repeats[eqn].outvars, eqn)
            else:
                builder.keep(eqn)
        return builder.finish()

    return ir.rewrite_everywhere(program, share)


def _find_repeats(jaxpr: ir.Jaxpr, differentiable: bool) -> dict[ir.Eqn, ir.Eqn]:
    """For each equation that repeats an earlier one, the first."""
    first: dict[Hashable, ir.Eqn] = {}
    same: dict[Hashable, ir.Var] = {}
    repeats = {}
    for eqn in jaxpr.eqns:
        # A remat asks for its work to be repeated.
        if eqn.primitive.name == "remat2" or not effects.is_pure(eqn, differentiable=differentiable):
            continue
        operands = [same.get(key, key) for key in map(ir.atom_key, eqn.invars)]
        dropped = map(ir.is_dropped, eqn.outvars)
        earlier = first.setdefault((ir.operation_key(eqn), *operands, *dropped), eqn)
        if earlier is not eqn:
            repeats[eqn] = earlier
            same.update(zip(eqn.outvars, earlier.outvars))
    return repeats
