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
from jaxpasses.analysis import cost, effects, families
from jaxpasses.analysis.axes import AxisTable
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.facts import Facts
from jaxpasses.analysis.lanes import Lanes, find_lanes, guarded_value
from jaxpasses.analysis.ranges import range_of_dtype
from jaxpasses.analysis.terms import Terms
from jaxpasses.context import Context
from jaxpasses.passes import _devices
from jaxpasses.passes._base import Pass
from jaxpasses.passes._lane_loop import spread

_WRITES = families.SCATTERS | {"dynamic_update_slice"}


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
        while any(eqn.primitive.name in _WRITES for eqn in jaxpr.eqns):
            graph, terms, builder = DependenceGraph(jaxpr), Terms(jaxpr), ir.Builder(jaxpr)
            for eqn in jaxpr.eqns:
                found = _match(eqn, graph, terms) if eqn.primitive.name == "select_n" else None
                if found and self._accepts(found, graph, context):
                    inputs = [found.lanes.source, found.buffer, *(a for w in found.writes for a in w.invars[1:])]
                    builder.emit(eqn.outvars, inputs, found.build, eqn)
                    context.applied(eqn, f"selects the {found.written} elements written, not all {ir.size(found.buffer)}")
                else:
                    builder.keep(eqn)
            if (narrowed := builder.finish()) is jaxpr:
                break
            jaxpr = ir.drop_dead_code(narrowed)
        return jaxpr

    def _accepts(self, found: _Narrowing, graph: DependenceGraph, context: Context) -> bool:
        machine, eqn = cost.machine(context.platform), found.select
        # As it stands, the buffer is copied for the write, and both are read to make a third.
        saving = 3 * machine.traffic([found.buffer])
        extra = len(found.writes) * machine.kernel + 40 * machine.element * found.written
        if saving < self.min_gain * extra or self.min_gain * 2 * found.written > ir.size(found.buffer):
            return False
        for var in (write.outvars[0] for write in found.writes):
            if var in graph.results or len(graph.users[var]) > 1:
                context.missed(eqn, "the written buffer is also used unselected, so it is copied and selected whole")
                return False
        if _devices.is_partitioned(eqn, context):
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
            masks = [spread(active, jnp.shape(value), range(active.ndim)) for value in old]
            picked = [lax.select(*operands) for operands in zip(masks, new, old)]
            return [ir.with_weak_type(value, jax.typeof(like).weak_type) for value, like in zip(picked, old)]

        with ir.located_at(eqn):
            explicit = ir.trace(step, [*test.out_avals, *body.in_avals])
        narrowed = self._narrow(explicit, context)
        return None if narrowed is explicit else narrowed


def _is_vmapped_while(eqn: ir.Eqn) -> bool:
    if eqn.primitive.name != "while":
        return False
    test, body = (one.jaxpr for one in ir.bodies(eqn))
    has_writes = any(step.primitive.name in _WRITES for step in body.eqns)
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


@dataclasses.dataclass(frozen=True)
class _Narrowing:
    """A select whose cases are all `buffer`, each after the writes in its chain."""

    select: ir.Eqn
    lanes: Lanes
    buffer: ir.Atom
    chains: Sequence[Sequence[ir.Eqn]]

    @property
    def writes(self) -> list[ir.Eqn]:
        return [write for chain in self.chains for write in chain]

    @property
    def written(self) -> int:
        return sum(ir.size(write.invars[_update_position(write)]) for write in self.writes)

    def build(self, values: ir.Values) -> list[Any]:
        buffer = values.read(self.buffer)
        which = jnp.reshape(values[self.lanes.source], self.lanes.shape).astype(jnp.int32)
        which = 1 - which if self.lanes.negated else jnp.clip(which, 0, len(self.chains) - 1)
        for case, chain in enumerate(self.chains):
            for write in chain:
                with ir.located_at(write):
                    buffer = _masked_write(write, [buffer, *values.read_all(write.invars[1:])], which == case, self.lanes)
        return [buffer]


