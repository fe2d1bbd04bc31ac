"""Pass one copy of an operand into a loop or a branch, and broadcast it inside. A part of `ShareOperands`.

    scan(lambda c: dot(c, w), consts=[w := broadcast(v)])   ->   scan(lambda c: dot(c, broadcast(v)), consts=[v])

Always legal. It is made if the bodies then share the operand, and so have no use for the broadcast.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.copies import Copies
from jaxpasses.analysis.graph import Graph
from jaxpasses.rewriting import Note, Site
from jaxpasses.targets.prices.lanes import WORTH_DOING_ONCE

# By an operand's position, the axis along which one copy of it will do.
SharedAxes = dict[int, int]


@dataclasses.dataclass(frozen=True)
class SharedBodies:
    axes: SharedAxes
    count: int
    bodies: Sequence[ir.Jaxpr]
    notes: Sequence[Note]


def share_in_bodies(eqn: ir.Eqn, copies: Copies, site: Site) -> SharedBodies | None:
    # Operands are tried together if they have as many copies, along the same one of their copied axes.
    groups: dict[tuple[int, int], SharedAxes] = collections.defaultdict(dict)
    for position, atom in enumerate(eqn.invars):
        whole_axes = [axis for axis, count in copies[atom].items() if count == ir.shape(atom)[axis]]
        for rank, axis in enumerate(whole_axes):
            groups[ir.shape(atom)[axis], rank][position] = axis
    for (count, _), axes in groups.items():
        if found := _with_one_copy(ir.bodies(eqn), axes, count, site):
            return found
    return None


def _with_one_copy(bodies: Sequence[ir.Body], axes: SharedAxes, count: int, site: Site) -> SharedBodies | None:
    """Narrow `axes` down to the operands that can be shared."""
    graphs = [site.graph.enter(body) for body in bodies]
    axes = {i: axis for i, axis in axes.items() if all(_may_gain(*pair, i, axis) for pair in zip(bodies, graphs))}
    while axes:
        shared, notes, has_changed = [], [], False
        stored: set[int] = set()
        for body in bodies:
            spread = _broadcasting_inside(body, axes)
            jaxpr, own_notes = (spread, []) if spread is body.jaxpr else site.trial(site.rule, spread)
            shared.append(jaxpr)
            notes += own_notes
            stored.update(body.sources[position] for position in _stored_broadcasts(jaxpr))
            has_changed |= jaxpr is not spread
        if stored.isdisjoint(axes):
            return SharedBodies(axes, count, shared, notes) if has_changed else None
        axes = {i: axis for i, axis in axes.items() if i not in stored}
    return None


def _inner_axis(body: ir.Body, operand: int, axis: int) -> int:
    """A scan's body lacks the leading axis of a stacked operand."""
    lacking = len(ir.shape(body.parent.invars[operand])) - len(ir.shape(body.readers[operand]))
    return axis - lacking


def _broadcasting_inside(body: ir.Body, axes: SharedAxes) -> ir.Jaxpr:
    """The body, taking a single copy along the given axis of each of some operands."""
    jaxpr = body.jaxpr
    inner = {body.readers[i]: _inner_axis(body, i, axis) for i, axis in axes.items() if i in body.readers}
    if not inner:
        return jaxpr

    def one_copy(var: ir.Var) -> Any:
        return ir.with_shape(var, [1 if axis == inner[var] else size for axis, size in enumerate(ir.shape(var))])

    def run(*args: Any) -> list[Any]:
        pairs = zip(jaxpr.invars, args)
        return ir.evaluate(jaxpr, [jnp.broadcast_to(x, ir.shape(var)) if var in inner else x for var, x in pairs])

    return ir.trace(run, [one_copy(var) if var in inner else var.aval for var in jaxpr.invars])


def _may_gain(body: ir.Body, graph: Graph, operand: int, axis: int) -> bool:
    """A quick test before the bodies are traced: does the operand go unused, or reach anything that could share it?"""
    if operand not in body.readers:
        return operand not in body.sources
    if _inner_axis(body, operand, axis) < 0:
        return False
    reached, seen = [body.readers[operand]], set()
    for var in reached:
        for eqn in graph.users(var):
            name = eqn.primitive.name
            if name in WORTH_DOING_ONCE or name == "gather" or ir.bodies(eqn):
                return True
            if name in families.FUSIBLE and eqn not in seen:
                reached += eqn.outvars
            seen.add(eqn)
    return not seen


def _stored_broadcasts(jaxpr: ir.Jaxpr) -> set[int]:
    """The inputs of which a broadcast, or a view of one, reaches something that XLA cannot fuse it into."""
    positions = {var: i for i, var in enumerate(jaxpr.invars)}
    origins: dict[ir.Var, set[int]] = {}
    stored: set[int] = set()
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        read = set().union(*(origins.get(var, ()) for var in ir.variables(eqn.invars)))
        if name == "broadcast_in_dim" and ir.size(eqn.outvars[0]) > ir.size(eqn.invars[0]):
            read.update(positions[var] for var in ir.variables(eqn.invars) if var in positions)
        if name not in families.FUSIBLE:
            stored |= read
        elif name in families.VIEWS and read:
            origins.update(dict.fromkeys(eqn.outvars, read))
    return stored
