"""Select the few elements that a write changes, and not the whole buffer.

    where(p, buffer.at[i].set(x), buffer)   ->   buffer.at[i].set(where(p, x, buffer[i]))

Legal for any mask and any indices: the mask and the old values are read where the write goes, so a write
that is dropped or repeated still is. A `while_loop` under `vmap` hides such selects until it is lowered,
and is first written out with them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import effects
from jaxpasses.analysis.families import WRITES
from jaxpasses.analysis.marks import ATTENTION_WINDOW
from jaxpasses.emit.branching import case_number
from jaxpasses.emit.masked_writes import masked_write
from jaxpasses.emit.parts import spread
from jaxpasses.passes.lanes.selected_writes import SelectedWrites, match_selected_writes
from jaxpasses.rewriting import Hazard, Miss, Offer, Pass, Proposal, Rule, Site
from jaxpasses.rewriting.wording import plural
from jaxpasses.targets import Target
from jaxpasses.targets.prices import buffers


@dataclasses.dataclass(frozen=True)
class NarrowSelects(Pass):
    """Turn a select between a buffer and that buffer with a small update into a selected update.

    Attributes:
        min_gain: Selecting the buffer must take this many times what selecting the update does.
    """

    min_gain: float = 1.0
    _runs_per_device = True

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")

    def _rules(self, target: Target) -> Sequence[Rule]:
        # A narrowed select is a write, which an outer select may narrow again.
        narrow = Rule.for_each({"select_n"}, _narrow, min_gain=self.min_gain, repeats=True, avoids=[ATTENTION_WINDOW])
        return [narrow, Rule.for_each({"while"}, functools.partial(_narrow_in_vmapped_while, narrow))]


def _narrow(select: ir.Eqn, site: Site) -> Proposal:
    graph, (result,) = site.graph, select.outvars
    found = match_selected_writes(select, graph)
    if found is None or not site.pays(buffers.narrowing(result, found.writes, graph.jaxpr, site.target)):
        return None
    for written in (write.outvars[0] for write in found.writes):
        if written in graph.order.results or len(graph.users(written)) > 1:
            return Miss("the written buffer is also used unselected, so it is copied and selected whole")
    inputs = [found.flags.source, found.buffer.var, *(atom for write in found.writes for atom in write.invars[1:])]
    count = sum(ir.size(ir.slices_of(write)) for write in found.writes)
    remark = f"selects the {plural(count, 'element')} written, not all {ir.size(result)}"
    return Offer.replaying(functools.partial(_narrowed, found), inputs, remark, hazards=Hazard.INDEXES)


def _narrowed(found: SelectedWrites, values: ir.Values) -> list[Any]:
    flags, buffer = found.flags, lax.transpose(values[found.buffer.var], found.buffer.order)
    which = case_number(jnp.reshape(values.read(flags.source), flags.shape), len(found.chains))
    if flags.negated:
        which = 1 - which
    for case, chain in enumerate(found.chains):
        for write, order in chain:
            operands = [lax.transpose(buffer, np.argsort(order)), *values.read_all(write.invars[1:])]
            with ir.located_at(write):
                buffer = masked_write(write, operands, which == case, [order[axis] for axis in flags.axes])
            buffer = lax.transpose(buffer, order)
    return [buffer]


def _narrow_in_vmapped_while(narrow: Rule, eqn: ir.Eqn, site: Site) -> Proposal:
    """Write the loop out with its selects, if one of them can then be narrowed."""
    loop = ir.Loop(eqn)
    assert loop.test is not None
    if not loop.lanes or WRITES.isdisjoint(ir.nodes_by_primitive(loop.body.jaxpr)):
        return None
    # The explicit loop runs its test once per trip, where JAX's runs it twice.
    if not all(map(effects.is_pure, loop.test.eqns)):
        return None
    explicit = ir.trace_at(eqn, functools.partial(_selecting_step, loop), [*loop.test.outvars, *loop.body.invars])
    step, notes = site.trial(narrow, explicit)
    if step is explicit:
        return Miss(notes[0].message, at=notes[0].at) if notes else None
    return Offer(functools.partial(_explicit_while, loop, step), eqn.invars, notes=notes)


def _selecting_step(loop: ir.Loop, active: jax.Array, *args: Any) -> list[Any]:
    results = []
    for old, new in zip(args[len(args) - len(loop.carries) :], ir.evaluate(loop.body, args)):
        with ir.located_at(loop.eqn):
            picked = lax.select(spread(active, jnp.shape(old), range(active.ndim)), new, old)
        results.append(ir.with_weak_type(picked, jax.typeof(old).weak_type))
    return results


def _explicit_while(loop: ir.Loop, step: ir.Jaxpr, *operands: Any) -> list[Any]:
    test_constants, constants, start, _ = loop.split(operands)

    def with_flags(carry: list[Any]) -> tuple[Any, list[Any]]:
        assert loop.test is not None
        return ir.evaluate(loop.test, [*test_constants, *carry])[0], carry

    def body(state: tuple[Any, list[Any]], _: Any) -> Any:
        active, carry = state
        return with_flags(ir.evaluate(step, [active, *constants, *carry])), []

    (_, carry), _ = loop.rebuild(body, with_flags(start), [], test=lambda state: state[0].any())
    return carry
