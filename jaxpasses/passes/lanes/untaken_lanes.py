"""Lanes that discard the result of a vmapped while loop never enter it.

    where(p, while(test, body, x), y)   ->   where(p, while(p & test, body, x), y)

As written, a lane that took the other branch keeps all lanes running, perhaps for ever.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import effects
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import TAKEN_LANES
from jaxpasses.analysis.views import Step
from jaxpasses.emit.branching import case_number
from jaxpasses.emit.parts import spread
from jaxpasses.rewriting import Miss, Offer, Proposal, Site

# A value, and where the loop's lane axes lie in it.
_Along = tuple[ir.Var, tuple[int | None, ...]]


class _Use(NamedTuple):
    """The loop's results are read where `flags`, which lie along its lane `axes`, pick this one of so many cases."""

    flags: ir.Atom
    axes: tuple[int, ...]
    case: int
    cases: int


def skip_untaken(eqn: ir.Eqn, site: Site) -> Proposal:
    graph, loop = site.graph, ir.Loop(eqn)
    node = graph.order.node(eqn)
    if not loop.lanes or TAKEN_LANES.is_on(eqn) or not graph.order.pure[node] or not ir.is_unsharded(eqn.outvars[0]):
        return None
    use = _only_use(loop, graph)
    if use is None or ir.varying_axes(use.flags) != ir.varying_axes(eqn.outvars[0]):
        return None
    if not graph.axes.keeps_lanes_apart(loop):
        return Miss("lanes that discard this loop's result still run it, since they may affect the others")
    # The flags may be computed after the loop, but not from it.
    later = sorted(other for other in graph.order.ancestors(graph.order.producers([use.flags])) if other >= node)
    if node in later or not all(graph.order.pure[other] for other in later):
        return None
    first, (test, body) = [graph.eqns[other] for other in later], (one.jaxpr for one in ir.bodies(eqn))

    def build(values: ir.Values) -> list[Any]:
        values.replay(first)
        flags = jnp.reshape(values.read(use.flags), [loop.lanes[axis] for axis in use.axes])
        taken = spread(case_number(flags, use.cases) == use.case, loop.lanes, use.axes)
        like = jax.typeof(taken)
        jaxprs = [
            ir.trace(lambda taken, *args: [taken & ir.evaluate(test, args)[0]], [like, *test.in_avals]),
            ir.trace(lambda _, *args: ir.evaluate(body, args), [like, *body.in_avals]),
        ]
        with TAKEN_LANES.scope():
            return ir.bind_with_leading(eqn, [taken], values.read_all(eqn.invars), jaxprs)

    reads = ir.free_variables(first, [use.flags, *eqn.invars])
    return Offer.replaying(build, reads, "lanes that discard this loop's result do not enter it")


def _only_use(loop: ir.Loop, graph: Graph) -> _Use | None:
    lanes = tuple(range(len(loop.lanes)))
    pending: list[_Along] = [(var, lanes) for var in loop.eqn.outvars]
    seen, uses = set(pending), set()
    while pending:
        var, axes = pending.pop()
        if var in graph.order.results:
            return None
        for reader in graph.users(var):
            if use := _selected_by(reader, var, axes, graph):
                uses.add(use)
                continue
            if (results := _follow(reader, var, axes, loop, graph)) is None:
                return None
            pending += [result for result in results if result not in seen]
            seen.update(results)
    return uses.pop() if len(uses) == 1 else None


def _selected_by(eqn: ir.Eqn, var: ir.Var, axes: tuple[int | None, ...], graph: Graph) -> _Use | None:
    if eqn.primitive.name != "select_n" or eqn.invars[0] is var or sum(atom is var for atom in eqn.invars) > 1:
        return None
    flags, cases = graph.view(eqn.invars[0], Step.SPREAD), len(eqn.invars) - 1
    if not isinstance(flags.source, ir.Var) or not flags.axes or not set(flags.axes) <= set(axes):
        return None
    case = eqn.invars.index(var) - 1
    return _Use(flags.source, tuple(map(axes.index, flags.axes)), 1 - case if flags.negated else case, cases)


def _follow(eqn: ir.Eqn, var: ir.Var, axes: tuple[int | None, ...], loop: ir.Loop, graph: Graph) -> list[_Along] | None:
    """Where the lanes lie in the results of an equation that keeps them apart."""
    # Another loop might never end on what a skipped lane holds.
    if effects.may_hang(eqn) or not graph.order.pure[graph.order.node(eqn)]:
        return None
    signature, found = graph.axes[eqn], []
    for atom, labels in zip(eqn.invars, signature.operands):
        if atom is var:
            own = [None if axis is None else labels[axis] for axis in axes]
            own = [
                name if name is not None and signature.blocks[name] == n else None for name, n in zip(own, loop.lanes)
            ]
            for result, names in zip(eqn.outvars, signature.results):
                places = [names.index(name) if name is not None and name in names else None for name in own]
                sizes = ir.shape(result)
                found.append(
                    (result, tuple(a if a is not None and sizes[a] == n else None for a, n in zip(places, loop.lanes)))
                )
    return found
