"""Sets of numbers that a value may hold."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax.numpy as jnp

# The outcomes of comparing two numbers.
LESS, EQUAL, GREATER, UNORDERED = range(4)


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high` without `holes`, and perhaps NaN."""

    low: float = -math.inf
    high: float = math.inf
    nan: bool = True
    integral: bool = False
    holes: frozenset[float] = frozenset()

    @staticmethod
    def integers(low: float, high: float) -> Range:
        return Range(low, high, nan=False, integral=True)

    @staticmethod
    def exactly(value: float) -> Range:
        return Range(value, value, nan=False, integral=math.isfinite(value) and value == int(value))

    @staticmethod
    def among(values: set[int]) -> Range:
        low, high = min(values, default=1), max(values, default=0)
        return Range(low, high, False, True, frozenset(range(low, high)) - values)

    @property
    def value(self) -> float | None:
        """The only possible value, if there is just one."""
        return self.low if self.low == self.high and not self.nan else None

    @property
    def is_flag(self) -> bool:
        return self.integral and self.within(0, 1)

    def within(self, low: float, high: float) -> bool:
        return not self.nan and low <= self.low and self.high <= high

    def __contains__(self, value: float) -> bool:
        fits = not self.integral or (math.isfinite(value) and value == int(value))
        return self.low <= value <= self.high and value not in self.holes and fits

    def __and__(self, other: Range) -> Range:
        low, high = max(self.low, other.low), min(self.high, other.high)
        integral, holes = self.integral or other.integral, self.holes | other.holes
        if integral and math.isfinite(low) and math.isfinite(high):
            low, high = math.ceil(low), math.floor(high)
            while low in holes:
                low += 1
            while high in holes:
                high -= 1
        return Range(low, high, self.nan and other.nan, integral, holes)

    def __or__(self, other: Range) -> Range:
        low, high = min(self.low, other.low), max(self.high, other.high)
        integral = self.integral and other.integral
        few = range(int(low), int(high) + 1) if integral and high - low < 256 else ()
        holes = frozenset(k for k in few if k not in self and k not in other)
        return Range(low, high, self.nan or other.nan, integral, holes)


@functools.cache
def range_of_dtype(dtype: Any) -> Range:
    if dtype == jnp.bool_:
        return Range.integers(0, 1)
    if jnp.issubdtype(dtype, jnp.integer):
        return Range.integers(int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max))
    return Range()


def outcomes(a: Range, b: Range) -> set[int]:
    """How a comparison of a value in `a` with one in `b` may come out."""
    possible = {UNORDERED} if a.nan or b.nan else set()
    if a.low < b.high:
        possible.add(LESS)
    if a.high > b.low:
        possible.add(GREATER)
    both = a & b
    if both.low < both.high or both.low in both:
        possible.add(EQUAL)
    return possible


def satisfying(allowed: set[int], other: Range) -> Range:
    """The values whose comparison with a value in `other` can have an `allowed` outcome."""
    if UNORDERED in allowed and other.nan:
        return Range()
    low = -math.inf if LESS in allowed else other.low
    high = math.inf if GREATER in allowed else other.high
    holes: set[float] = set()
    if EQUAL not in allowed:
        holes |= {other.low} if LESS not in allowed or other.low == other.high else set()
        holes |= {other.high} if GREATER not in allowed else set()
    return Range(low, high, nan=UNORDERED in allowed, holes=frozenset(holes))
