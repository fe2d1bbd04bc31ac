"""Which windows of a cache are worth compiling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis.demand.restriction import Restriction
from jaxpasses.targets.gain import Gain
from jaxpasses.targets.model import hoisting
from jaxpasses.targets.model.target import Target
from jaxpasses.targets.prices import layouts, loops

# An attention must take this many times what choosing its window does.
MIN_GAIN = 10.0

_SHORTEST_WINDOW = 32
_MOST_WINDOWS = 5
# To find the visible positions, pick a window, and fall back if it was not exact.
_BRANCHES_TO_CHOOSE, _KERNELS_TO_CHOOSE = 2, 6

MIN_GAIN_TO_SPLIT = 2.0
# A split loop is compiled again for each window. Reading its caches must be this share of the time, unless it is small.
LEAST_SHARE_TO_SPLIT = 0.2
# A cache's length is divided by these, and by as many of them as there is room for.
_DIVISORS = 4, 2, 16, 64
# To test an attention's largest scores, to hold a trip's carries back, and to test the masks.
_KERNELS_OF_AN_ATTENTION, _KERNELS_OF_A_TRIP, _KERNELS_OF_A_TEST = 1, 1, 4
_FEWEST_BLOCKS = 8


class DecodingWork(NamedTuple):
    """A loop, the equations of each attention and of their masks, and the carries that each trip selects."""

    loop: ir.Loop
    length: int
    attentions: Sequence[Sequence[ir.Eqn]]
    to_masks: Sequence[ir.Eqn]
    held_back: Sequence[ir.Var]
    follows_counters: bool


class Split(NamedTuple):
    """A scan makes `ahead` trips between two tests in a window, and `block` after the last window."""

    windows: Sequence[int]
    ahead: int = 1
    block: int = 1


def windowing(operands: Restriction, eqns: Sequence[ir.Eqn], results: Sequence[ir.Var], target: Target) -> Gain:
    """At best it reads next to nothing. At worst the cache is full, and it runs as it did."""
    timing = target.timing(operands.graph.jaxpr)
    choosing = _BRANCHES_TO_CHOOSE * target.branch + _KERNELS_TO_CHOOSE * target.kernel
    storing = hoisting.storing_anew([*ir.free_variables(eqns), *results], operands.graph, target)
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


def time_to_read(work: DecodingWork, target: Target) -> float:
    """The part of a trip that shrinks with the window."""
    eqns = dict.fromkeys(eqn for attention in work.attentions for eqn in attention)
    return target.work(work.loop.body, eqns)


def split(work: DecodingWork, given: Sequence[int] | None, room: float, target: Target) -> Split:
    """`room` is for so many more copies of the loop. The shortest window is kept in any case, to be priced."""
    loop, block = work.loop, 1
    if loop.is_scan:
        block = loops.block(_time_to_test(work, target), loop, target)
        most = max(loop.length // _FEWEST_BLOCKS, 1)
        block = block if block <= most else next((n for n in range(most, most // 2, -1) if loop.length % n == 0), most)
    bare = Split([], block if work.follows_counters else 1, block)
    if given is not None:
        return bare._replace(windows=[window for window in given if window < work.length])
    lengths = sorted(work.length // divisor for divisor in _DIVISORS[: max(int(room), 2)])
    lengths = [window for window in lengths if window >= _SHORTEST_WINDOW]
    paying = [window for window in lengths if _on_each_trip(work, window, bare, target).pays(MIN_GAIN_TO_SPLIT)]
    return bare._replace(windows=paying or lengths[:1])


def splitting(work: DecodingWork, split: Split, target: Target) -> Gain:
    """At best all trips fit the shortest window. At worst none fits any, and only the tests are added."""
    loop, trips = work.loop, work.loop.estimated_trips
    loss = len(split.windows) * _time_to_test(work, target)
    if loop.is_scan:
        loss += (2 + trips // split.block + trips % split.block) * target.branch
    trip = _on_each_trip(work, split.windows[0], split, target)
    return Gain(max(trips * trip.saving, target.element), trips * trip.cost + loss, loss)


def _on_each_trip(work: DecodingWork, window: int, split: Split, target: Target) -> Gain:
    kernels = _KERNELS_OF_AN_ATTENTION * len(work.attentions) + _KERNELS_OF_A_TRIP
    # A while loop has waited for the host before.
    testing = (_time_to_test(work, target) - (0 if work.loop.is_scan else target.branch)) / split.ahead
    cost = kernels * target.kernel + 3 * target.traffic(work.held_back) + testing
    return Gain(time_to_read(work, target) * (1 - window / work.length), cost)


def _time_to_test(work: DecodingWork, target: Target) -> float:
    return target.branch + _KERNELS_OF_A_TEST * target.kernel + target.work(work.loop.body, work.to_masks)


def _products(eqns: Sequence[ir.Eqn]) -> list[ir.Eqn]:
    return [eqn for eqn in eqns if eqn.primitive.name == "dot_general"]