def _match(eqn: ir.Eqn, graph: DependenceGraph, terms: Terms) -> _Narrowing | None:
    which, *cases = eqn.invars
    if not isinstance(which, ir.Var) or not ir.has_static_shape(eqn.outvars[0]):
        return None
    if not any((source := graph.definition(case)) and source.primitive.name in _WRITES for case in cases):
        return None
    lanes = find_lanes(which, graph, terms)
    histories = [_history(atom, case, lanes, graph, terms) for case, atom in enumerate(cases)]
    for buffer in histories[0]:
        if all(buffer in history for history in histories):
            chains = [history[buffer] for history in histories]
            return _Narrowing(eqn, lanes, buffer, chains) if any(chains) else None
    return None


def _history(atom: ir.Atom, case: int, lanes: Lanes, graph: DependenceGraph, terms: Terms) -> dict[ir.Var, list[ir.Eqn]]:
    """Each earlier version of a buffer, latest first, with the writes made since."""
    versions: dict[ir.Var, list[ir.Eqn]] = {}
    writes: list[ir.Eqn] = []
    while isinstance(atom, ir.Var) and len(writes) <= 32:
        versions[atom] = writes
        eqn = graph.definition(atom)
        if eqn and _is_maskable(eqn):
            atom, writes = eqn.invars[0], [eqn, *writes]
        elif eqn and (value := guarded_value(eqn, graph)) is not None and _guards_case(eqn, case, lanes, graph, terms):
            atom = value
        else:
            break
    return versions


def _is_maskable(eqn: ir.Eqn) -> bool:
    name = eqn.primitive.name
    if name == "scatter":
        return eqn.params["update_jaxpr"] is None  # `.at[].apply` brings a function
    return name == "dynamic_update_slice" or (name in _WRITES and not ir.has_dtype(eqn.invars[0], jnp.complexfloating))


def _guards_case(guard: ir.Eqn, case: int, lanes: Lanes, graph: DependenceGraph, terms: Terms) -> bool:
    """Whether a guard lets derivatives through wherever the select takes `case`."""
    if not isinstance(guard.invars[0], ir.Var):
        return False
    own = find_lanes(guard.invars[0], graph, terms)
    facts = Facts().assuming(terms[lanes.source], 1 - case if lanes.negated else case)
    return own.axes == lanes.axes and facts.range_of(terms[own.source]).value == (not own.negated)


def _update_position(write: ir.Eqn) -> int:
    return 1 if write.primitive.name == "dynamic_update_slice" else 2


def _masked_write(write: ir.Eqn, operands: list[Any], flags: jax.Array, lanes: Lanes) -> Any:
    position, name = _update_position(write), write.primitive.name
    buffer, update = operands[0], jnp.asarray(operands[position])
    labels = AxisTable()[write].operands
    names = [labels[0][axis] for axis in lanes.axes]
    if None not in names:
        mask = spread(flags, update.shape, [labels[position].index(name) for name in names])
    else:
        thin = [size if axis in lanes.axes else 1 for axis, size in enumerate(buffer.shape)]
        mask = jnp.broadcast_to(_read_back(write, spread(flags, thin, lanes.axes), operands), update.shape)
    if name in ("scatter", "dynamic_update_slice"):
        idle = _read_back(write, buffer, operands)
    else:
        idle = jnp.full_like(update, _identity(name, update.dtype))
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
    shape = [ir.shape(write.invars[0])[a] if a in numbers.operand_batching_dims else n for a, n in enumerate(array.shape)]
    gather = lax.GatherDimensionNumbers(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    return lax.gather(jnp.broadcast_to(array, shape), indices, gather, sizes, mode="clip")


def _identity(scatter: str, dtype: Any) -> Any:
    """The update that changes nothing, not even the sign of a zero."""
    if jnp.issubdtype(dtype, jnp.floating):
        least, most, zero = -np.inf, np.inf, -0.0
    else:
        span = range_of_dtype(dtype)
        least, most, zero = span.low, span.high, 0
    values = {"scatter-add": zero, "scatter-sub": 0, "scatter-mul": 1, "scatter-min": most, "scatter-max": least}
    return np.array(values[scatter], dtype)
