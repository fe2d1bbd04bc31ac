"""A value that is the same on every trip passes from one scan to another once, and not as a stack of copies.

JAX 0.12 differentiates a scan so: the forward loop stacks its invariant values, and the backward one reads them.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.rewriting import Offer, Proposal, Site
from jaxpasses.targets.prices import loops


def write_once(eqn: ir.Eqn, site: Site) -> Proposal:
    """A stack of invariant rows becomes a broadcast."""
    loop, (outer,) = ir.Loop(eqn), ir.bodies(eqn)
    stacks = eqn.outvars[len(loop.carries) :]
    passed_on = [i for i, stack in enumerate(stacks) if _is_only_scanned(stack, site.graph)]
    if not passed_on or not _repeats(loop):
        return None
    body = site.graph.enter(outer)
    invariant = [body.eqns[node] for node in sorted(body.order.loop_invariant([*outer.fixed, *loop.body.constvars]))]
    fixed = {*outer.fixed, *(var for one in invariant for var in one.outvars)}
    if not (same := [i for i in passed_on if isinstance(loop.rows[i], ir.Var) and loop.rows[i] in fixed]):
        return None
    rows = [loop.rows[i] for i in same]
    return Offer(
        functools.partial(_broadcasting, loop, invariant, same),
        eqn.invars,
        "what is the same on every trip is kept once, and not stacked",
        price=functools.partial(loops.not_stacking_copies, rows, loop.length),
    )


def read_once(eqn: ir.Eqn, site: Site) -> Proposal:
    """A stacked operand that is a broadcast of one row becomes a constant."""
    loop = ir.Loop(eqn)
    found = [_repeated_row(stack, site.graph) for stack in loop.split(eqn.invars).stacked]
    rows = {i: row for i, row in enumerate(found) if row is not None}
    if not rows or not _repeats(loop):
        return None
    first = len(eqn.invars) - len(found)
    return Offer(
        functools.partial(_closing_over, loop, rows),
        [rows.get(position - first, atom) for position, atom in enumerate(eqn.invars)],
        "an input that is the same on every trip is read as a constant",
        price=functools.partial(loops.not_stacking_copies, list(rows.values()), loop.length),
    )


def _repeats(loop: ir.Loop) -> bool:
    return isinstance(loop.length, int) and loop.length > 1 and all(map(ir.is_unsharded, loop.eqn.invars))


def _is_only_scanned(stack: ir.Var, graph: Graph) -> bool:
    users = graph.users(stack)
    return bool(users) and stack not in graph.order.results and all(one.primitive.name == "scan" for one in users)


def _repeated_row(stack: ir.Atom, graph: Graph) -> ir.Var | None:
    eqn = graph.producer(stack)
    if eqn is None or eqn.primitive.name != "broadcast_in_dim" or not isinstance(row := eqn.invars[0], ir.Var):
        return None
    is_whole_row = ir.shape(row) == ir.shape(stack)[1:] and 0 not in eqn.params["broadcast_dimensions"]
    return row if is_whole_row else None


def _broadcasting(loop: ir.Loop, invariant: Sequence[ir.Eqn], same: Sequence[int], *operands: Any) -> list[Any]:
    _, constants, start, stacked = loop.split(operands)
    fixed = ir.Values({**ir.constants(loop.body), **dict(zip(loop.body.invars, [*constants, *start]))})
    fixed.replay(invariant)

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], dict[int, Any]]:
        results = ir.evaluate(loop.body, [*constants, *carry, *slices])
        return results[: len(carry)], {i: row for i, row in enumerate(results[len(carry) :]) if i not in same}

    carry, stacks = loop.rebuild(step, start, stacked)
    stacks.update({i: lax.broadcast(fixed.read(loop.rows[i]), (loop.length,)) for i in same})
    return [*carry, *(stacks[i] for i in range(len(loop.rows)))]


def _closing_over(loop: ir.Loop, rows: Mapping[int, ir.Var], *operands: Any) -> list[Any]:
    _, constants, start, inputs = loop.split(operands)

    def step(carry: list[Any], slices: dict[int, Any]) -> tuple[list[Any], list[Any]]:
        results = ir.evaluate(loop.body, [*constants, *carry, *(slices.get(i, row) for i, row in enumerate(inputs))])
        return results[: len(carry)], results[len(carry) :]

    carry, stacks = loop.rebuild(step, start, {i: stack for i, stack in enumerate(inputs) if i not in rows})
    return [*carry, *stacks]
