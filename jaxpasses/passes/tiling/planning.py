"""Decide what each loop over a region's blocks computes. A large value is made again by every loop that needs it."""

from __future__ import annotations

import collections
import dataclasses
import heapq
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.passes.tiling.cuts import Cut
from jaxpasses.passes.tiling.regions import Region

# A block is computed with at most so many positions of its neighbours.
_WIDEST_HALO = 16


class Span(NamedTuple):
    """The part of a value that a block needs: `unit` positions for each of its own, with both ends then moved."""

    unit: int
    low: int = 0
    high: int = 0


class Step(NamedTuple):
    """One equation of a loop.

    Attributes:
        reads: For each operand that is cut, the part of it that is read.
    """

    cut: Cut
    span: Span
    reads: Sequence[Span | None]


@dataclasses.dataclass(frozen=True)
class BlockLoop:
    """A loop over `count` positions.

    Attributes:
        taken: The values that it reads from outside, a block of an axis at a time.
        shared: Those that each block reads whole.
    """

    count: int
    steps: Sequence[Step]
    outputs: Sequence[ir.Var]
    taken: Sequence[tuple[ir.Atom, int]]
    shared: Sequence[ir.Atom]

    @property
    def reads(self) -> list[ir.Var]:
        return ir.variables([*(atom for atom, _ in self.taken), *self.shared])

    @property
    def eqns(self) -> list[ir.Eqn]:
        return [step.cut.eqn for step in self.steps]


class Stage(NamedTuple):
    """The nodes of one level, and the loops that stand for them."""

    nodes: Sequence[int]
    loops: Sequence[BlockLoop]

    @property
    def outputs(self) -> list[ir.Var]:
        return [var for loop in self.loops for var in loop.outputs]


def plan(region: Region) -> list[Stage] | None:
    """None if some loop would have only one block."""
    order, by_level, stages = region.graph.order, collections.defaultdict(list), []
    for node in sorted(region.cuts):
        by_level[region.levels[node]].append(node)
    needed = set(order.escaping(region.cuts))
    for level in sorted(by_level, reverse=True):
        outputs = [var for node in by_level[level] for var in order.eqns[node].outvars if var in needed]
        loops = [_loop(region, level, group, count, needed) for count, group in _groups(outputs, region).items()]
        if not all(loops):
            return None
        stages.append(Stage(by_level[level], list(filter(None, loops))))
        needed.update(var for loop in stages[-1].loops for var in loop.reads)
    return stages[::-1]


def _groups(outputs: Sequence[ir.Var], region: Region) -> dict[int, list[ir.Var]]:
    """By their number of positions, the outputs that share a loop. Differences are one shorter than other values."""
    groups = collections.defaultdict(list)
    for var in outputs:
        groups[region.cuts[region.graph.order.node_of[var]].blocks].append(var)
    return {common: list(outputs)} if (common := math.gcd(*groups)) > 1 else groups


def _loop(
    region: Region, level: int, outputs: Sequence[ir.Var], count: int, stored: Collection[ir.Var]
) -> BlockLoop | None:
    if count < 2:
        return None
    order, wanted = region.graph.order, _Wanted(region)
    for node in order.producers(outputs):
        wanted.add(region.cuts[node], Span(region.cuts[node].lengths[0] // count))
    steps, taken, shared = [], [], []
    while wanted:
        cut, span = wanted.pop()
        is_fine = cut.shift is not None or set(cut.lengths) == {cut.blocks}
        is_aligned = not span.low and not span.high and span.unit * count == cut.lengths[0]
        if span.high - span.low > _WIDEST_HALO or not (is_fine or is_aligned):
            return None
        if not is_fine and cut.blocks % count:
            return _loop(region, level, outputs, math.gcd(count, cut.blocks), stored)
        reads: list[Span | None] = []
        for atom, axis in zip(cut.eqn.invars, cut.operands):
            if axis is None:
                reads.append(None)
                shared.append(atom)
                continue
            shift, maker = cut.shift or 0, region.maker(atom, axis)
            read = (
                Span(span.unit, span.low + shift, span.high + shift) if is_fine else Span(ir.shape(atom)[axis] // count)
            )
            reads.append(read)
            if maker is not None and (region.levels[maker] == level or (region.is_large(atom) and atom not in stored)):
                wanted.add(region.cuts[maker], read)
            elif afresh := region.afresh(atom, axis):
                wanted.add(afresh, read)
            else:
                taken.append((atom, axis))
        steps.append(Step(cut, span, reads))
    return BlockLoop(count, steps[::-1], outputs, taken, shared)


class _Wanted:
    """The parts that are still to be made. The latest equation comes first, when all of its readers have asked."""

    def __init__(self, region: Region) -> None:
        self._order = region.graph.order
        self._spans: dict[tuple[Cut, int], Span] = {}
        self._heap: list[tuple[int, int, Cut, int]] = []

    def __bool__(self) -> bool:
        return bool(self._heap)

    def add(self, cut: Cut, span: Span) -> None:
        if (cut, span.unit) not in self._spans:
            heapq.heappush(self._heap, (-self._order.node(cut.eqn), len(self._spans), cut, span.unit))
        other = self._spans.get((cut, span.unit), span)
        self._spans[cut, span.unit] = Span(span.unit, min(span.low, other.low), max(span.high, other.high))

    def pop(self) -> tuple[Cut, Span]:
        *_, cut, unit = heapq.heappop(self._heap)
        return cut, self._spans[cut, unit]
