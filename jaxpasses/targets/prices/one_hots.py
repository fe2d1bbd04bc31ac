"""What it costs to index, where a program multiplies by a one-hot mask."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.targets.gain import Gain
from jaxpasses.targets.model import fusion, kernels
from jaxpasses.targets.model.target import Target
from jaxpasses.targets.prices import chunks

_SLOW_ON_A_TPU = "a TPU is slow to index, and such a product is often written for it on purpose"
_KERNELS_TO_INDEX = 3
# In cheap elementwise operations: to test one id, and to add one element in a scatter, which uses one core.
_TO_TEST, _TO_ADD = 60, 8


class IndexedRow(NamedTuple):
    """One position along some axes of a value, with all of its others."""

    atom: ir.Atom
    is_indexed: Sequence[bool]

    @property
    def size(self) -> int:
        return math.prod(size for size, indexed in zip(ir.shape(self.atom), self.is_indexed) if not indexed)

    def time_to_move(self, target: Target) -> float:
        counts = {axis: size for axis, size in enumerate(ir.shape(self.atom)) if self.is_indexed[axis]}
        return chunks.moving_a_row(self.atom, counts, target)


def _starting(target: Target) -> float:
    """A GPU's program finds the rows in the kernel that moves them."""
    return target.kernel * (1 if target.platform == "gpu" else _KERNELS_TO_INDEX)


def indexing(eqn: ir.Eqn, rows: Sequence[IndexedRow], count: int, scatters: bool, graph: Graph, target: Target) -> Gain:
    """For a product or a sum. `rows` describes its operands, and then its result."""
    timing, (*operands, result) = target.timing(graph.jaxpr), rows
    cost = _starting(target) + count * _TO_TEST * target.element
    cost += count * sum(row.time_to_move(target) for row in operands)
    if scatters:
        cost += target.traffic([result.atom]) + count * result.size * _TO_ADD * target.element
    largest = max(ir.size(row.atom) for row in rows)
    if target.platform == "tpu":
        return Gain.none(_SLOW_ON_A_TPU)
    if any(count * row.size > largest for row in rows):
        return Gain.none("the rows that would be gathered are larger than the operands")
    return Gain(timing.seconds(eqn), cost)


def writing(old: ir.Var, result: ir.Var, axes: Sequence[int], count: int, graph: Graph, target: Target) -> Gain:
    """A write saves the pass over a buffer only if it can be made in place."""
    row, timing = IndexedRow(old, [axis in axes for axis in range(len(ir.shape(old)))]), target.timing(graph.jaxpr)
    cost = _starting(target) + count * (_TO_TEST * target.element + row.time_to_move(target))
    is_stored = timing.is_stored(fusion.fusion_of(graph.jaxpr.jaxpr).in_memory_as(old)) and timing.is_stored(result)
    if target.platform == "tpu":
        return Gain.none(_SLOW_ON_A_TPU)
    if not is_stored or kernels.is_never_in_place(old, target):
        return Gain.none("the write could not be made in place")
    return Gain(target.traffic([old, result]), cost)
