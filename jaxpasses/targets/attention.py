"""Which windows of a cache are worth compiling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.regions import expansion
from jaxpasses.analysis.restriction import Restriction
from jaxpasses.targets import layouts
from jaxpasses.targets.gain import Gain
from jaxpasses.targets.target import Target

# An attention must take this many times what choosing its window does.
MIN_GAIN = 10.0

_SHORTEST_WINDOW = 32
_MOST_WINDOWS = 5
# To find the visible positions, pick a window, and fall back if it was not exact.
_BRANCHES_TO_CHOOSE, _KERNELS_TO_CHOOSE = 2, 6

# A model is compiled again for each shorter length, so it must be this share of the program's time.
LEAST_SHARE_TO_TRIM = 0.3
_SHORTEST_TO_TRIM = 32

MIN_GAIN_OF_BLOCKS = 3.0
# Products are slow on shorter blocks. A length is cut into at least so many, and usually at most so many.
_SHORTEST_BLOCK, _LONG_BLOCK = 48, 128
_LEAST_BLOCKS, _USUAL_BLOCKS = 4, 32
_MOST_WIDTHS = 3
# One more width must bring the work down to this share.
_WORTH_A_WIDTH = 0.94
# To list a block's keys, and to wake the threads of its products.
_KERNELS_OF_A_BLOCK = 100


def windowing(operands: Restriction, eqns: Sequence[ir.Eqn], results: Sequence[ir.Var], target: Target) -> Gain:
    """At best it reads next to nothing. At worst the cache is full, and it runs as it did."""
    timing = target.timing(operands.graph.jaxpr)
    choosing = _BRANCHES_TO_CHOOSE * target.branch + _KERNELS_TO_CHOOSE * target.kernel
    storing = timing.to_store([*ir.free_variables(eqns), *results])
    return Gain(timing.total(eqns) + _transposing(eqns, target), choosing, loss=choosing + storing)


def _transposing(eqns: Sequence[ir.Eqn], target: Target) -> float:
    copied = [dot.invars[layouts.larger_side(dot)] for dot in _products(eqns) if not layouts.reads_in_place(dot)]
    return target.storing(copied) if target.platform == "cpu" else 0.0


def has_few_queries(scores: ir.Atom, eqns: Sequence[ir.Eqn]) -> bool:
    """With so many that the scores outweigh half the cache, some see its end."""
    cache = max(ir.size(atom) for dot in _products(eqns) for atom in dot.invars)
    return 2 * ir.size(scores) <= cache


def windows(length: int, eqns: Sequence[ir.Eqn], allowance: float) -> list[int]:
    """Lengths in even ratios, shortest first, whose code has about `allowance` equations or fewer."""
    # A window is a copy, so half the length pays only where the whole would be copied too.
    longest = length // (4 if all(map(layouts.reads_in_place, _products(eqns))) else 2)
    count = min(max(int(allowance / len(eqns)), 1), _MOST_WINDOWS)
    doublings = math.log2(max(longest / _SHORTEST_WINDOW, 1))
    ratio = 2 ** max(1, math.ceil(doublings / max(count - 1, 1) - 0.5))
    lengths = [longest // ratio**i for i in reversed(range(count))]
    return [window for window in lengths if window >= _SHORTEST_WINDOW]


class Blocks(NamedTuple):
    """The queries and the keys in a block, and the numbers of blocks of keys that have code of their own."""

    queries: int
    keys: int
    widths: Sequence[int]


class TiledWork(NamedTuple):
    """The equations that go, those that each stage runs on a tile, and what they read and give whole."""

    graph: Graph
    replaced: Sequence[ir.Eqn]
    stages: Sequence[Sequence[ir.Eqn]]
    taken: Sequence[ir.Var]
    outputs: Sequence[ir.Var]
    scores: ir.Var


def has_many_scores(scores: ir.Var) -> bool:
    return ir.has_static_shape(scores) and sorted((0, 0, *ir.shape(scores)))[-2] >= _LEAST_BLOCKS * _SHORTEST_BLOCK


def block_sizes(queries: int, keys: int, longest: int | None) -> tuple[int, int] | None:
    """Sizes that divide the two lengths."""

    def size(length: int) -> int | None:
        most = min(longest, length // 2) if longest else min(max(length // _USUAL_BLOCKS, _LONG_BLOCK), length // _LEAST_BLOCKS)
        return next((n for n in range(most, 0 if longest else _SHORTEST_BLOCK - 1, -1) if length % n == 0), None)

    found = size(queries), size(keys)
    return (found[0], found[1]) if found[0] and found[1] else None


def widths(most_seen: np.ndarray, is_fixed: bool, most_widths: float) -> list[int]:
    """Fewer blocks of keys than all, shortest first. With a fixed mask they are those that waste the least."""
    count, chosen, blocks = min(max(int(most_widths), 1), _MOST_WIDTHS), list[int](), most_seen.shape[1]
    needed = most_seen.sum(1)
    if not is_fixed:
        longest = needed.max() if needed.max() < blocks else blocks * 5 // 8
        return sorted({math.ceil(longest * share) for share in (1, 0.6, 0.35)[:count]} - {0, blocks})

    def computed(widths: Sequence[int]) -> int:
        return int(_rounded_up(needed, widths, blocks).sum())

    candidates = sorted(set(needed.tolist()) - {0, blocks})
    while candidates and len(chosen) < count:
        best = min(candidates, key=lambda width: computed([*chosen, width]))
        if computed([*chosen, best]) > _WORTH_A_WIDTH * computed(chosen):
            break
        chosen.append(best)
    return sorted(chosen)


def _rounded_up(needed: np.ndarray, widths: Sequence[int], blocks: int) -> np.ndarray:
    options = np.array([*sorted(widths), blocks])
    return np.where(needed == 0, blocks, options[np.searchsorted(options, needed)])


def blocking(work: TiledWork, blocks: Blocks, most_seen: np.ndarray, is_fixed: bool, target: Target) -> Gain:
    """At worst a mask shows all that it may."""
    timing, (rows, columns) = target.timing(work.graph.jaxpr), most_seen.shape
    whole, steps = timing.total(work.replaced), [eqn for stage in work.stages for eqn in stage]
    tiled = timing.total(steps)
    if target.platform == "cpu":
        # Whole scores are written to new memory, where tiles reuse a little that is at hand.
        large = [eqn.outvars[0] for eqn in work.replaced if ir.size(eqn.outvars[0]) >= ir.size(work.scores)]
        whole += target.fresh_byte * sum(ir.nbytes(var) for var in large if timing.is_stored(var)) * (1 - 1 / rows)
    each_block = len(work.stages) * (target.branch + _KERNELS_OF_A_BLOCK * target.kernel) + len(steps) * target.kernel
    cost = rows * each_block + timing.to_store(work.taken) + target.storing(work.outputs)
    worst_share = _rounded_up(most_seen.sum(1), blocks.widths, columns).mean() / columns
    best_share = worst_share if is_fixed else blocks.widths[0] / columns
    worst = tiled * worst_share + cost - whole
    return Gain(max(whole - tiled * best_share, target.element), cost, loss=max(worst, 0))


def caching(loop: ir.Loop, dear: Sequence[ir.Eqn], length: int, target: Target) -> Gain:
    """One pass over all positions fills the caches. Each trip then computes one, but still reads all weights."""
    whole, trips = target.timing(loop.body).total(dear), loop.estimated_trips
    starts = target.starts_only.timing(loop.body).total(dear)
    one_position = starts + max(whole / length, target.traffic(ir.free_variables(dear)))
    cost = whole + 2 * target.branch + trips * _KERNELS_TO_CHOOSE * target.kernel
    return Gain(max(trips * (whole - one_position), target.element), cost)


def may_be_self_attention(scores: ir.Var) -> bool:
    sizes = ir.shape(scores)
    return ir.has_static_shape(scores) and any(size >= _SHORTEST_TO_TRIM and sizes.count(size) > 1 for size in sizes)


def shorter_lengths(length: int, most: float) -> list[int]:
    """Each is one more copy of the model, so a large one gets only the first."""
    quarters = [2, 1, 3][: max(int(most), 1)]
    return sorted(length * quarter // 4 for quarter in quarters)


def trimming(graph: Graph, cut: Sequence[ir.Eqn], eqns: Sequence[ir.Eqn], results: Sequence[ir.Var], target: Target) -> Gain:
    """Half of the length is taken to be padding. With none, the short path's results are made for nothing."""
    timing, inputs = target.timing(graph.jaxpr), [var for var in ir.free_variables(eqns) if not expansion(var, graph)]
    cost = _BRANCHES_TO_CHOOSE * target.branch + _KERNELS_OF_A_BLOCK * target.kernel
    cost += timing.to_store([*inputs, *results]) + target.traffic(results)
    work = timing.total(cut) - target.starts_only.timing(graph.jaxpr).total(cut)
    return Gain(max(min(work / 2, work - target.traffic(inputs)), target.element), cost, loss=cost)


def _products(eqns: Sequence[ir.Eqn]) -> list[ir.Eqn]:
    return [eqn for eqn in eqns if eqn.primitive.name == "dot_general"]
