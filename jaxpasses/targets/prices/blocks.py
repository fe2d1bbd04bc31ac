"""Which blocks of an attention's scores are worth code of their own."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.targets.gain import Gain
from jaxpasses.targets.model.rates import LARGEST_REUSED
from jaxpasses.targets.model.target import Target

_MIN_GAIN = 3.0
# An accelerator's rates are its peaks, so there a saving is already on the low side.
_MIN_GAIN_AT_PEAK_RATES = 1.2
# Products are slow on shorter blocks. A length is cut into at least so many, and usually at most so many.
_SHORTEST_BLOCK, _LONG_BLOCK = 48, 128
_LEAST_BLOCKS, _USUAL_BLOCKS = 4, 32
_MOST_WIDTHS = 3
# Each tile copies its keys, and its products are small. A block runs with a few more keys than it sees.
_SLOWDOWN_OF_TILES, _ROUNDING_OF_WIDTHS = 1.5, 1.25
# In cheap elementwise operations: to read one flag of a mask.
_TO_SCAN = 4
# One more width must bring the work down to this share.
_WORTH_A_WIDTH = 0.94
# To list a block's keys, and to wake the threads of its products.
_KERNELS_OF_A_BLOCK = 100
# To cut out a group's queries, keys and values and to test its scores, and to find the blocks that have failed.
_KERNELS_OF_A_GROUP, _KERNELS_TO_FALL_BACK = 4, 6
# More groups need less memory. They may spend this share of the time that is saved.
_MOST_GROUPS, _SHARE_FOR_GROUPS = 8, 0.5


class Blocks(NamedTuple):
    """The queries and the keys in a block, and the numbers of blocks of keys that have code of their own.

    Attributes:
        groups: In the place of `widths`, runs of blocks of queries that are each computed at once. A group has a row
            for each block, with the numbers of its blocks of keys.
    """

    queries: int
    keys: int
    widths: Sequence[int]
    groups: Sequence[np.ndarray] = ()


class TiledWork(NamedTuple):
    """The equations that go, those that each stage runs on a tile, and what they read and give whole."""

    graph: Graph
    replaced: Sequence[ir.Eqn]
    stages: Sequence[Sequence[ir.Eqn]]
    taken: Sequence[ir.Var]
    outputs: Sequence[ir.Var]
    scores: ir.Var
    pairs: int
    keeps_original: bool


def min_gain(target: Target) -> float:
    return _MIN_GAIN if target.platform == "cpu" else _MIN_GAIN_AT_PEAK_RATES


def has_many_scores(scores: ir.Var) -> bool:
    return ir.has_static_shape(scores) and sorted((0, 0, *ir.shape(scores)))[-2] >= _LEAST_BLOCKS * _SHORTEST_BLOCK


def block_sizes(queries: int, keys: int, longest: int | None) -> tuple[int, int] | None:
    """Sizes that divide the two lengths."""

    def size(length: int) -> int | None:
        most = (
            min(longest, length // 2)
            if longest
            else min(max(length // _USUAL_BLOCKS, _LONG_BLOCK), length // _LEAST_BLOCKS)
        )
        return next((n for n in range(most, 0 if longest else _SHORTEST_BLOCK - 1, -1) if length % n == 0), None)

    found = size(queries), size(keys)
    return (found[0], found[1]) if found[0] and found[1] else None


def widths(most_seen: np.ndarray, is_fixed: bool, most_widths: float) -> list[int]:
    """Fewer blocks of keys than all, shortest first. With a fixed mask they are those that waste the least."""
    count, chosen, blocks = int(min(max(most_widths, 1), _MOST_WIDTHS)), list[int](), most_seen.shape[1]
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


def groups(work: TiledWork, seen: np.ndarray, most_groups: float, target: Target) -> list[np.ndarray]:
    """For a fixed mask, where a loop over the blocks would wait for the host on each trip."""

    def cut_into(count: int) -> list[np.ndarray]:
        runs = np.array_split(seen, count)
        return [np.argsort(~run, axis=1, kind="stable")[:, : max(run.sum(1).max(), 1)] for run in runs]

    counts = [count for count in (1, 2, 4, _MOST_GROUPS) if count <= min(max(most_groups, 1), len(seen))]
    options = list(map(cut_into, counts))
    gains = [_in_groups(work, option, seen, target) for option in options]
    starting = _starting_a_group(work, target)
    cheap = [one for one, gain in zip(options, gains) if len(one) * starting <= _SHARE_FOR_GROUPS * gain.saving]
    return cheap[-1] if cheap else options[0]


def _in_groups(work: TiledWork, groups: Sequence[np.ndarray], seen: np.ndarray, target: Target) -> Gain:
    timing = target.timing(work.graph.jaxpr)
    steps, share = [eqn for stage in work.stages for eqn in stage], sum(group.size for group in groups) / seen.size
    tiled = _SLOWDOWN_OF_TILES * share * target.work(work.graph.jaxpr, steps)
    falling_back = len(work.stages) * (target.branch + _KERNELS_TO_FALL_BACK * target.kernel)
    cost = len(groups) * _starting_a_group(work, target) + falling_back + target.storing(work.outputs)
    return Gain(max(timing.total(work.replaced) - tiled, target.element), cost + timing.to_store(work.taken))


def _starting_a_group(work: TiledWork, target: Target) -> float:
    starts = target.starts_only.timing(work.graph.jaxpr)
    return sum(starts.total(stage) + _KERNELS_OF_A_GROUP * target.kernel for stage in work.stages)


def _rounded_up(needed: np.ndarray, widths: Sequence[int], blocks: int) -> np.ndarray:
    options = np.array([*sorted(widths), blocks])
    return np.where(needed == 0, blocks, options[np.searchsorted(options, needed)])


def blocking(work: TiledWork, blocks: Blocks, most_seen: np.ndarray, is_fixed: bool, target: Target) -> Gain:
    """At worst a mask shows all that it may."""
    if blocks.groups:
        return _in_groups(work, blocks.groups, most_seen, target)
    timing, (rows, columns) = target.timing(work.graph.jaxpr), most_seen.shape
    whole, steps = timing.total(work.replaced), [eqn for stage in work.stages for eqn in stage]
    tiled = _SLOWDOWN_OF_TILES * target.in_chunks.timing(work.graph.jaxpr).total(steps)
    large = [eqn.outvars[0] for eqn in work.replaced if ir.size(eqn.outvars[0]) >= ir.size(work.scores)]
    stored = sum(ir.nbytes(var) for var in large if timing.is_stored(var))
    if target.platform == "cpu" and stored > LARGEST_REUSED:
        whole += target.allocating(stored)
    each_block = len(work.stages) * (target.branch + _KERNELS_OF_A_BLOCK * target.kernel) + len(steps) * target.kernel
    cost = rows * each_block + timing.to_store(work.taken) + target.storing(work.outputs)
    worst_share = _rounded_up(most_seen.sum(1), blocks.widths, columns).mean() / columns
    best_share = worst_share if is_fixed else blocks.widths[0] / columns
    if work.keeps_original:
        loss = target.branch + timing.to_store([*work.taken, *work.outputs]) + _TO_SCAN * target.element * work.pairs
    else:
        loss = max(tiled * worst_share + cost - whole, 0)
    return Gain(max(whole - tiled * best_share, target.element), cost, loss)


def most_blocks_to_gain(blocks: int) -> int:
    """With more of them seen, the original is faster."""
    return int(blocks / _SLOWDOWN_OF_TILES / _ROUNDING_OF_WIDTHS)


def is_faster_in_tiles(scores: ir.Var, target: Target) -> bool:
    """Whether tiles win even if the mask hides nothing."""
    return target.platform == "cpu" and ir.nbytes(scores) >= LARGEST_REUSED
