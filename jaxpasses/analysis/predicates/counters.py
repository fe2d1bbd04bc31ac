"""The values that a loop's counters take."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.predicates import ranges
from jaxpasses.analysis.predicates.facts import Facts
from jaxpasses.analysis.predicates.ranges import Range

if TYPE_CHECKING:
    from jaxpasses.analysis.predicates.reading import Terms


def steps(loop: ir.Loop) -> list[tuple[ir.Carry, int]]:
    """The integer carries that grow by a constant on every trip, with that constant."""
    makers = {var: eqn for eqn in loop.body.eqns if eqn.primitive.name in ("add", "sub") for var in eqn.outvars}
    found = []
    for carry in loop.carries:
        eqn = makers.get(carry.new) if isinstance(carry.new, ir.Var) else None
        if eqn is None or not ir.has_dtype(carry.old, jnp.integer):
            continue
        counter, step = eqn.invars
        if eqn.primitive.name == "add" and step is carry.old:
            counter, step = step, counter
        if counter is carry.old and isinstance(step, ir.Literal) and not ir.shape(step):
            found.append((carry, int(step.val) if eqn.primitive.name == "add" else -int(step.val)))
    return found


def unchanged(loop: ir.Loop, outer: Terms) -> dict[ir.Var, Range]:
    """The range of each carry that stays as it started, as a `fori_loop`'s limit does, in the body and the test."""
    kept = [carry for carry in loop.carries if carry.new is carry.old]
    return {var: outer.range_of(carry.start) for carry in kept for var in (carry.old, carry.tested) if var}


def ranges_in_body(loop: ir.Loop, outer: Terms) -> dict[ir.Var, Range]:
    """The range of each counter at the start of a trip, unless it may wrap around."""
    found = {}
    for carry, step in steps(loop):
        start, limits = outer[carry.start].range, ranges.range_of_dtype(ir.dtype(carry.old))
        span = _in_scan(loop, start, step) if loop.is_scan else _in_while(loop, carry, start, step, outer)
        if span and span.low <= span.high and span.within(limits.low, limits.high):
            found[carry.old] = span
    return found


def _in_scan(loop: ir.Loop, start: Range, step: int) -> Range | None:
    if not isinstance(loop.length, int) or loop.length < 1:
        return None
    travel = step * (loop.length - 1)
    return Range.integers(start.low + min(travel, 0), start.high + max(travel, 0))


def _in_while(loop: ir.Loop, carry: ir.Carry, start: Range, step: int, outer: Terms) -> Range | None:
    """The test bounds a counter on the side towards which it moves, and its start on the other."""
    test = ir.bodies(loop.eqn)[0]
    terms = outer.enter(test)
    assert carry.tested is not None
    passing = Facts().assuming(terms[test.jaxpr.outvars[0]], 1).range_of(terms[carry.tested])
    limits = ranges.range_of_dtype(ir.dtype(carry.old))
    last = passing.high if step > 0 else passing.low
    if last + step not in limits:
        return None
    if loop.lanes:  # The body also runs on lanes that have ended.
        return Range.integers(min(start.low, last + step), max(start.high, last + step))
    return Range.integers(start.low, last) if step > 0 else Range.integers(last, start.high)
