"""The predicted time of one symbolic trace at any sizes, and the bucket that suits them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping

import jax

from jaxpasses import ir, targets
from jaxpasses.shapes import expressions
from jaxpasses.shapes.buckets import Ranges, halved
from jaxpasses.targets.prices import sized


class Costs:
    """They follow from the program and its calls, so every process of a job decides alike."""

    def __init__(self, symbolic: ir.Jaxpr) -> None:
        self.target = targets.for_platform(jax.default_backend())
        terms = sized.terms(symbolic, self.target)
        self._terms = [(seconds, list(map(expressions.of, sides))) for sides, seconds in terms.items()]
        self.compiling = sized.compiling(symbolic)
        self._served_sizes, self._served_seconds = 0, 0.0

    def seconds(self, sizes: Mapping[str, int]) -> float:
        return sum(seconds * math.prod(side.at(sizes) for side in sides) for seconds, sides in self._terms)

    def note(self, sizes: Mapping[str, int]) -> None:
        """Count a size that is being served."""
        self._served_sizes += 1
        self._served_seconds += self.seconds(sizes)

    def borrowed(self, compiled: Iterable[Ranges], sizes: Mapping[str, int]) -> Ranges | None:
        """A larger bucket that will do for `sizes`, because its padding takes little beside the usual call."""

        def seconds(ranges: Ranges) -> float:
            return self.seconds({name: most for name, (_, most) in ranges.items()})

        larger = [ranges for ranges in compiled if all(sizes[name] <= most for name, (_, most) in ranges.items())]
        if not larger or not self._served_sizes:
            return None
        best, usual = min(larger, key=seconds), self._served_seconds / self._served_sizes
        return best if sized.is_worth_borrowing(seconds(best) - self.seconds(sizes), usual) else None

    def narrowed(self, ranges: Ranges, sizes: Mapping[str, int], names: Collection[str]) -> Ranges:
        """Split the ranges of some names for as long as their padding takes too long.

        Each step looks only at the ranges, so all sizes that end in one bucket agree on it.
        """
        ranges, split = dict(ranges), set[str]()
        while True:
            least, most = ({name: bounds[i] for name, bounds in ranges.items()} for i in (0, 1))
            options = [name for name in names if halved(ranges[name], sizes[name]) != ranges[name]]
            if not options:
                return ranges
            name = min(options, key=lambda name: self.seconds(most | {name: least[name]}))
            growth = math.prod(most.values()) / math.prod(least.values())
            times = self.seconds(least), self.seconds(most), self.compiling
            if not sized.is_worth_splitting(*times, is_first=name not in split, growth=growth):
                return ranges
            ranges[name] = halved(ranges[name], sizes[name])
            split.add(name)
