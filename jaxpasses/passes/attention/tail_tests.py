"""Test at run time what the proof about a tail claims."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.copies import Copies
from jaxpasses.emit.parts import one_copy
from jaxpasses.passes.attention import exactness
from jaxpasses.passes.attention.batch_rows import Batch
from jaxpasses.passes.attention.hiding import ScoreMask
from jaxpasses.passes.attention.lengths import Run, Runs
from jaxpasses.passes.attention.tails import Claim, Hides, ReadsHead, Tails, Vanishes


class Tail(NamedTuple):
    """The last `dropped` positions, and in each row of the batch the queries that see nothing."""

    dropped: int
    blind: Any

    def along(self, shape: tuple[int, ...], axis: int, run: Run, rows: Runs) -> Any:
        """Flags that broadcast to a value, with one more axis in front. That has the batch if the value has not."""
        positions = run.positions(shape, axis)[None]
        each_row = [own.positions(shape, row_axis)[None] for row_axis, own in rows.items()]
        (row, *_) = *each_row, jnp.arange(len(self.blind), dtype=jnp.int32).reshape(-1, *[1] * len(shape))
        is_blind = self.blind.at[row, positions].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return is_blind | (positions >= run.length - self.dropped)


@dataclasses.dataclass(frozen=True)
class TailTests:
    tails: Tails
    batch: Batch
    copies: Copies

    def reads(self, claim: Claim) -> Sequence[ir.Atom]:
        eqn = self.tails.graph.eqns[claim.node]
        if isinstance(claim, Hides):
            return self.tails.softmaxes[claim.node].hiding.operands
        return [eqn.invars[claim.position]] if isinstance(claim, Vanishes) else eqn.invars[1:]

    def distinct(self, claims: Iterable[Claim]) -> list[Claim]:
        """Each layer makes the same claims about the same mask."""

        def key(claim: Claim) -> Hashable:
            if not isinstance(claim, Hides):
                return claim
            masks = self.tails.softmaxes[claim.node].hiding.masks
            return *map(ir.atom_key, self.reads(claim)), *masks, str([self._placed(claim, mask) for mask in masks])

        return list({key(claim): claim for claim in claims}.values())

    def blind_rows(self, claims: Iterable[Claim], values: ir.Values) -> Any:
        length, blind = self.tails.length, jnp.zeros((self.batch.size, self.tails.length), bool)
        for claim in (claim for claim in claims if isinstance(claim, Hides)):
            for mask in self.tails.softmaxes[claim.node].hiding.masks:
                runs, rows = self._placed(claim, mask)
                sees = mask.shows(one_copy(mask.operand, self.copies, values)).any(mask.axis, keepdims=True)
                rows_kept = [axis for axis in rows if sees.shape[axis] == self.batch.size]
                queries = [axis for axis in runs if sees.shape[axis] == length][:1]
                apart = jnp.moveaxis(sees, rows_kept + queries, range(len(rows_kept + queries)))
                blind |= ~apart.reshape(self.batch.size if rows_kept else 1, length if queries else 1, -1).all(2)
        return blind

    def hold(self, claims: Iterable[Claim], values: ir.Values, tail: Tail) -> Any:
        tests = (self._holds(claim, values, tail) for claim in claims)
        return functools.reduce(jnp.logical_and, tests, jnp.array(True))

    def in_any_tail(self, node: int, position: int, tail: Tail) -> Any:
        """Where an operand is not needed."""
        flags = self._flags(node, position, tail).values()
        return functools.reduce(jnp.logical_or, (each.all(0) for each in flags), jnp.array(False))

    def _holds(self, claim: Claim, values: ir.Values, tail: Tail) -> Any:
        graph = self.tails.graph
        eqn = graph.eqns[claim.node]
        if isinstance(claim, Vanishes):
            value = one_copy(eqn.invars[claim.position], self.copies, values)
            inside = _corner(self._flags(claim.node, claim.position, tail), claim.corner)
            return ~(inside & (value != jnp.asarray(claim.value, value.dtype))[None]).any()
        if isinstance(claim, Hides):
            hiding = self.tails.softmaxes[claim.node].hiding
            hides = functools.reduce(jnp.logical_or, (self._hides(claim, mask, values, tail) for mask in hiding.masks))
            return hides & exactness.stays_hidden(hiding, values)
        assert isinstance(claim, ReadsHead)
        (var, *indices), axis = eqn.invars, self.tails.readers[claim.node]
        (maker,) = graph.order.producers([var])
        rows = self.batch.at(maker, len(graph.eqns[maker].invars) + graph.eqns[maker].outvars.index(var))  # type: ignore[arg-type]
        marks = tail.along(ir.shape(var), axis, Run(ir.shape(var)[axis]), rows).any(0)
        marks = ir.varying_like(jnp.broadcast_to(marks, ir.shape(var)).astype(ir.dtype(var)), [var])
        return (ir.bind(eqn, [marks, *values.read_all(indices)])[0] == 0).all()

    def _hides(self, claim: Hides, mask: ScoreMask, values: ir.Values, tail: Tail) -> Any:
        runs, rows = self._placed(claim, mask)
        flags = {axis: tail.along(ir.shape(mask.operand), axis, run, rows) for axis, run in runs.items()}
        return ~(_corner(flags, {mask.axis}) & mask.shows(one_copy(mask.operand, self.copies, values))[None]).any()

    def _placed(self, claim: Hides, mask: ScoreMask) -> tuple[Runs, Runs]:
        """Where the positions and the batch lie in a mask."""
        sizes = ir.shape(mask.operand)
        positions, rows = (
            {axis: runs[to] for axis, to in enumerate(mask.places) if to is not None and to in runs and sizes[axis] > 1}
            for runs in (self.tails.cuts[claim.node][0], self.batch.at(claim.node, 0))
        )
        return positions, rows

    def _flags(self, node: int, position: int, tail: Tail) -> dict[int, Any]:
        shape, rows = ir.shape(self.tails.graph.eqns[node].invars[position]), self.batch.at(node, position)
        return {axis: tail.along(shape, axis, run, rows) for axis, run in self.tails.cuts[node][position].items()}


def _corner(flags: dict[int, Any], in_tail: Collection[int]) -> Any:
    return functools.reduce(jnp.logical_and, (own if axis in in_tail else ~own for axis, own in flags.items()))
