"""A loop whose number of trips is known when it starts, and the code that runs only some of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import EXITS_EARLY
from jaxpasses.analysis.predicates import counters
from jaxpasses.analysis.views import Step, View


class TripState(NamedTuple):
    trips: Any
    carry: list[Any]
    stacks: list[Any]


@dataclasses.dataclass(frozen=True)
class Counted:
    """A scan, or a while loop that counts up to a limit, as a `fori_loop` does.

    Attributes:
        steps: By the number of each counter, what a trip adds to it.
        bounds: For a while loop, the operands at which its count starts and ends.
        stacked: The stacked operands, as they lie in memory.
    """

    loop: ir.Loop
    steps: Mapping[int, int]
    bounds: tuple[ir.Atom, ir.Atom] | None
    stacked: Sequence[View]

    @staticmethod
    def of(loop: ir.Loop, graph: Graph) -> Counted | None:
        steps = {carry.number: step for carry, step in counters.steps(loop)}
        if not loop.is_scan:
            bounds = _bounds(loop, steps)
            is_same_on_all_devices = bounds and not any(map(ir.varying_axes, bounds))
            return Counted(loop, steps, bounds, ()) if is_same_on_all_devices else None
        if not isinstance(loop.length, int) or loop.length < 2 or loop.eqn.params["unroll"] != 1:
            return None
        return Counted(loop, steps, None, [_as_stored(atom, graph) for atom in loop.split(loop.eqn.invars).stacked])

    @property
    def inputs(self) -> list[ir.Atom]:
        test_constants, constants, carry, _ = self.loop.split(self.loop.eqn.invars)
        return [*test_constants, *constants, *carry, *(view.source for view in self.stacked)]

    def length(self, values: ir.Values) -> Any:
        if self.bounds is None:
            return self.loop.length
        start, limit = map(jnp.asarray, values.read_all(self.bounds))
        # The difference may not fit the counter's own type.
        unsigned = jnp.dtype(f"uint{8 * start.dtype.itemsize}")
        return jnp.where(start < limit, limit.astype(unsigned) - start.astype(unsigned), 0).astype(self._trip_type)

    @property
    def _trip_type(self) -> Any:
        return jnp.int32 if self.bounds is None else jnp.dtype(f"uint{max(8 * ir.dtype(self.bounds[0]).itemsize, 32)}")

    def begin(self, values: ir.Values) -> TripState:
        carry = [_strong(values.read(carry.start)) for carry in self.loop.carries]
        stacks = [_strong(ir.full_like(var, 0)) for var in self.loop.eqn.outvars[len(carry) :]]
        return TripState(jnp.zeros((), self._trip_type), carry, stacks)

    def constants(self, values: ir.Values) -> list[Any]:
        return values.read_all(self.loop.split(self.loop.eqn.invars).constants)

    def slices(self, values: ir.Values, trip: Any) -> list[Any]:
        found = []
        for view in self.stacked:
            axis = view.places.index(0)
            row = _row(values.read(view.source), self._place(trip), axis)
            places = [place for place in view.places if place != 0]
            found.append(lax.transpose(row, [places.index(place + 1) for place in range(row.ndim)]))
        return found

    def _place(self, trip: Any) -> Any:
        return self.loop.length - 1 - trip if self.loop.eqn.params["reverse"] else trip

    def step(self, values: ir.Values, state: TripState) -> TripState:
        return self.after(state, ir.evaluate(self.loop.body, self.inputs_of_trip(values, state)))

    def inputs_of_trip(self, values: ir.Values, state: TripState) -> list[Any]:
        return [*self.constants(values), *state.carry, *self.slices(values, state.trips)]

    def counted_on(self, state: TripState, trips: Any) -> TripState:
        """The state after so many more trips, if they changed nothing but the counters."""
        carry = list(state.carry)
        for number, step in self.steps.items():
            carry[number] += trips.astype(carry[number].dtype) * wrapped(step, carry[number].dtype)
        return TripState(state.trips + trips.astype(state.trips.dtype), carry, state.stacks)

    def after(self, state: TripState, results: Sequence[Any]) -> TripState:
        """The state after a trip whose body gave these results."""
        carry, rows = results[: len(state.carry)], results[len(state.carry) :]
        stacks = [_with_row(stack, row, self._place(state.trips)) for stack, row in zip(state.stacks, rows)]
        return TripState(state.trips + 1, list(map(_strong, carry)), stacks)

    def run_until(self, values: ir.Values, state: TripState, end: Any) -> TripState:
        with EXITS_EARLY.scope():
            return lax.while_loop(lambda state: state.trips < end, lambda state: self.step(values, state), state)

    def run_block(self, values: ir.Values, state: TripState, size: int, trips: Any) -> TripState:
        """Make `trips` trips, which is `size` unless the loop's length leaves a remainder."""
        if size == 1:
            return self.step(values, state)
        if not self.loop.is_scan or self.loop.length % size:
            return self.run_until(values, state, state.trips + trips)
        with EXITS_EARLY.scope():
            return lax.fori_loop(0, size, lambda _, state: self.step(values, state), state)

    def finish(self, values: ir.Values, state: TripState, period: int) -> list[Any]:
        """The loop's results, if the trips that are left would only count, and repeat the last `period` rows."""
        length = self.length(values)
        carry = self.counted_on(state, length - state.trips).carry

        def repeat(trip: Any, stacks: list[Any]) -> list[Any]:
            rows = [_row(stack, self._place(trip - period), 0) for stack in stacks]
            return [_with_row(stack, row, self._place(trip)) for stack, row in zip(stacks, rows)]

        with EXITS_EARLY.scope():
            stacks = lax.fori_loop(state.trips, jnp.int32(length), repeat, state.stacks) if state.stacks else []
        return [*carry, *stacks]


def wrapped(step: int, dtype: Any) -> Any:
    """A counter's step in its own type, in which a negative one may have to wrap around."""
    return np.array(step % 2**64, np.uint64).astype(dtype)


def _bounds(loop: ir.Loop, steps: Mapping[int, int]) -> tuple[ir.Atom, ir.Atom] | None:
    test = ir.bodies(loop.eqn)[0]
    if loop.lanes or [eqn.primitive.name for eqn in test.jaxpr.eqns] != ["lt"]:
        return None
    (eqn,), tested = test.jaxpr.eqns, {carry.tested: carry for carry in loop.carries}
    count, limit = eqn.invars
    if test.jaxpr.outvars[0] is not eqn.outvars[0] or isinstance(count, ir.Literal) or count not in tested:
        return None
    fixed = test.fixed | {var: carry.start for var, carry in tested.items() if var and carry.new is carry.old}
    end = limit if isinstance(limit, ir.Literal) else fixed.get(limit)
    return (tested[count].start, end) if end is not None and steps.get(tested[count].number) == 1 else None


def _as_stored(atom: ir.Atom, graph: Graph) -> View:
    """A transpose that keeps the last axis is read row by row, so that the rows of skipped trips are never moved."""
    view = graph.view(atom, Step.TRANSPOSE)
    return view if view.places[-1] == len(view.places) - 1 and None not in view.places else View.plain(atom)


def _strong(value: Any) -> Any:
    return ir.with_weak_type(jnp.asarray(value), False)


def _row(stack: Any, place: Any, axis: int) -> Any:
    return lax.dynamic_index_in_dim(stack, place, axis, keepdims=False, allow_negative_indices=False)


def _with_row(stack: Any, row: Any, place: Any) -> Any:
    return lax.dynamic_update_index_in_dim(stack, row, place, 0, allow_negative_indices=False)
