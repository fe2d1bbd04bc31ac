"""Which windows of a cache are worth compiling."""

from __future__ import annotations

import math
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis.restriction import Restriction
from jaxpasses.targets import hoisting, layouts
from jaxpasses.targets.gain import Gain
from jaxpasses.targets.target import Target

# An attention must take this many times what choosing its window does.
MIN_GAIN = 10.0

_SHORTEST_WINDOW = 32
_MOST_WINDOWS = 5
# To find the visible positions, pick a window, and fall back if it was not exact.
_BRANCHES_TO_CHOOSE, _KERNELS_TO_CHOOSE = 2, 6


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


def _products(eqns: Sequence[ir.Eqn]) -> list[ir.Eqn]:
    return [eqn for eqn in eqns if eqn.primitive.name == "dot_general"]
