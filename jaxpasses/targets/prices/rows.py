"""What it costs to run work on the flagged rows of some groups, a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.placement import Ties
from jaxpasses.targets.model import kernels
from jaxpasses.targets.model.target import Target
from jaxpasses.targets.prices import chunks
from jaxpasses.targets.prices.chunks import ChunkCosts

# Work under a branch is compiled twice, and must be this share of the program's time. Other work is only wrapped.
LEAST_SHARE_UNDER_A_BRANCH, LEAST_SHARE = 0.2, 0.001

# In cheap elementwise operations: the least work for one flag.
_LEAST_WORK = 1000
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


def is_worth_planning(seconds: float, flags: int, target: Target) -> bool:
    return seconds >= _LEAST_WORK * target.element * flags and seconds > chunks.listing(flags, target)


def is_worth_keeping(eqn: ir.Eqn) -> bool:
    """Whether storing a result for the backward pass is faster than computing it again."""
    return eqn.primitive.name in _MATRIX_PRODUCTS and kernels.depth(eqn) >= _LEAST_DEPTH_TO_KEEP


def keeping(products: Sequence[ir.Var], size: int, target: Target) -> ChunkCosts:
    return ChunkCosts(per_row=(target.storing(products) + target.traffic(products)) / size)


def stage_costs(stage: Work, groups: int, rows: int, graph: Graph, target: Target) -> ChunkCosts:
    (eqns, taken, outputs), timing = stage, target.in_chunks.timing(graph.jaxpr)
    products = [eqn for eqn in eqns if eqn.primitive.name in _MATRIX_PRODUCTS]
    starts = target.starts_only.timing(graph.jaxpr).total(eqns)
    # A product's time for reading its matrix falls on each chunk, and not on each row.
    multiplying = sum(min(kernels.arithmetic(eqn, target), timing.in_full([eqn])) for eqn in products)
    work = timing.in_full(eqns) - timing.in_full(products) + multiplying
    moved = [one for one in (*taken, *outputs) if one.has_rows]
    shared = [one for one in taken if not one.has_rows]
    sums = [one for one in outputs if not one.has_rows]
    rereads = 1 if rows == 1 else chunks.REREADS

    per_chunk = chunks.fixed_cost(starts, sum(map(ir.code_size, eqns)), [], target) + len(moved) * target.kernel
    per_chunk += rereads * target.byte * _bytes_of_one(shared)
    per_chunk += (target.fresh_byte + 3 * target.byte) * _bytes_of_one(sums)
    sliced = _bytes_of_one(one for one in shared if any(one.ties))
    per_group = chunks.listing(rows, target) + target.branch + (rows > 1) * 2 * target.byte * sliced
    start = chunks.counting(groups * rows, target) + target.traffic(one.var for one in outputs)
    start += timing.to_store(one.var for one in taken)
    per_row = max(work - starts, 0) / (groups * rows) + sum(_time_to_move(one, target) for one in moved)
    return ChunkCosts(start, per_group, per_chunk, per_row)


def _bytes_of_one(values: Iterable[Moved]) -> float:
    return sum(ir.nbytes(one.var) / _tied_size(one) for one in values)


def _tied_size(one: Moved) -> int:
    return math.prod(size for size, tie in zip(ir.shape(one.var), one.ties) if tie)


def _time_to_move(one: Moved, target: Target) -> float:
    counts = {axis: ir.shape(one.var)[axis] for axis, tie in enumerate(one.ties) if tie}
    return chunks.moving_a_row(one.var, counts, target)
