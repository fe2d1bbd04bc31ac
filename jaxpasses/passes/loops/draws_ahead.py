"""Draw a loop's random numbers before it, for all trips at once. A part of `HoistInvariants`.

    scan(key, x: key, sub = split(key); move(x, normal(sub)))   ->   scan(x, z: move(x, z)) over vmap(normal)(subs)

A few numbers on each trip are not vectorized. Legal when the keys depend on nothing that the loop computes from them.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.axes.rules import may_be_batched
from jaxpasses.analysis.copies import has_plain_arrays
from jaxpasses.analysis.graph import Graph
from jaxpasses.rewriting import Hazard, Offer, Site
from jaxpasses.targets.prices import loops


class _Draws(NamedTuple):
    """The parts of a body.

    Attributes:
        keys: The carries that only follow from each other.
        chain, drawing, rest: The work that advances them, the work that draws from them, and all other.
        drawn: What the rest reads of the first two.
    """

    keys: list[ir.Carry]
    chain: list[ir.Eqn]
    drawing: list[ir.Eqn]
    rest: list[ir.Eqn]
    drawn: list[ir.Var]


def draw_ahead(eqn: ir.Eqn, site: Site) -> Offer | None:
    loop = ir.Loop(eqn)
    if "random_bits" not in ir.nodes_by_primitive(loop.body.jaxpr) or not has_plain_arrays(eqn):
        return None
    if (draws := _find(loop, site.graph.enter(ir.bodies(eqn)[0]))) is None:
        return None
    price = functools.partial(loops.drawing_ahead, loop, draws.drawing, draws.drawn)
    if site.rule.min_gain and site.share_of_program(price(site.target).net) < loops.LEAST_SHARE_TO_DRAW_AHEAD:
        return None
    remark = f"the random numbers of all {loop.length} trips are drawn before this loop"
    growth = loops.CODE_TO_DRAW_AHEAD * sum(
        one.primitive.name in families.RANDOM for one in draws.drawing + draws.chain
    )
    build = functools.partial(_ahead, loop, draws)
    return Offer(build, eqn.invars, remark, price=price, hazards=Hazard.INDEXES, growth=growth)


def _find(loop: ir.Loop, body: Graph) -> _Draws | None:
    """Keys may also come one for each trip."""
    order, fixed = body.order, [*(body.scope.invariant or ()), *loop.body.constvars]
    keys = [carry for carry in loop.carries if _holds_keys(carry.old)]
    given = [*(carry.old for carry in keys), *filter(_holds_keys, loop.slices)]
    constant = order.loop_invariant(fixed)
    early = order.loop_invariant([*fixed, *given]) - constant
    chain = order.ancestors(order.producers(carry.new for carry in keys))
    drawing = sorted(early - chain)
    if not chain <= early | constant or any(carry.new not in order.node_of for carry in keys):
        return None
    eqns = [body.eqns[node] for node in drawing]
    if not any(one.primitive.name == "random_bits" for one in eqns) or not all(map(may_be_batched, eqns)):
        return None
    rest = [one for node, one in enumerate(body.eqns) if node not in early]
    results = [*(carry.new for carry in loop.carries if carry not in keys), *loop.rows]
    made = {*(carry.old for carry in keys), *(var for node in early for var in body.eqns[node].outvars)}
    drawn = [var for var in ir.free_variables(rest, results) if var in made]
    with_constants = sorted(constant.intersection(order.ancestors(drawing)).union(drawing))
    advancing, eqns = ([body.eqns[node] for node in nodes] for nodes in (sorted(chain), with_constants))
    return _Draws(keys, advancing, eqns, rest, drawn)


def _holds_keys(var: ir.Var) -> bool:
    return ir.has_dtype(var, jax.dtypes.prng_key) or (ir.has_dtype(var, jnp.uint32) and ir.shape(var)[-1:] == (2,))


def _ahead(loop: ir.Loop, draws: _Draws, *operands: Any) -> list[Any]:
    _, constants, start, stacked = loop.split(operands)
    fixed = ir.Values({**ir.constants(loop.body), **dict(zip(loop.body.invars, constants))})
    others = [carry for carry in loop.carries if carry not in draws.keys]
    links = [var for var in ir.free_variables(draws.drawing, draws.drawn) if var not in fixed]

    def run(eqns: Sequence[ir.Eqn], variables: Sequence[ir.Var], values: Sequence[Any]) -> ir.Values:
        known = ir.Values({**fixed, **dict(zip(variables, values, strict=True))})
        known.replay(eqns)
        return known

    def advance(keys: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        known = run(draws.chain, [*(carry.old for carry in draws.keys), *loop.slices], [*keys, *slices])
        return known.read_all(carry.new for carry in draws.keys), known.read_all(links)

    def step(state: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        known = run(draws.rest, [*(carry.old for carry in others), *loop.slices, *draws.drawn], [*state, *slices])
        return known.read_all(carry.new for carry in others), known.read_all(loop.rows)

    keys, linked = loop.rebuild(advance, [start[carry.number] for carry in draws.keys], stacked)
    drawn = jax.vmap(lambda own: run(draws.drawing, links, own).read_all(draws.drawn))(linked)
    state, rows = loop.rebuild(step, [start[carry.number] for carry in others], [*stacked, *drawn])
    ends = dict(zip((carry.number for carry in (*draws.keys, *others)), (*keys, *state)))
    return [*(ends[carry.number] for carry in loop.carries), *rows]
