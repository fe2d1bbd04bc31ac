"""The loop that runs one stage on the flagged rows, a group and a chunk at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.marks import FLAGGED_ROWS
from jaxpasses.analysis.maskings import Ties
from jaxpasses.analysis.parts import list_flagged
from jaxpasses.passes.zeros import cuts
from jaxpasses.passes.zeros.grids import position
from jaxpasses.passes.zeros.planning import Plan, Stage


@dataclasses.dataclass(frozen=True)
class Chunks:
    """A stage with `size` rows at a time. The last chunk of a group is filled with rows that count for nothing."""

    plan: Plan
    stage: Stage
    size: int

    def run(self, flags: Any, values: ir.Values) -> list[Any]:
        """The stage's outputs, given a matrix of flags for the groups and their rows."""
        outputs, groups = [var for var, _ in self.stage.outputs], self.plan.grid.groups
        with FLAGGED_ROWS.scope():
            buffers = [lax.transpose(_zeros(var), self._order(var)) for var in outputs]
            if groups > 1:
                is_used = flags.any(1)
                used = list_flagged(is_used, groups)

                def one_group(i: Any, buffers: list[Any]) -> list[Any]:
                    return self._group(used[i], flags[used[i]], values, buffers)

                buffers = lax.fori_loop(jnp.int32(0), is_used.sum(dtype=jnp.int32), one_group, buffers)
            elif self.size < flags.size:
                buffers = self._group(0, flags[0], values, buffers)
            else:  # XLA would move all work out of a loop that has only one chunk to choose from.
                buffers = lax.cond(flags.any(), lambda: self._group(0, flags[0], values, buffers), buffers.copy)
            restored = (lax.transpose(x, np.argsort(self._order(var))) for x, var in zip(buffers, outputs))
            return [x.astype(ir.dtype(var)) for x, var in zip(restored, outputs)]

    def _order(self, var: ir.Var) -> Sequence[int]:
        """XLA folds a transpose into a product, but not into a loop. So a result is gathered as its reader wants it."""
        graph, order = self.plan.graph, list(range(len(ir.shape(var))))
        while len(users := graph.users(var)) == 1 and users[0].primitive.name == "transpose":
            var, order = users[0].outvars[0], [order[axis] for axis in users[0].params["permutation"]]
        return order

    def _group(self, group: Any, flags: Any, values: ir.Values, buffers: list[Any]) -> list[Any]:
        grid, size = self.plan.grid, self.size
        first = grid.flat_index(group, jnp.int32(0))
        shared = {(var, ties): _slice(values[var], ties, first) for var, ties in self.stage.taken if grid.lead(ties) is None}
        count, listed = flags.sum(dtype=jnp.int32), list_flagged(flags, math.ceil(grid.rows / size) * size)

        def one_chunk(i: Any, buffers: list[Any]) -> list[Any]:
            rows = lax.dynamic_slice_in_dim(listed, i * size, size, allow_negative_indices=False)
            index, is_real = grid.flat_index(group, rows), i * size + lax.iota(jnp.int32, size) < count
            parts = dict(shared)
            for var, ties in self.stage.taken:
                if (var, ties) not in parts:
                    parts[var, ties] = self._gather(values[var], ties, index).reshape(grid.sizes(var, ties, size))
            self._compute(parts, is_real)
            return [
                self._write(buffer, var, ties, parts[var, ties], first if grid.lead(ties) is None else index, is_real)
                for buffer, (var, ties) in zip(buffers, self.stage.outputs)
            ]

        if size >= grid.rows:
            return one_chunk(jnp.int32(0), buffers)
        return lax.fori_loop(jnp.int32(0), (count + (size - 1)) // size, one_chunk, buffers)

    def _compute(self, parts: dict[tuple[ir.Var, Ties], Any], is_real: Any) -> None:
        grid = self.plan.grid
        for cut in self.stage.steps:
            operands = [parts[x, ties] if isinstance(x, ir.Var) else x.val for x, ties in cut.operands]
            with ir.located_at(cut.eqn):
                if cut.is_sum(grid) and grid.lead(cut.results[0]) is None:
                    operands = [_kept(x, grid.lead(ties), is_real) for x, (_, ties) in zip(operands, cut.operands)]
                results = cuts.apply(cut, operands, grid, self.size, self.plan.graph)
            parts.update(zip(zip(cut.eqn.outvars, cut.results), results))

    def _indexing(self, ties: Ties) -> ir.Indexing:
        """For slices that have the rows where the part has them, and lack its other tied axes."""
        tied, lead = tuple(axis for axis, tie in enumerate(ties) if tie), self.plan.grid.lead(ties)
        kept = [axis for axis, tie in enumerate(ties) if not tie or axis == lead]
        return ir.Indexing(tuple(i for i, axis in enumerate(kept) if axis != lead), tied, tied)

    def _gather(self, value: Any, ties: Ties, index: Any) -> Any:
        sizes = [1 if tie else size for size, tie in zip(value.shape, ties)]
        indices = jnp.stack([position(tie, index) for tie in ties if tie], 1)
        return lax.gather(value, indices, self._indexing(ties).for_gather(), sizes, mode="promise_in_bounds")

    def _write(self, buffer: Any, var: ir.Var, ties: Ties, part: Any, index: Any, is_real: Any) -> Any:
        grid, order = self.plan.grid, self._order(var)
        is_sum = self.plan.cuts[self.plan.graph.order.node_of[var]].is_sum(grid)
        lead, part = grid.lead(ties), ir.with_weak_type(lax.transpose(part, order).astype(buffer.dtype), False)
        ties = tuple(ties[axis] for axis in order)
        if lead is None:
            total = _slice(buffer, ties, index) + part if is_sum else part
            return lax.dynamic_update_slice(buffer, total, _starts(ties, index)) if any(ties) else total
        first = grid.lead(ties)
        single = [axis for axis, tie in enumerate(ties) if tie and axis != first]
        rows = lax.squeeze(part.swapaxes(first, order.index(lead)), single)
        indices = jnp.where(is_real[:, None], jnp.stack([position(tie, index) for tie in ties if tie], 1), -1)
        scatter = lax.scatter_add if is_sum else lax.scatter
        return scatter(buffer, indices, rows, self._indexing(ties).for_scatter(), mode="drop")


def _zeros(var: ir.Var) -> Any:
    """A product sums narrow floats as float32, and so must its chunks."""
    zeros = ir.with_weak_type(ir.full_like(var, 0), False)
    return zeros.astype(jnp.float32) if ir.has_dtype(var, jnp.floating) and ir.dtype(var).itemsize < 4 else zeros


def _starts(ties: Ties, index: Any) -> list[Any]:
    return [position(tie, index) if tie else jnp.int32(0) for tie in ties]


def _slice(value: Any, ties: Ties, index: Any) -> Any:
    if not any(ties):
        return value
    sizes = [1 if tie else size for size, tie in zip(value.shape, ties)]
    return lax.dynamic_slice(value, _starts(ties, index), sizes, allow_negative_indices=False)


def _kept(part: Any, lead: int | None, is_real: Any) -> Any:
    if lead is None:
        return part
    return jnp.where(lax.broadcast_in_dim(is_real, part.shape, [lead]), part, jnp.zeros_like(part))
