"""Turn planned regions into `lax.cond` and `lax.switch`. Shared by `FunctionalizeConds` and `MergeConds`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.choices import Choice
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.regions import Region, expansion


def hoisted_nodes(graph: DependenceGraph, scope: ir.Scope) -> set[int]:
    """The work that XLA moves out of a loop. Inside a branch it would run on every iteration."""
    if scope.invariant is None:
        return set()
    invariant = graph.loop_invariant(scope.invariant)
    return {node for node in invariant if graph.eqns[node].primitive.name not in families.VIEWS}


def may_strand_a_collective(eqn: ir.Eqn) -> bool:
    """In a partly manual shard_map, XLA adds collectives of its own, which every device must reach."""
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    return bool(mesh.manual_axes) and any(mesh.shape[a] > 1 for a in mesh.axis_names if a not in mesh.manual_axes)


def branch_regions(
    jaxpr: ir.Jaxpr, graph: DependenceGraph, regions: Sequence[Region]
) -> tuple[ir.Jaxpr, list[Region]]:
    """Replace each of some disjoint regions with one branch. Also returns those that were not in a cycle."""
    if not regions:
        return jaxpr, []
    by_nodes = {tuple(region.nodes): region for region in regions}
    builder, made = ir.Builder(jaxpr), []
    for step in graph.schedule(by_nodes):
        if step in by_nodes:
            _emit(builder, by_nodes[step])
            made.append(by_nodes[step])
        else:
            builder.keep(graph.eqns[step[0]])
    return builder.finish(), made


def _emit(builder: ir.Builder, region: Region) -> None:
    graph, first = region.graph, region.choices[0]
    choices = {choice.eqn: choice for choice in region.choices}
    repeated = sorted({n for var in ir.free_variables(region.eqns()) for n in expansion(var, graph)})
    prologue = [graph.eqns[node] for node in repeated if node not in region.cases]
    always = sorted([*region.shared, *(choice.node for choice in region.choices)])
    outputs = [var for node in always for var in graph.eqns[node].outvars if not ir.is_dropped(var)]

    def run_case(case: int, outer: ir.Values) -> list[Any]:
        values = outer.fork()
        eqns = sorted([*prologue, *region.eqns(case)], key=order.__getitem__)
        values.replay(eqns, lambda eqn: take_arm(choices[eqn], case, values) if eqn in choices else None)
        return values.read_all(outputs)

    def branch(values: ir.Values) -> list[Any]:
        arms = [functools.partial(run_case, case, values) for case in range(region.case_count)]
        return switch_on(first, values, arms)

    order = {graph.eqns[node]: node for node in (*repeated, *region.nodes)}
    builder.emit(outputs, [first.selector, *ir.free_variables([*prologue, *region.eqns()])], branch, first.eqn)


def switch_on(choice: Choice, values: ir.Values, cases: Sequence[Any]) -> list[Any]:
    """Run the one of `cases` that the predicate of `choice` picks."""
    selector = jnp.asarray(values.read(choice.selector))
    selector = selector[(0,) * selector.ndim]
    if len(cases) > 2:
        return lax.switch(selector.astype(jnp.int32), cases)
    if_zero, if_one = cases[::-1] if choice.inverted else cases
    return lax.cond(selector if selector.dtype == jnp.bool_ else selector > 0, if_one, if_zero)


def take_arm(choice: Choice, case: int, values: ir.Values) -> list[Any] | None:
    """The results of a choice in one case. None asks for the equation as it stands."""
    eqn, arm = choice.eqn, choice.arms[case]
    if choice.kind == "gate":
        return None if arm else [ir.zeros_like(eqn.outvars[0])]
    if choice.kind == "select":
        results = [values.read(eqn.invars[1 + arm])]
    else:
        branch = eqn.params["branches"][arm]
        inner = ir.Values(ir.constants(branch))
        for var, atom in zip(branch.invars, eqn.invars[1:]):
            if isinstance(atom, ir.Literal) or atom in values:
                inner[var] = values.read(atom)
        inner.replay(branch.eqns)
        results = inner.read_all(branch.outvars)
    return [ir.with_weak_type(result, ir.aval(var).weak_type) for result, var in zip(results, eqn.outvars)]
