"""The loop that runs one stage on the flagged rows, a group and a chunk at a time."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.marks import FLAGGED_ROWS
from jaxpasses.analysis.masks.placement import Ties
from jaxpasses.emit.flagged import FlaggedChunks, list_flagged
from jaxpasses.emit.parts import Rows, only_flagged, reading_order, zeros_for_sums
from jaxpasses.passes.zeros import cuts
from jaxpasses.passes.zeros.grids import position
from jaxpasses.passes.zeros.planning import RowsPlan, Stage


class _State(NamedTuple):
    outputs: list[Any]
    kept: list[Any]
    chunks: Any  # how many have run


@dataclasses.dataclass(frozen=True)
class Chunks:
    """The stages of a plan with `size` rows at a time. A group's last chunk is filled with rows that count for nothing.

    Attributes:
        most: A bound on the number of chunks, if the plan keeps products.
    """

    plan: RowsPlan
    size: int
    most: int

    @functools.cached_property
    def stores(self) -> dict[tuple[ir.Var, Ties], ir.Var]:
        """For each product that is kept, a new variable that holds its chunks."""
        stores = {}
        for var, ties in dict.fromkeys(part for stage in self.plan.stages for part in stage.loaded):
            rows = [self.size] if self.plan.grid.has_rows(ties) else []
            shape = [self.most, *rows, *(size for size, tie in zip(ir.shape(var), ties) if not tie)]
            stores[var, ties] = ir.Var(ir.with_shape(var, shape).update(weak_type=False))
        return stores

    def reads(self, stage: Stage) -> list[ir.Var]:
        return [*(var for var, _ in stage.taken), *(self.stores[part] for part in stage.loaded)]

    def gives(self, stage: Stage) -> list[ir.Var]:
        return [*(var for var, _ in stage.outputs), *(self.stores[part] for part in self.plan.kept_by(stage))]

    def run(self, stage: Stage, flags: Any, values: ir.Values) -> list[Any]:
        """What a stage gives, from a matrix of flags for the groups and their rows."""
        outputs = [var for var, _ in stage.outputs]
        with FLAGGED_ROWS.scope():
            buffers = [lax.transpose(zeros_for_sums(var), self._order(var)) for var in outputs]
            kept = [ir.full_like(self.stores[part], 0) for part in self.plan.kept_by(stage)]
            start = _State(buffers, kept, ir.varying_like(jnp.int32(0), self.plan.flag_sources))
            end = self._groups(stage, flags, values, start)
            restored = (lax.transpose(x, np.argsort(self._order(var))) for x, var in zip(end.outputs, outputs))
            typed = [ir.with_weak_type(x.astype(ir.dtype(v)), ir.aval(v).weak_type) for x, v in zip(restored, outputs)]
        return [*typed, *end.kept]

    def _groups(self, stage: Stage, flags: Any, values: ir.Values, start: _State) -> _State:
        if len(flags) > 1:
            is_used = flags.any(1)
            used = list_flagged(is_used, len(flags))

            def one_group(i: Any, state: _State) -> _State:
                return self._group(stage, used[i], flags[used[i]], values, state)

            return lax.fori_loop(jnp.int32(0), is_used.sum(dtype=jnp.int32), one_group, start)
        if self.size < flags.size:
            return self._group(stage, 0, flags[0], values, start)
        # XLA would move all work out of a loop that has only one chunk to choose from.
        return lax.cond(flags.any(), lambda: self._group(stage, 0, flags[0], values, start), lambda: start)

    def _order(self, var: ir.Var) -> Sequence[int]:
        return reading_order(var, self.plan.graph)

    def _group(self, stage: Stage, group: Any, flags: Any, values: ir.Values, start: _State) -> _State:
        grid, size = self.plan.grid, self.size
        first = grid.flat_index(group, jnp.int32(0))
        shared = {(var, ties): _slice(values[var], ties, first) for var, ties in stage.taken if not grid.has_rows(ties)}
        chunks = FlaggedChunks(flags, size, grid.rows)

        def one_chunk(i: Any, state: _State) -> _State:
            index, is_real = grid.flat_index(group, chunks.positions(i)), chunks.is_real(i)
            parts = {(v, ties): _gather(values[v], ties, index) for v, ties in stage.taken if grid.has_rows(ties)}
            parts |= shared | {part: values[self.stores[part]][state.chunks] for part in stage.loaded}
            self._compute(stage, parts, is_real)
            outputs = [
                self._write(buffer, output, parts[output], index if grid.has_rows(output[1]) else first, is_real)
                for buffer, output in zip(state.outputs, stage.outputs)
            ]
            kept = [
                lax.dynamic_update_index_in_dim(store, parts[part], state.chunks, 0, allow_negative_indices=False)
                for store, part in zip(state.kept, self.plan.kept_by(stage))
            ]
            return _State(outputs, kept, state.chunks + 1)

        if size >= grid.rows:
            return one_chunk(jnp.int32(0), start)
        return chunks.loop(one_chunk, start)

    def _compute(self, stage: Stage, parts: dict[tuple[ir.Var, Ties], Any], is_real: Any) -> None:
        grid = self.plan.grid
        for cut in stage.steps:
            operands = [parts[x, ties] if isinstance(x, ir.Var) else x.val for x, ties in cut.operands]
            with ir.located_at(cut.eqn):
                if not grid.has_rows(cut.results[0]):
                    pairs = zip(operands, cut.operands)
                    operands = [only_flagged(x, 0, is_real) if grid.has_rows(ties) else x for x, (_, ties) in pairs]
                results = cuts.apply(cut, operands, grid, self.size, self.plan.graph)
            parts.update(zip(zip(cut.eqn.outvars, cut.results), results))

    def _write(self, buffer: Any, output: tuple[ir.Var, Ties], part: Any, index: Any, is_real: Any) -> Any:
        (var, ties), grid = output, self.plan.grid
        order, is_sum = self._order(var), self.plan.cuts[self.plan.graph.order.node_of[var]].is_sum(grid)
        rows, untied = [-1] if grid.has_rows(ties) else [], [axis for axis in order if not ties[axis]]
        have, want = rows + sorted(untied), rows + untied
        part = ir.with_weak_type(lax.transpose(part, list(map(have.index, want))).astype(buffer.dtype), False)
        ties = tuple(ties[axis] for axis in order)
        if grid.has_rows(ties):
            indices = [position(tie, index) for tie in ties if tie]
            return Rows(indices).put_real(buffer, _tied(ties), part, is_real, adds=is_sum)
        total = _slice(buffer, ties, index) + part if is_sum else part
        if not any(ties):
            return total
        return lax.dynamic_update_slice(buffer, lax.expand_dims(total, _tied(ties)), _starts(ties, index))


def _tied(ties: Ties) -> list[int]:
    return [axis for axis, tie in enumerate(ties) if tie]


def _starts(ties: Ties, index: Any) -> list[Any]:
    return [position(tie, index) if tie else jnp.int32(0) for tie in ties]


def _slice(value: Any, ties: Ties, index: Any) -> Any:
    if not any(ties):
        return value
    sizes = [1 if tie else size for size, tie in zip(value.shape, ties)]
    return lax.squeeze(lax.dynamic_slice(value, _starts(ties, index), sizes, allow_negative_indices=False), _tied(ties))


def _gather(value: Any, ties: Ties, index: Any) -> Any:
    axes, rows = _tied(ties), Rows([position(tie, index) for tie in ties if tie])
    return lax.squeeze(rows.take(value, tuple(axes), [value.shape[axis] for axis in axes]), [a + 1 for a in axes])
