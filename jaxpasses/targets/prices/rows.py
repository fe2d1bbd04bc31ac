"""What it costs to run work on the flagged rows of some groups, a chunk at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.placement import Ties
from jaxpasses.targets.model import kernels
from jaxpasses.targets.model.target import Target
from jaxpasses.targets.prices import lanes

# A mask that nothing bounds is taken to flag this share of its rows.
_USUAL_SHARE = 1 / 6
# Work under a branch is compiled twice, and must be this share of the program's time. Other work is only wrapped.
LEAST_SHARE_UNDER_A_BRANCH, LEAST_SHARE = 0.05, 0.001
# Estimates are rough, and work that runs whole keeps more cores busy than a chunk does.
MARGIN = 0.8

# In cheap elementwise operations: the least work for one flag, and the time to index one value for one row.
_LEAST_WORK, _TO_INDEX = 1000, 40
# With more for each row than this many times the whole work's, moving the data takes longer than using it.
_MOST_SLOWDOWN = 4
_VECTOR = 8
_MATRIX_PRODUCTS = frozenset({"conv_general_dilated", "dot_general"})
_LEAST_DEPTH_TO_KEEP = 64


class Moved(NamedTuple):
    """A value that enters or leaves a loop. With `has_rows` each chunk moves some of it, and else each group."""

    var: ir.Var
    ties: Ties
    has_rows: bool


class Work(NamedTuple):
    eqns: Sequence[ir.Eqn]
    taken: Sequence[Moved]
    outputs: Sequence[Moved]


@dataclasses.dataclass(frozen=True)
class RowCosts:
    """Seconds, for one stage or for the sum of several."""

    start: float = 0.0
    per_group: float = 0.0
    per_chunk: float = 0.0
    per_row: float = 0.0

    def __add__(self, other: RowCosts) -> RowCosts:
        return RowCosts(*(a + b for a, b in zip(dataclasses.astuple(self), dataclasses.astuple(other))))

    def time(self, flagged: float, groups: int, rows: int, chunk: int) -> float:
        """For flags that are spread over the groups, so that each has a chunk that is half empty."""
        used = min(groups, flagged)
        chunks = min(max(flagged / chunk + used * (chunk - 1) / (2 * chunk), used), used * math.ceil(rows / chunk))
        return self.start + used * self.per_group + chunks * self.chunk_time(chunk)

    def chunk_time(self, chunk: int) -> float:
        return self.per_chunk + chunk * self.per_row

    def best_chunk(self, flagged: float, groups: int, rows: int) -> int:
        """Large chunks read shared operands less often, and small ones waste fewer rows."""
        each = max(flagged / groups, 1)
        balanced = math.sqrt(2 * each * self.per_chunk / self.per_row) if self.per_row else each
        # Groups that are filled at random hold a little more or less, which should not take one more chunk.
        chunk = (each + 2 * math.sqrt(each - 1)) / max(each // max(balanced, 1), 1)
        return min(_VECTOR * math.ceil(chunk / _VECTOR) if chunk > _VECTOR else math.ceil(chunk), rows)

    def most_chunks(self, whole: float, groups: int, chunk: int) -> int:
        """How many chunks still beat the work that takes `whole`."""
        time = MARGIN * whole - self.start
        each_in_a_new_group = time / (self.per_group + self.chunk_time(chunk))
        return int(max(each_in_a_new_group, (time - groups * self.per_group) / self.chunk_time(chunk)))

    def moves_too_much(self, whole: float, size: int) -> bool:
        return self.per_row * size > _MOST_SLOWDOWN * whole


def is_worth_planning(seconds: float, flags: int, target: Target) -> bool:
    return seconds >= _LEAST_WORK * target.element * flags and seconds > lanes.listing(flags, target)


def is_worth_keeping(eqn: ir.Eqn) -> bool:
    """Whether storing a result for the backward pass is faster than computing it again."""
    return eqn.primitive.name in _MATRIX_PRODUCTS and kernels.depth(eqn) >= _LEAST_DEPTH_TO_KEEP


def keeping(products: Sequence[ir.Var], size: int, target: Target) -> RowCosts:
    return RowCosts(per_row=(target.storing(products) + target.traffic(products)) / size)


def expected_flags(most: float, size: int) -> float:
    """Flags that ids choose are taken to be as many as they can be, and others to be few."""
    return most if 2 * most <= size else _USUAL_SHARE * size


def stage_costs(stage: Work, groups: int, rows: int, graph: Graph, target: Target) -> RowCosts:
    (eqns, taken, outputs), timing = stage, target.timing(graph.jaxpr)
    products = [eqn for eqn in eqns if eqn.primitive.name in _MATRIX_PRODUCTS]
    starts = target.starts_only.timing(graph.jaxpr).total(eqns)
    # A product's time for reading its matrix falls on each chunk, and not on each row.
    work = timing.in_full(eqns) - timing.in_full(products) + sum(kernels.arithmetic(eqn, target) for eqn in products)
    moved = [one for one in (*taken, *outputs) if one.has_rows]
    shared = [one for one in taken if not one.has_rows]
    sums = [one for one in outputs if not one.has_rows]
    rereads = 1 if rows == 1 else lanes.REREADS

    per_chunk = lanes.fixed_cost(starts, sum(map(ir.code_size, eqns)), [], target) + len(moved) * target.kernel
    per_chunk += rereads * target.byte * _bytes_of_one(shared)
    per_chunk += (target.fresh_byte + 3 * target.byte) * _bytes_of_one(sums)
    sliced = _bytes_of_one(one for one in shared if any(one.ties))
    per_group = lanes.listing(rows, target) + target.branch + (rows > 1) * 2 * target.byte * sliced
    start = lanes.counting(groups * rows, target) + target.traffic(one.var for one in outputs)
    start += timing.to_store(one.var for one in taken)
    per_row = max(work - starts, 0) / (groups * rows) + sum(_time_to_move(one, target) for one in moved)
    return RowCosts(start, per_group, per_chunk, per_row)


def _bytes_of_one(values: Iterable[Moved]) -> float:
    return sum(ir.nbytes(one.var) / _tied_size(one) for one in values)


def _tied_size(one: Moved) -> int:
    return math.prod(size for size, tie in zip(ir.shape(one.var), one.ties) if tie)


def _time_to_move(one: Moved, target: Target) -> float:
    last = max(axis for axis, tie in enumerate(one.ties) if tie)
    runs = ir.size(one.var) / _tied_size(one) / ir.count(ir.shape(one.var)[last + 1 :])
    return target.storing([one.var]) / _tied_size(one) + kernels.jumping(runs, target) + _TO_INDEX * target.element
