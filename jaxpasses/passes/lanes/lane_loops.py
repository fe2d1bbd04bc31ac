"""A while loop over lanes that end at different trips, and the code that runs it on those that have not."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.axes import AxisTable
from jaxpasses.analysis.marks import ALL_LANES, LIVE_LANES
from jaxpasses.emit import parts
from jaxpasses.emit.counted import wrapped
from jaxpasses.emit.flagged import FlaggedChunks
from jaxpasses.emit.resizing import resize_bodies
from jaxpasses.targets.prices.finished_lanes import ROUNDS_PER_DOUBLING, Schedule


class LaneState(NamedTuple):
    """Between two trips.

    Attributes:
        live: For each lane, whether it goes on.
        goes_on: Whether the loop does, for reasons that are the same in all lanes.
        trips: How many have been made.
    """

    carry: list[Any]
    live: Any
    goes_on: Any
    trips: Any


@dataclasses.dataclass(frozen=True)
class LaneLoop:
    """Either a vmapped `while_loop`, or one of Equinox's, which has a scalar test and selects by itself.

    Attributes:
        test: Gives the flags of the lanes, and for Equinox's loop its own scalar too.
        counters: By the number of a carry, its start and its step, if it counts alike in all lanes that go on.
        unread: The carries on which no result depends. XLA drops them from one loop, but not from nested ones.
    """

    loop: ir.Loop
    test: ir.Jaxpr
    body: ir.Jaxpr
    counters: Mapping[int, tuple[int, int]]
    unread: frozenset[int] = frozenset()

    def begin(self, operands: Sequence[Any]) -> LaneState:
        carry = [ir.with_weak_type(jnp.asarray(x), False) for x in self.loop.split(operands).carry]
        return self._tested(operands, carry, jnp.int32(0))

    def run(
        self, operands: Sequence[Any], state: LaneState, keeps_going: Any = lambda state: state.live.any()
    ) -> LaneState:
        def step(state: LaneState) -> LaneState:
            carry = list(state.carry)
            for number, (start, size) in self.counters.items():
                like = carry[number]
                carry[number] = lax.full_like(
                    like, like.dtype.type(start) + wrapped(size, like.dtype) * state.trips.astype(like.dtype)
                )
            carry = ir.evaluate(self.body, [*self.loop.split(operands).constants, *carry])
            carry = [ir.with_weak_type(jnp.asarray(x), False) for x in carry]
            if self.loop.lanes:
                axes = range(state.live.ndim)
                with ALL_LANES.scope():
                    flags = [parts.spread(state.live, x.shape, axes) for x in carry]
                    carry = list(map(lax.select, flags, carry, state.carry))
            return self._tested(operands, self.updated(state.carry, carry), state.trips + 1)

        with LIVE_LANES.scope():
            return lax.while_loop(lambda state: state.goes_on & keeps_going(state), step, state)

    def updated(self, old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
        return [old[number] if number in self.unread else value for number, value in enumerate(new)]

    def _tested(self, operands: Sequence[Any], carry: list[Any], trips: Any) -> LaneState:
        live, *goes_on = ir.evaluate(self.test, [*self.loop.split(operands).test_constants, *carry])
        go = jnp.asarray(goes_on[0] if goes_on else True)
        return LaneState(carry, jnp.asarray(live), ir.varying_like(go, self.test.outvars), trips)


@dataclasses.dataclass(frozen=True)
class Rounds:
    """All lanes run until few are left. Then each round gathers those into chunks, and runs each for some trips.

    Attributes:
        axes: Where the lanes lie in each operand that has them.
        flags_axis: Where they lie in the flags.
    """

    wide: LaneLoop
    table: AxisTable
    label: int
    axes: Sequence[int | None]
    flags_axis: int
    count: int
    schedule: Schedule

    def build(self, *operands: Any) -> list[Any]:
        def is_crowded(state: LaneState) -> Any:
            count = self._flags(state).sum(dtype=jnp.int32)
            return count > jnp.where(state.trips < self.schedule.start, 0, self.schedule.most)

        state = self.wide.run(operands, self.wide.begin(operands), is_crowded)
        with LIVE_LANES.scope():
            state = lax.while_loop(lambda s: s.goes_on & s.live.any(), lambda s: self._round(operands, s), state)
        return state.carry

    def _flags(self, state: LaneState) -> Any:
        return state.live.any([axis for axis in range(state.live.ndim) if axis != self.flags_axis])

    def _narrow(self) -> LaneLoop:
        eqn = self.wide.loop.eqn
        test, body = resize_bodies(self.table, eqn, {self.label: Fraction(self.schedule.chunk, self.count)})
        return dataclasses.replace(self.wide, test=with_flags(test, self.wide.loop), body=body)

    def _round(self, operands: Sequence[Any], before: LaneState) -> LaneState:
        narrow, chunks = self._narrow(), FlaggedChunks(self._flags(before), self.schedule.chunk, self.schedule.most)
        end = self._end_of_round(before.trips, chunks.count)
        carry_axes = self.wide.loop.split(self.axes).carry

        def run_chunk(number: Any, so_far: LaneState) -> LaneState:
            lanes = chunks.positions(number)

            def take(value: Any, axis: int | None) -> Any:
                return value if axis is None else jnp.take(value, lanes, axis, mode="clip")

            def put(whole: Any, part: Any, axis: int | None) -> Any:
                if axis is None:  # What has no lanes stands as the longest chunk left it.
                    return lax.select(after.trips > so_far.trips, part, whole)
                return parts.Rows([lanes]).put(whole, [axis], jnp.moveaxis(part, axis, 0))

            carry = [old if a is None else take(x, a) for x, old, a in zip(so_far.carry, before.carry, carry_axes)]
            start = LaneState(carry, take(so_far.live, self.flags_axis), before.goes_on, before.trips)
            after = narrow.run(list(map(take, operands, self.axes)), start, lambda s: s.live.any() & (s.trips < end))
            return LaneState(
                self.wide.updated(so_far.carry, list(map(put, so_far.carry, after.carry, carry_axes))),
                put(so_far.live, after.live, self.flags_axis),
                # A chunk with lanes left has stopped either at the end of the round, or for good.
                so_far.goes_on & (after.goes_on | ~after.live.any()),
                jnp.maximum(so_far.trips, after.trips),
            )

        with LIVE_LANES.scope():
            return chunks.loop(run_chunk, before)

    def _end_of_round(self, start: Any, chunks: Any) -> Any:
        """The fewer chunks share the cost of listing the lanes, the longer it is. The last chunk runs to its end."""
        trips = jnp.maximum(self.schedule.trips + self.schedule.listing // chunks, start // ROUNDS_PER_DOUBLING)
        return jnp.where(chunks > 1, start + trips, jnp.iinfo(jnp.int32).max)


def with_flags(test: ir.Jaxpr, loop: ir.Loop) -> ir.Jaxpr:
    """A test that gives the flags of the lanes first."""
    if loop.lanes:
        return test
    flags = ir.lane_flags(test)
    assert flags is not None

    def run(*args: Any) -> list[Any]:
        values = ir.Values.entering(test, args)
        values.replay(test.eqns)
        return jax.tree.leaves(values.read_all([flags, *test.outvars]))

    return ir.trace(run, test.in_avals)
