"""The backward pass of a loop's invariant work runs once, on the sum of its cotangents.

    for x in xs: total += linear(f(x))   ->   total += linear(sum(f(x) for x in xs))

JAX moves invariant work out of the forward loop, and leaves its transpose in the backward one.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.demand.walk import Demand
from jaxpasses.analysis.graph import Graph
from jaxpasses.rewriting import Hazard, Offer, Proposal, Site
from jaxpasses.rewriting.wording import named
from jaxpasses.targets.prices import loops

# These are linear in all their operands together, and these in either one.
_ADDITIVE = families.REARRANGING | {"add", "add_any", "concatenate", "neg", "reduce_sum", "rev", "slice", "sub"}
_PRODUCTS = frozenset({"conv_general_dilated", "dot_general", "mul"})


def sum_first(eqn: ir.Eqn, site: Site) -> Proposal:
    loop, (outer,) = ir.Loop(eqn), ir.bodies(eqn)
    if "add_any" not in ir.nodes_by_primitive(loop.body.jaxpr) or not isinstance(loop.length, int) or loop.length < 2:
        return None
    body = site.graph.enter(outer)
    invariant = body.order.loop_invariant([*outer.fixed, *loop.body.constvars])
    fixed = {*outer.fixed, *loop.body.constvars, *(var for node in invariant for var in body.eqns[node].outvars)}
    totals = [carry for carry in loop.carries if _only_accumulates(carry, loop, body)]
    eqns = [body.eqns[node] for node in _linear_tail(totals, fixed, body)]
    timing = site.target.timing(loop.body)
    if not any(one.primitive.name in _PRODUCTS - {"mul"} for one in eqns):
        return None
    summed = [var for var in ir.free_variables(eqns) if var not in fixed and all(var is not c.old for c in totals)]
    before = [body.eqns[node] for node in sorted(invariant)]
    return Offer(
        functools.partial(_summing, loop, totals, before, eqns, summed),
        eqn.invars,
        f"{named(max(eqns, key=timing.seconds))} runs once after this loop, on the sum of its cotangents",
        price=lambda target: loops.summing_first(target.timing(loop.body).total(eqns), summed, loop.length, target),
        # Terms that are infinite with both signs may cancel otherwise.
        hazards=Hazard.DROPS_NAN,
    )


def _only_accumulates(carry: ir.Carry, loop: ir.Loop, body: Graph) -> bool:
    """Whether cotangents are added to a carry, and nothing in the loop reads it."""
    var = carry.old
    if not ir.has_dtype(var, jnp.float32, jnp.float64) or not ir.is_unsharded(var):
        return False
    while var not in body.order.results:
        users = body.users(var)
        if len(users) != 1 or users[0].primitive.name != "add_any" or users[0].invars.count(var) > 1:
            return False
        var = users[0].outvars[0]
    return var is carry.new and var is not carry.old and not body.users(var) and loop.body.outvars.count(var) == 1


def _linear_tail(totals: Sequence[ir.Carry], fixed: set[ir.Var], body: Graph) -> list[int]:
    """The nodes that are linear in what varies, and that serve only the totals."""
    demand, ends, nodes = Demand[None](body.order), {carry.new for carry in totals}, []
    for carry in totals:
        demand.ask(carry.new, None)
    for node in demand:
        eqn = body.eqns[node]
        varying = [isinstance(atom, ir.Var) and atom not in fixed for atom in eqn.invars]
        if (eqn.outvars[0] in ends or demand.is_private(node)) and _is_linear(eqn, varying):
            nodes.append(node)
            demand.take_in(node)
            for atom in eqn.invars:
                demand.ask(atom, None)
    # If a total's own sum could not be taken in, its old value would be needed.
    taken = set(ir.free_variables([body.eqns[node] for node in nodes]))
    return sorted(nodes) if all(carry.old in taken for carry in totals) else []


def _is_linear(eqn: ir.Eqn, varying: Sequence[bool]) -> bool:
    name = eqn.primitive.name
    if not any(varying) or any(ir.dtype(atom) != ir.dtype(eqn.outvars[0]) for atom in eqn.invars):
        return False
    if ir.has_algorithm(eqn):
        return False
    if name in _ADDITIVE:
        return all(varying)
    return sum(varying) == 1 and (name in _PRODUCTS or (name == "div" and varying[0]))


def _summing(
    loop: ir.Loop,
    totals: Sequence[ir.Carry],
    before: Sequence[ir.Eqn],
    eqns: Sequence[ir.Eqn],
    summed: Sequence[ir.Var],
    *operands: Any,
) -> list[Any]:
    _, constants, start, stacked = loop.split(operands)
    others = [carry for carry in loop.carries if carry not in totals]

    def step(state: tuple[dict[int, Any], list[Any]], slices: list[Any]) -> Any:
        carry, sums = state
        values = ir.Values.entering(loop.body, [*constants, *(carry.get(i, x) for i, x in enumerate(start)), *slices])
        values.replay(loop.body.eqns)
        sums = [total + values[var] for total, var in zip(sums, summed)]
        return ({one.number: values.read(one.new) for one in others}, sums), values.read_all(loop.rows)

    first = {one.number: start[one.number] for one in others}, [ir.full_like(var, 0) for var in summed]
    (carry, sums), rows = loop.rebuild(step, first, stacked)
    values = ir.Values({**ir.constants(loop.body), **dict(zip(loop.body.invars, [*constants, *start]))})
    values.replay(before)
    values.update(zip(summed, sums))
    values.replay(eqns)
    return [*(carry[one.number] if one in others else values.read(one.new) for one in loop.carries), *rows]
