"""Put the code of some rewrites into a body."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import ALL_LANES
from jaxpasses.rewriting.offers import Hazard, Offer
from jaxpasses.targets.model import hoisting


def all_nodes(rewrite: Offer, graph: Graph) -> list[int]:
    return [node for part in (rewrite, *rewrite.companions) for node in _nodes(part, graph)]


def _nodes(rewrite: Offer, graph: Graph) -> tuple[int, ...]:
    assert rewrite.at is not None
    return (graph.order.node(rewrite.at),) if rewrite.replaces is None else tuple(rewrite.replaces)


def replace(graph: Graph, rewrites: Sequence[Offer]) -> tuple[ir.Jaxpr, Sequence[Offer]]:
    """The new body, and the rewrites that are in it. They must be disjoint; one that would make a cycle is left out."""
    while rewrites:
        parts = {_nodes(part, graph): part for rewrite in rewrites for part in (rewrite, *rewrite.companions)}
        awaited = {nodes[-1]: set(graph.order.producers(part.awaits)) for nodes, part in parts.items() if part.awaits}
        steps = graph.order.schedule(parts, awaited)
        broken = {node for nodes in parts.keys() - steps for node in nodes}.union(_too_early(steps, awaited))
        if not broken:
            return _rebuild(graph, steps, parts), rewrites
        rewrites = [rewrite for rewrite in rewrites if broken.isdisjoint(all_nodes(rewrite, graph))]
    return graph.jaxpr, []


def _too_early(steps: Sequence[tuple[int, ...]], awaited: dict[int, set[int]]) -> list[int]:
    places = {node: place for place, step in enumerate(steps) for node in step} if awaited else {}
    return [last for last, nodes in awaited.items() if any(places[node] >= places[last] for node in nodes)]


def _rebuild(graph: Graph, steps: Sequence[tuple[int, ...]], parts: dict[tuple[int, ...], Offer]) -> ir.Jaxpr:
    builder = ir.Builder(graph.jaxpr)
    has_branches = any(Hazard.BRANCHES in rewrite.hazards for rewrite in parts.values())
    constants = hoisting.large_constants(graph) if has_branches else set()
    for step in steps:
        if (rewrite := parts.get(step)) is None:
            builder.keep(graph.eqns[step[0]])
            continue
        at, old = rewrite.at, [graph.eqns[node] for node in step]
        assert at is not None
        outputs = at.outvars if rewrite.outputs is None else rewrite.outputs
        code, inputs = _code(rewrite, at, constants), list(rewrite.inputs)
        if Hazard.NO_DERIVATIVE in rewrite.hazards or not graph.differentiable:
            code = ir.lowered(code, at)
        if Hazard.NO_DERIVATIVE in rewrite.hazards and graph.differentiable:
            code, inputs = _differentiated_as(old, outputs, code, inputs, at)
        builder.emit(outputs, inputs, code, at)
        builder.set_aside(old)
    return builder.finish()


def _code(rewrite: Offer, at: ir.Eqn, constants: set[ir.Var]) -> ir.Jaxpr:
    fun = rewrite.fun
    if isinstance(fun, ir.Jaxpr):
        return fun
    # Behind a barrier, XLA does not copy a constant into each branch.
    hidden = constants if Hazard.BRANCHES in rewrite.hazards else ()

    def run(*args: Any) -> list[Any]:
        is_hidden = [isinstance(atom, ir.Var) and atom in hidden for atom in rewrite.inputs]
        operands = [jax.lax.optimization_barrier(x) if hide else x for x, hide in zip(args, is_hidden)]
        return jax.tree.leaves(fun(*operands))

    return ir.trace_at(at, run, rewrite.inputs)


def _differentiated_as(
    old: Sequence[ir.Eqn], outputs: Sequence[ir.Var], code: ir.Jaxpr, inputs: Sequence[ir.Atom], at: ir.Eqn
) -> tuple[ir.Jaxpr, list[ir.Atom]]:
    """Code that runs as `code` and has the derivative of the equations that it replaces, and its inputs."""
    reads = ir.free_variables(old, inputs)

    def original(*args: Any) -> list[Any]:
        values = ir.Values(zip(reads, args))
        with ALL_LANES.scope():
            values.replay(old)
        return values.read_all(outputs)

    def fast(*args: Any) -> list[Any]:
        return ir.evaluate(code, ir.Values(zip(reads, args)).read_all(inputs))

    with at.ctx.manager:
        return ir.differentiated_as(ir.trace_at(at, original, reads), ir.trace_at(at, fast, reads)), list(reads)
