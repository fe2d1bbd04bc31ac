"""The loop that `DeriveKVCache` puts in the place of one without a cache."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.marks import DERIVED_CACHE, FALLBACK
from jaxpasses.emit.attempts import attempt_if, or_else
from jaxpasses.passes.attention import stepping
from jaxpasses.passes.attention.indices import Access
from jaxpasses.passes.attention.stepping import Caches, Stepping, Trip


class _State(NamedTuple):
    """The caches are right up to `filled`, for the buffers as they were `seen`."""

    carry: list[Any]
    caches: Caches
    seen: list[Any]
    filled: Any
    is_exact: Any


@dataclasses.dataclass(frozen=True)
class CachedLoop:
    """Each trip tests what the proof assumed of its indices and its masks. If that fails, the original runs.

    Attributes:
        buffers: The values from which the dear work starts, each with its axis.
        reads: Where the body reads that work's results.
    """

    loop: ir.Loop
    plan: Stepping
    buffers: Sequence[tuple[ir.Var, int]]
    reads: Sequence[Access]

    def build(self, *operands: Any) -> list[Any]:
        loop = self.loop
        test_constants, _, start, _ = loop.split(operands)

        def original() -> list[Any]:
            with FALLBACK.scope(), ir.located_at(loop.eqn):
                return ir.bind(loop.eqn, operands)

        with DERIVED_CACHE.scope():
            if loop.test is None:
                return or_else(self._attempt(operands), original)
            (goes_on,) = ir.evaluate(loop.test, [*test_constants, *start])
            outcome = attempt_if(goes_on, lambda: self._attempt(operands), loop.eqn.outvars, loop.eqn.invars)
            return or_else(outcome, original)

    def _attempt(self, operands: Sequence[Any]) -> tuple[Any, list[Any]]:
        loop, order = self.loop, self.plan.graph.order
        test_constants, constants, start, stacked = loop.split(operands)
        values = ir.Values.entering(loop.body, [*constants, *start, *(x[0] for x in stacked)])
        values.replay(order.eqns[node] for node in self._to_position)
        position = self._position(self.reads[0], values)[0]
        dear = order.ancestors(order.producers(read.eqn.invars[0] for read in self.reads))
        caches, is_exact = stepping.fill(self.plan, sorted(dear), values, position)
        seen = [values[var] for var, _ in self.buffers]
        first = _State(start, caches, seen, position, ir.varying_like(is_exact, loop.eqn.invars))

        def goes_on(state: _State) -> Any:
            assert loop.test is not None
            return ir.evaluate(loop.test, [*test_constants, *state.carry])[0] & state.is_exact

        def run() -> tuple[Any, list[Any]]:
            with ir.located_at(loop.eqn):
                last, rows = loop.rebuild(functools.partial(self._trip, constants), first, stacked, goes_on)
            return last.is_exact, [*last.carry, *rows]

        return attempt_if(is_exact, run, loop.eqn.outvars, loop.eqn.invars) if loop.is_scan else run()

    @functools.cached_property
    def _to_position(self) -> list[int]:
        order = self.plan.graph.order
        return sorted(order.ancestors(order.producers(self.reads[0].eqn.invars[1:])))

    def _trip(self, constants: Sequence[Any], state: _State, slices: Sequence[Any]) -> tuple[_State, list[Any]]:
        graph, body = self.plan.graph, self.loop.body
        values = ir.Values.entering(body, [*constants, *state.carry, *slices])
        values.replay(graph.eqns[node] for node in self._to_position)
        position = self._position(self.reads[0], values)[0]
        trip, reads = Trip(self.plan, values, state.caches, position), {read.eqn: read for read in self.reads}
        is_exact = state.is_exact & (position <= state.filled)
        for node in sorted(set(range(len(graph.eqns))).difference(self._to_position)):
            if read := reads.get(graph.eqns[node]):
                own, is_plain = self._position(read, values)
                is_exact &= is_plain & (own == position)
                values[read.eqn.outvars[0]] = _read_row(read, trip.row(read.eqn.invars[0], read.axis), values)
            else:
                trip.run(node)
        seen = [values[var] for var, _ in self.buffers]
        for now, before, (_, axis) in zip(seen, state.seen, self.buffers):
            is_exact &= ((now == before) | (lax.broadcasted_iota(jnp.int32, now.shape, axis) >= position)).all()
        results, count = values.read_all(body.outvars), len(state.carry)
        return _State(results[:count], trip.caches, seen, position + 1, is_exact & trip.is_exact), results[count:]

    def _position(self, read: Access, values: ir.Values) -> tuple[Any, Any]:
        """The position that is read, and whether it is in range and the same for all rows."""
        eqn, last = read.eqn, self.plan.facts.length - 1
        if eqn.primitive.name == "gather":
            indices = jnp.asarray(values.read(eqn.invars[1]))[..., ir.Indexing.of(eqn).indexed.index(read.axis)]
        else:
            indices = jnp.asarray(values.read(eqn.invars[1 + read.axis]))
        position = jnp.clip(indices.ravel()[0].astype(jnp.int32), 0, last)
        return position, (indices == position.astype(indices.dtype)).all()


def _read_row(read: Access, row: Any, values: ir.Values) -> Any:
    eqn, indices = read.eqn, values.read_all(read.eqn.invars[1:])
    with ir.located_at(eqn):
        if eqn.primitive.name == "gather":
            indices = [jnp.asarray(indices[0]).at[..., ir.Indexing.of(eqn).indexed.index(read.axis)].set(0)]
        return ir.bind(eqn, [row, *indices])[0]
