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
from jaxpasses.analysis import cost, devices, effects
from jaxpasses.analysis.axes import AxisTable
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.families import WRITES
from jaxpasses.analysis.identities import identity
from jaxpasses.analysis.terms import Terms
from jaxpasses.analysis.writes import SelectedWrites, match_selected_writes
from jaxpasses.context import Context
from jaxpasses.passes._base import Pass, plural
from jaxpasses.passes._branching import case_number
from jaxpasses.passes._lane_loop import spread


@dataclasses.dataclass(frozen=True)
class NarrowSelects(Pass):
    """Turn a select between a buffer and that buffer with a small update into a selected update.

    Attributes:
        min_gain: Selecting the buffer must take this many times what selecting the update does.
    """

    min_gain: float = 1.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")

    def rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        narrowed = ir.rewrite_everywhere(jaxpr, lambda body, _: self._narrow(body, context))
        return ir.rewrite_everywhere(narrowed, lambda body, _: self._expand_loops(body, context))

    def _narrow(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        """Repeat, since a narrowed select is a write that an outer select may narrow again."""
        while any(eqn.primitive.name in WRITES for eqn in jaxpr.eqns):
            graph, terms, builder = DependenceGraph.of(jaxpr), Terms.of(jaxpr), ir.Builder(jaxpr)
            for eqn in jaxpr.eqns:
                found = match_selected_writes(eqn, graph, terms)
                if found and self._accepts(found, graph, context):
                    operands = [atom for write in found.writes for atom in write.eqn.invars[1:]]
                    inputs = [found.lanes.source, found.buffer.var, *operands]
                    builder.emit(eqn.outvars, inputs, functools.partial(_narrowed, found), eqn)
                    written, size = plural(found.written, "element"), ir.size(eqn.outvars[0])
                    context.applied(eqn, f"selects the {written} written, not all {size}")
                else:
                    builder.keep(eqn)
            if (narrowed := builder.finish()) is jaxpr:
                break
            jaxpr = ir.drop_dead_code(narrowed)
        return jaxpr

    def _accepts(self, found: SelectedWrites, graph: DependenceGraph, context: Context) -> bool:
        machine, eqn = cost.machine(context.platform), found.select
        # As it stands, the buffer is copied for the write, and both are read to make a third.
        saving = 3 * machine.traffic(eqn.outvars)
        extra = len(found.writes) * machine.kernel + 40 * machine.element * found.written
        if saving < self.min_gain * extra or self.min_gain * 2 * found.written > ir.size(eqn.outvars[0]):
            return False
        for var in (write.eqn.outvars[0] for write in found.writes):
            if var in graph.results or len(graph.users[var]) > 1:
                context.missed(eqn, "the written buffer is also used unselected, so it is copied and selected whole")
                return False
        if devices.is_partitioned(eqn, context):
            context.missed(eqn, "on several devices, reading the old values may add communication; use shard_map")
            return False
        return True

    def _expand_loops(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        builder = ir.Builder(jaxpr)
        for eqn in jaxpr.eqns:
            if _is_vmapped_while(eqn) and (step := self._narrowed_step(eqn, context)):
                builder.emit(eqn.outvars, eqn.invars, functools.partial(_explicit_while, eqn, step), eqn)
            else:
                builder.keep(eqn)
        return builder.finish()

    def _narrowed_step(self, eqn: ir.Eqn, context: Context) -> ir.Jaxpr | None:
        """The loop's body with its selects written out, if one of them can then be narrowed."""
        test, body = (one.jaxpr for one in ir.bodies(eqn))

        def step(active: jax.Array, *args: Any) -> list[Any]:
            old, new = args[len(args) - len(body.outvars) :], ir.evaluate(body, args)
            with ir.located_at(eqn):
                masks = [spread(active, jnp.shape(value), range(active.ndim)) for value in old]
                picked = [lax.select(*operands) for operands in zip(masks, new, old)]
            return [ir.with_weak_type(value, jax.typeof(like).weak_type) for value, like in zip(picked, old)]

        with eqn.ctx.manager:
            explicit = ir.trace(step, [*test.out_avals, *body.in_avals])
        narrowed = self._narrow(explicit, context)
        return None if narrowed is explicit else narrowed


def _is_vmapped_while(eqn: ir.Eqn) -> bool:
    if eqn.primitive.name != "while":
        return False
    test, body = (one.jaxpr for one in ir.bodies(eqn))
    has_writes = any(step.primitive.name in WRITES for step in body.eqns)
    # The explicit loop runs its test once per trip, where JAX's runs it twice.
    return bool(ir.shape(test.outvars[0])) and has_writes and all(map(effects.is_pure, test.eqns))


def _explicit_while(eqn: ir.Eqn, step: ir.Jaxpr, values: ir.Values) -> list[Any]:
    test = ir.bodies(eqn)[0].jaxpr
    test_consts, body_consts, start = ir.while_operands(eqn, values.read_all(eqn.invars))

    def with_flags(carry: list[Any]) -> tuple[Any, list[Any]]:
        return ir.evaluate(test, [*test_consts, *carry])[0], carry

    def body(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        return with_flags(ir.evaluate(step, [state[0], *body_consts, *state[1]]))

    return lax.while_loop(lambda state: state[0].any(), body, with_flags(start))[1]


def _narrowed(found: SelectedWrites, values: ir.Values) -> list[Any]:
    lanes, buffer = found.lanes, lax.transpose(values[found.buffer.var], found.buffer.order)
    which = case_number(jnp.reshape(values[lanes.source], lanes.shape), len(found.chains))
    which = 1 - which if lanes.negated else which
    for case, chain in enumerate(found.chains):
        for write in chain:
            operands = [lax.transpose(buffer, np.argsort(write.order)), *values.read_all(write.eqn.invars[1:])]
            axes = [write.order[axis] for axis in lanes.axes]
            with ir.located_at(write.eqn):
                buffer = _masked_write(write.eqn, write.update_position, operands, which == case, axes)
            buffer = lax.transpose(buffer, write.order)
    return [buffer]


def _masked_write(write: ir.Eqn, position: int, operands: list[Any], flags: jax.Array, axes: Sequence[int]) -> Any:
    name = write.primitive.name
    buffer, update = operands[0], jnp.asarray(operands[position])
    labels = AxisTable()[write].operands
    names = [labels[0][axis] for axis in axes]
    if None not in names:
        mask = spread(flags, update.shape, [labels[position].index(name) for name in names])
    else:
        thin = [size if axis in axes else 1 for axis, size in enumerate(buffer.shape)]
        mask = jnp.broadcast_to(_read_back(write, spread(flags, thin, axes), operands), update.shape)
    if name in ("scatter", "dynamic_update_slice"):
        idle = _read_back(write, buffer, operands)
    else:
        idle = jnp.full_like(update, np.array(identity(name, update.dtype, keeps_minus_zero=True), update.dtype))
    operands[position] = lax.select(mask, update, idle)
    return ir.bind(write, operands)[0]


def _read_back(write: ir.Eqn, array: Any, operands: Sequence[Any]) -> Any:
    """The elements of `array` that `write` goes to. Along a dimension of size 1, every index finds that one."""
    if write.primitive.name == "dynamic_update_slice":
        sizes = np.minimum(array.shape, jnp.shape(operands[1])).tolist()
        return lax.dynamic_slice(array, operands[2:], sizes, allow_negative_indices=False)
    numbers, (indices, update) = write.params["dimension_numbers"], operands[1:]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = iter(jnp.shape(update)[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in dropped else min(size, next(window)) for axis, size in enumerate(array.shape)]
    shape = [
        ir.shape(write.invars[0])[a] if a in numbers.operand_batching_dims else n for a, n in enumerate(array.shape)
    ]
    gather = lax.GatherDimensionNumbers(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    return lax.gather(jnp.broadcast_to(array, shape), indices, gather, sizes, mode="clip")
