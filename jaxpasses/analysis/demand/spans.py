"""Which positions of an array are meant, where that is known up to some run-time indices."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping

from jaxpasses import ir


@dataclasses.dataclass(frozen=True)
class Origin:
    """A run-time position: a scalar index, or one column of the indices of a gather.

    It is `clip(index, low, high) // divisor % modulus`.

    Attributes:
        dims: The axes of `indices` along which it varies. Each of its values then stands for a row.
        counts_from: If it is just the position along its one dim, the number that is added to that.
    """

    indices: ir.Var
    column: int | None
    low: int
    high: int
    dims: tuple[int, ...] = ()
    counts_from: int | None = None
    divisor: int = 1
    modulus: int | None = None

    @property
    def bounds(self) -> tuple[int, int]:
        if self.modulus is not None:
            return 0, self.modulus - 1
        return self.low, self.high

    def digit(self, divisor: int, modulus: int) -> Origin:
        """The position along one of several axes that were flattened into this one."""
        return dataclasses.replace(self, counts_from=None, divisor=self.divisor * divisor, modulus=modulus)


@dataclasses.dataclass(frozen=True)
class Span:
    """`size` of `count` positions, `step` apart. The first is `start + scale * origin`.

    After a reshape an axis may hold `outer` runs of all positions, and each position may be a block of elements.
    Behind a padding, run-time positions may overhang the ends. What they hold there is never used.
    """

    count: int
    start: int
    size: int
    step: int = 1
    origin: Origin | None = None
    scale: int = 0
    outer: int = 1

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.step + 1

    @property
    def dims(self) -> tuple[int, ...]:
        return self.origin.dims if self.origin else ()

    @property
    def reach(self) -> tuple[int, int]:
        """The lowest and the highest position that it can hold."""
        shifts = [self.scale * bound for bound in self.origin.bounds] if self.origin else [0]
        return self.start + min(shifts), self.start + max(shifts) + self.extent - 1

    @property
    def overhangs(self) -> bool:
        lowest, highest = self.reach
        return lowest < 0 or highest >= self.count

    def moved(self, **changes: object) -> Span:
        span = dataclasses.replace(self, **changes)  # type: ignore[arg-type]
        return dataclasses.replace(span, step=1) if span.size == 1 else span

    def fixed(self) -> Span:
        """The same positions whatever the origin, which hold all of these."""
        if self.origin is None:
            return self
        lowest, highest = (min(max(position, 0), self.count - 1) for position in self.reach)
        return Span(self.count, lowest, highest + 1 - lowest, outer=self.outer)

    def hull(self, other: Span) -> Span | None:
        """A span that holds both."""
        if (self.count, self.outer) != (other.count, other.outer):
            return None
        if (self.origin, self.scale) != (other.origin, other.scale):
            return self.fixed().hull(other.fixed())
        start, end = min(self.start, other.start), max(span.start + span.extent for span in (self, other))
        step = math.gcd(self.start - other.start, *(span.step for span in (self, other) if span.size > 1)) or 1
        return self.moved(start=start, size=(end - 1 - start) // step + 1, step=step)

    def within(self, larger: Span) -> Span | None:
        """These positions among those of `larger`, if it holds them all."""
        if (self.count, self.outer) != (larger.count, larger.outer):
            return None
        if (self.origin, self.scale) == (larger.origin, larger.scale):
            start, step = (self.start - larger.start) // larger.step, max(self.step // larger.step, 1)
            return Span(larger.size, start, self.size, step, outer=self.outer) if self.hull(larger) == larger else None
        if larger.origin or (inside := self.fixed().within(larger)) is None:
            return None
        if larger.step == 1:
            return self.moved(count=larger.size, start=self.start - larger.start)
        # All but one of its positions overhang, so that one will do for them all.
        return self.moved(count=larger.size, start=inside.start, scale=0, step=0)


@dataclasses.dataclass(frozen=True)
class Part:
    """The spans of some axes of an array. With none it is the whole.

    The array that holds a part has a leading axis for each of `dims`, and then all axes of the whole.
    """

    spans: tuple[tuple[int, Span], ...] = ()

    @staticmethod
    def of(spans: Mapping[int, Span | None]) -> Part:
        proper = {axis: span for axis, span in spans.items() if span and (span.origin or span.size < span.count)}
        return Part(tuple(sorted(proper.items())))

    def __bool__(self) -> bool:
        return bool(self.spans)

    @functools.cached_property
    def by_axis(self) -> Mapping[int, Span]:
        return dict(self.spans)

    def having(self, changes: Mapping[int, Span | None]) -> Part:
        return Part.of({**self.by_axis, **changes})

    @property
    def origins(self) -> list[Origin]:
        return [span.origin for _, span in self.spans if span.origin]

    @functools.cached_property
    def rows(self) -> dict[int, int]:
        """The size of each leading axis, by the axis of the indices for which it stands."""
        return dict(sorted((dim, ir.shape(origin.indices)[dim]) for origin in self.origins for dim in origin.dims))

    @functools.cached_property
    def share(self) -> float:
        return math.prod(span.size / span.count for _, span in self.spans) * math.prod(self.rows.values())

    @property
    def overhangs(self) -> bool:
        return any(span.overhangs for _, span in self.spans)

    def fixed(self) -> Part:
        return Part.of({axis: span.fixed() for axis, span in self.spans})

    def without_rows(self) -> Part:
        return self.having({axis: span.fixed() for axis, span in self.spans if span.dims})

    def settled(self) -> Part:
        """With fixed positions in the place of run-time ones, where that is no more."""
        part = self.having(
            {axis: span.fixed() for axis, span in self.spans if not span.dims and span.fixed().size <= span.size}
        )
        plain = part.without_rows()
        return plain if plain.share <= part.share * (1 + 1e-9) else part

    def hull(self, other: Part) -> Part:
        shared = self.by_axis.keys() & other.by_axis.keys()
        return Part.of({axis: self.by_axis[axis].hull(other.by_axis[axis]) for axis in shared})

    def within(self, larger: Part) -> Part | None:
        """What to take out of `larger` to get this part, if it holds it."""
        inner = {axis: self.by_axis[axis].within(span) if axis in self.by_axis else None for axis, span in larger.spans}
        return None if None in inner.values() else self.having(inner)


WHOLE = Part()


def hull(parts: Iterable[Part]) -> Part:
    return functools.reduce(Part.hull, parts).settled()
