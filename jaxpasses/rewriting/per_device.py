"""Under explicit sharding, try a pass on each device's own shards, where it can add no communication."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.analysis.shards import Shards, explicit_mesh
from jaxpasses.analysis.watching import watched
from jaxpasses.context import Context
from jaxpasses.emit import on_shards
from jaxpasses.rewriting.driver import Driver
from jaxpasses.rewriting.offers import Offer
from jaxpasses.rewriting.rules import Rule, Site
from jaxpasses.targets.model.compiling import size_of


def per_device(rules: Sequence[Rule], context: Context) -> Rule:
    """Puts a `shard_map` around each run of equations that needs no other device, if `rules` then change it."""
    primitives = {name for rule in rules for name in rule.primitives or ()}

    def propose(site: Site) -> Iterator[Offer]:
        graph = site.graph
        if (mesh := explicit_mesh(graph.jaxpr)) is None:
            return
        shards = Shards(mesh, graph.axes)
        in_loop = graph.scope.in_callers_loop or graph.scope.invariant is not None
        for is_local, run in itertools.groupby(graph.eqns, shards.needs_no_other_device):
            eqns = list(run)
            if not is_local or not any(_holds(eqn, primitives) for eqn in eqns):
                continue
            nodes = list(map(graph.order.node, eqns))
            inputs, outputs = ir.free_variables(eqns), graph.order.escaping(nodes)
            if not outputs:
                continue
            code = _on_shards(shards, mesh, eqns, inputs, outputs)
            code = ir.flatten(code, differentiable=False)
            # The new driver cannot see who reads these results.
            is_watched = any(var in watched(graph) for var in outputs)
            own = dataclasses.replace(context, strict=context.strict or is_watched, _in_callers_loop=in_loop)
            driver = Driver(code, own, site.target)
            if (rewritten := driver.run(rules, object())) is not code:
                growth = max(size_of(rewritten) - size_of(code), 0)
                yield Offer(
                    rewritten, inputs, at=eqns[-1], replaces=nodes, outputs=outputs, growth=growth, notes=driver.notes
                )

    return Rule(None, propose, enters=lambda eqn: eqn.primitive.name != "shard_map")


def _holds(eqn: ir.Eqn, primitives: set[str]) -> bool:
    within = (name for body in ir.bodies(eqn) for name in ir.primitives_within(body.jaxpr))
    return not primitives.isdisjoint([eqn.primitive.name, *within])


def _on_shards(
    shards: Shards, mesh: Any, eqns: Sequence[ir.Eqn], inputs: Sequence[ir.Var], outputs: Sequence[ir.Var]
) -> ir.Jaxpr:
    def run(*own: Any) -> tuple[Any, ...]:
        values = ir.Values(zip(inputs, own))
        on_shards.replay(shards, eqns, values)
        return tuple(values.read_all(outputs))

    in_specs, out_specs = (tuple(ir.aval(var).sharding.spec for var in side) for side in (inputs, outputs))
    # The types have already shown which results are the same on all devices.
    mapped = jax.shard_map(run, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return ir.trace_at(eqns[-1], mapped, inputs)
