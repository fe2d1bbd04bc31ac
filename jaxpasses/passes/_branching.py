"""Turn planned regions into `lax.cond` and `lax.switch`. Shared by `FunctionalizeConds` and `MergeConds`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.choices import Choice
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.regions import Plan, Region, expansion

# A chain of choices on many flags would otherwise nest as deep as it is long.
MAX_DEPTH = 16


def hoisted_nodes(graph: DependenceGraph, scope: ir.Scope) -> set[int]:
    """The work that XLA moves out of a loop. Inside a branch it would run on every iteration."""
    if scope.invariant is None:
        return set()
    invariant = graph.loop_invariant(scope.invariant)
    return {node for node in invariant if graph.eqns[node].primitive.name not in families.VIEWS}


def replace_groups(
    jaxpr: ir.Jaxpr, graph: DependenceGraph, emitters: Mapping[tuple[int, ...], Callable[[ir.Builder], None]]
) -> ir.Jaxpr:
    """Let each emitter stand in for its sorted group of nodes. A group that would make a cycle stays as it is."""
    steps = graph.schedule(emitters) if emitters else []
    if emitters.keys().isdisjoint(steps):
        return jaxpr
    builder = ir.Builder(jaxpr)
    for step in steps:
        if step in emitters:
            emitters[step](builder)
            builder.set_aside(graph.eqns[node] for node in step)
        else:
            builder.keep(graph.eqns[step[0]])
    return builder.finish()


def carry_out(jaxpr: ir.Jaxpr, graph: DependenceGraph, plans: Sequence[Plan]) -> tuple[ir.Jaxpr, list[Plan]]:
    """Replace each region of some disjoint plans with a branch. Also returns the plans that made no cycle."""
    while plans:
        regions = {tuple(region.nodes): region for plan in plans for region in plan.regions}
        broken = regions.keys() - graph.schedule(regions)
        if not broken:
            emitters = {nodes: functools.partial(_emit, region) for nodes, region in regions.items()}
            return replace_groups(jaxpr, graph, emitters), list(plans)
        plans = [plan for plan in plans if broken.isdisjoint(tuple(region.nodes) for region in plan.regions)]
    return jaxpr, []


def _emit(region: Region, builder: ir.Builder) -> None:
    graph, first = region.graph, region.choices[0]
    choices = {choice.eqn: choice for choice in region.choices}
    repeated = {node for var in ir.free_variables(region.eqns()) for node in expansion(var, graph)}
    nodes = sorted(repeated.union(region.nodes))
    inputs = [first.selector, *ir.free_variables([graph.eqns[node] for node in nodes])]
    always = sorted([*region.shared, *(choice.node for choice in region.choices)])
    outputs = [var for node in always for var in graph.eqns[node].outvars if not ir.is_dropped(var)]
    outputs += region.residuals

    def run_case(case: int, outer: ir.Values) -> list[Any]:
        def decided(var: ir.Var) -> Any:
            value = first.value_of(var, case)
            return None if value is None else ir.full_like(var, value)

        def rule(eqn: ir.Eqn) -> list[Any] | None:
            if eqn in choices:
                return _take_arm(choices[eqn], case, values)
            constant = decided(eqn.outvars[0]) if len(eqn.outvars) == 1 else None
            return None if constant is None else [constant]

        values = outer.fork()
        values.update({var: constant for var in inputs if (constant := decided(var)) is not None})
        values.replay((graph.eqns[node] for node in nodes if case in region.cases.get(node, [case])), rule)
        return [values[var] if var in values else ir.full_like(var, 0) for var in outputs]

    def branch(values: ir.Values) -> list[Any]:
        return switch_on(first, values, [functools.partial(run_case, k, values) for k in range(region.case_count)])

    builder.emit(outputs, inputs, branch, first.eqn)


def switch_on(choice: Choice, values: ir.Values, cases: Sequence[Any]) -> list[Any]:
    """Run the one of `cases` that the predicate of `choice` picks."""
    selector = jnp.asarray(values.read(choice.selector))
    selector = selector[(0,) * selector.ndim]
    if len(cases) > 2:
        return lax.switch(case_number(selector, len(cases)), cases)
    if_zero, if_one = cases[::-1] if choice.value_of(choice.selector, 1) == 0 else cases
    return lax.cond(selector if selector.dtype == jnp.bool_ else selector > 0, if_one, if_zero)


def case_number(which: Any, count: int) -> Any:
    """The case that a select takes, as an int32. It is clamped first, since converting could wrap it around."""
    if jnp.issubdtype(which.dtype, jnp.integer):
        which = jnp.clip(which, 0, min(count - 1, jnp.iinfo(which.dtype).max))
    return jnp.clip(which.astype(jnp.int32), 0, count - 1)


def _take_arm(choice: Choice, case: int, values: ir.Values) -> list[Any]:
    """The results of a choice in one case."""
    eqn, arm = choice.eqn, choice.arms[case]
    if choice.kind == "gate":
        results = ir.bind(eqn, values.read_all(eqn.invars)) if arm else [ir.full_like(var, 0) for var in eqn.outvars]
    elif choice.kind == "select":
        results = [values.read(eqn.invars[1 + arm])]
    else:
        branch = eqn.params["branches"][arm]
        # What only other branches read may not have been computed.
        operands = [atom.val if isinstance(atom, ir.Literal) else values.get(atom) for atom in eqn.invars[1:]]
        inner = ir.Values.entering(branch, operands)
        inner.replay(branch.eqns)
        results = inner.read_all(branch.outvars)
    return [ir.with_weak_type(result, ir.aval(var).weak_type) for result, var in zip(results, eqn.outvars)]
