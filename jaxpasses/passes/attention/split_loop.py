"""The consecutive loops that `WindowAttention` puts in the place of a decoding loop, where a branch is slow."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.marks import FALLBACK, SPLIT_LOOP
from jaxpasses.emit.counted import Counted, TripState
from jaxpasses.passes.attention.decoding import Decoding
from jaxpasses.targets.prices.attention import Split


@dataclasses.dataclass(frozen=True)
class SplitLoop:
    """One loop for each window, which runs while the masks fit it. The original loop makes the trips that are left.

    A trip whose hidden positions might not weigh zero leaves the carry as it was, and ends all windows.
    """

    decoding: Decoding
    split: Split

    @SPLIT_LOOP.scope()
    def build(self, values: ir.Values) -> list[Any]:
        counted = self.decoding.counted
        return self._while_loops(values) if counted is None else self._scans(counted, values)

    def _while_loops(self, values: ir.Values) -> list[Any]:
        loop = self.decoding.loop
        test_constants, constants, carry, _ = loop.split(values.read_all(loop.eqn.invars))

        def goes_on(size: int, state: tuple[Any, list[Any]]) -> Any:
            assert loop.test is not None
            is_exact, carry = state
            fits = self._positions_needed([*constants, *carry]) <= size
            return is_exact & fits & ir.evaluate(loop.test, [*test_constants, *carry])[0]

        def trip(size: int, state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            return self._attempt(size, [*constants, *state[1]])

        state = jnp.array(True), carry
        for size in self.split.windows:
            state = lax.while_loop(functools.partial(goes_on, size), functools.partial(trip, size), state)
        with ir.located_at(loop.eqn):
            return ir.bind(loop.eqn, [*test_constants, *constants, *state[1]])

    def _scans(self, counted: Counted, values: ir.Values) -> list[Any]:
        """XLA knows how many trips a block has, so only the test between two blocks waits for the host."""
        length, block, ahead = counted.loop.length, self.split.block, self.split.ahead

        def goes_on(size: int, state: tuple[Any, TripState]) -> Any:
            is_exact, now = state

            def needed(trips: Any) -> Any:
                return self._positions_needed(counted.inputs_of_trip(values, counted.counted_on(now, trips)))

            fits = jax.vmap(needed)(lax.iota(jnp.int32, ahead)).max() <= size
            return is_exact & fits & (now.trips + ahead <= length)

        def trip(size: int, _: Any, state: tuple[Any, TripState]) -> tuple[Any, TripState]:
            is_exact, results = self._attempt(size, counted.inputs_of_trip(values, state[1]))
            return is_exact, counted.after(state[1], results)._replace(trips=state[1].trips + is_exact)

        state = jnp.array(True), counted.begin(values)
        for size in self.split.windows:
            trips = functools.partial(lax.fori_loop, 0, ahead, functools.partial(trip, size))
            state = lax.while_loop(functools.partial(goes_on, size), trips, state)
        rest = state[1]
        with FALLBACK.scope():
            rest = counted.run_until(values, rest, rest.trips + (length - rest.trips) % block)
        trips = functools.partial(lax.fori_loop, 0, block, lambda _, now: counted.step(values, now))
        rest = lax.while_loop(lambda now: now.trips < length, trips, rest)
        return [*rest.carry, *rest.stacks]

    def _positions_needed(self, inputs: Sequence[Any]) -> Any:
        """For the trip that has these inputs, how many of the first positions hold all that the masks show."""
        values = ir.Values.entering(self.decoding.loop.body, inputs)
        values.replay(self.decoding.to_masks)
        return functools.reduce(jnp.maximum, (one.visible_end(values) for one in self.decoding.attentions))

    def _attempt(self, size: int, inputs: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Whether the window was enough, and the body's results."""
        loop, attentions = self.decoding.loop, self.decoding.attentions
        values, is_exact = ir.Values.entering(loop.body, inputs), jnp.array(True)
        replaced = {node for one in attentions for node in one.attention.nodes}
        by_last_node = {one.attention.nodes[-1]: one for one in attentions}
        for node, eqn in enumerate(loop.body.eqns):
            if one := by_last_node.get(node):
                was_enough, outputs = one.on_first_positions(values, size)
                values.update(zip(one.outputs, outputs))
                is_exact &= was_enough
            elif node not in replaced:
                values.replay([eqn])
        results = values.read_all(loop.body.outvars)
        for carry in self.decoding.held_back:
            results[carry.number] = lax.select(is_exact, results[carry.number], values[carry.old])
        return is_exact, results
