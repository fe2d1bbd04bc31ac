"""Give values canonical names, so that every spelling of one predicate is one term.

A term stands for an array's numbers, whatever its dtype and however a scalar was broadcast into it.
`p`, `p.astype(int32)`, `1 - (~p)` and `clamp(0, p, 1) != 0` are one term, and so are two
computations of `x.sum() > 0`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from jaxpasses.analysis.predicates import ranges
from jaxpasses.analysis.predicates.ranges import EQUAL, GREATER, LESS, UNORDERED, Range

# Deeper terms keep their name and lose their structure, which bounds every recursion over them.
_MAX_DEPTH = 24

MIRRORED = {LESS: GREATER, EQUAL: EQUAL, GREATER: LESS, UNORDERED: UNORDERED}


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """An elementwise expression. Equal terms are one object.

    Attributes:
        op: "opaque", or an operation that `evaluate` knows.
        detail: What the operation needs besides its arguments.
        range: The values that it can hold anywhere in the program.
        uniform: Whether all elements are equal.
        serial: Its age, which orders terms the same way in every process.
    """

    op: str
    args: tuple[Term, ...]
    detail: Any
    range: Range
    uniform: bool
    depth: int
    serial: int

    def polarity(self) -> tuple[Term, bool]:
        """The term without a leading negation, and whether it had one."""
        return (self.args[0], True) if self.op == "not" else (self, False)


def evaluate(op: str, detail: Any, args: Sequence[Range]) -> Range:
    """The range of an operation's result, given the ranges of its arguments."""
    match op, args:
        case "not", [a]:
            return Range.integers(1 - a.high, 1 - a.low)
        case "and", [a, b]:
            return Range.integers(min(a.low, b.low), min(a.high, b.high))
        case "order", [a, b]:
            return Range.among(ranges.outcomes(a, b))
        case "among", [order]:
            return Range.among({int(outcome in detail) for outcome in range(4) if outcome in order})
        case "select", [which, *cases] if which.within(0, len(cases) - 1):
            live = [case for k, case in enumerate(cases) if k in which]
            return functools.reduce(operator.or_, live) if live else Range()
        case "min" | "max", [a, b]:
            pick = min if op == "min" else max
            return Range.integers(pick(a.low, b.low), pick(a.high, b.high))
        case "add" | "sub" | "mul", [a, b]:
            corners = [getattr(operator, op)(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
            exact = Range.integers(min(corners), max(corners))
            return exact if exact.within(detail.low, detail.high) else detail  # else it may wrap around
    return Range()


class Algebra:
    """Makes terms in their canonical form. Those of one algebra can be compared by identity."""

    def __init__(self) -> None:
        self.made: dict[Hashable, Term] = {}

    def opaque(self, key: Hashable, span: Range, uniform: bool, detail: Any = None) -> Term:
        """A term of which nothing more is known. It equals just those with the same key."""
        if (term := self.made.get(key)) is None:
            term = self.made[key] = Term("opaque", (), detail, span, uniform, 1, len(self.made))
        return term

    def constant(self, value: float) -> Term:
        key = "constant", value
        return self.made.get(key) or self.opaque(key, Range.exactly(value + 0), uniform=True)

    def make(self, op: str, *args: Term, detail: Any = None, span: Range | None = None) -> Term:
        key = op, args, detail
        if key in self.made:
            return self.made[key]
        found = evaluate(op, detail, [arg.range for arg in args])
        if found.value is not None and op not in ("select", "order"):
            return self.constant(found.value)
        found = found & span if span else found
        uniform, depth = all(arg.uniform for arg in args), 1 + max(arg.depth for arg in args)
        if depth > _MAX_DEPTH and op not in ("not", "among"):
            return self.opaque(key, found, uniform, detail)
        self.made[key] = Term(op, args, detail, found, uniform, depth, len(self.made))
        return self.made[key]

    def negate(self, flag: Term) -> Term:
        return flag.args[0] if flag.op == "not" else self.make("not", flag)

    def both(self, a: Term, b: Term) -> Term:
        if a is b or b.range.value == 1:
            return a
        if a.range.value == 1:
            return b
        if a is self.negate(b):
            return self.constant(0)
        return self.make("and", *sorted((a, b), key=lambda term: term.serial))

    def either(self, a: Term, b: Term) -> Term:
        return self.negate(self.both(self.negate(a), self.negate(b)))

    def bound(self, op: str, a: Term, b: Term) -> Term:
        """The "min" or the "max" of two integers."""
        for low, high in ((a, b), (b, a)):
            if low.range.high <= high.range.low:
                return low if op == "min" else high
        return self.make(op, *sorted((a, b), key=lambda term: term.serial))

    def compare(self, a: Term, allowed: Collection[int], b: Term) -> Term:
        """The flag that says whether comparing `a` with `b` has an `allowed` outcome."""
        # Constants go on the right, and otherwise the younger term does.
        if (a.range.value is not None, a.serial) > (b.range.value is not None, b.serial):
            a, b, allowed = b, a, {MIRRORED[outcome] for outcome in allowed}
        if b.range.value is None:
            return self._among(self.make("order", a, b), set(allowed))
        return self._compare_with_constant(a, set(allowed), b, b.range.value)

    def _compare_with_constant(self, a: Term, allowed: set[int], b: Term, bound: float) -> Term:
        if a.op == "rounded" and abs(bound) < a.detail:
            a = a.args[0]
        if a.range.is_flag:
            if_zero, if_one = (not allowed.isdisjoint(ranges.outcomes(Range.exactly(k), b.range)) for k in (0, 1))
            if if_zero == if_one:
                return self.constant(int(if_one))
            return a if if_one else self.negate(a)
        is_one_sided = (LESS in allowed) != (GREATER in allowed)
        if math.isfinite(bound) and is_one_sided and a.range.integral and not a.range.nan:
            # For integers `n <= 3`, `n < 3.5` and `not n >= 4` are all `n < 4`.
            is_inclusive = (LESS in allowed) == (EQUAL in allowed)
            b = self.constant(math.floor(bound) + 1 if is_inclusive else math.ceil(bound))
            allowed = {LESS} if LESS in allowed else {EQUAL, GREATER}
        return self._among(self.make("order", a, b), allowed)

    def _among(self, order: Term, allowed: set[int]) -> Term:
        """Of a set of outcomes and its complement, the one without the last possible outcome is the plain form."""
        possible = {outcome for outcome in range(4) if outcome in order.range}
        if possible and max(possible) in allowed:
            return self.negate(self.make("among", order, detail=frozenset(possible - allowed)))
        return self.make("among", order, detail=frozenset(possible & allowed))

    def select(self, which: Term, cases: Sequence[Term], span: Range) -> Term:
        which, negated = which.polarity()
        if negated and len(cases) > 1:
            cases = [cases[1], cases[0]]
        if which.range.value in range(len(cases)):
            return cases[int(which.range.value or 0)]
        if which.range.is_flag and len(cases) == 2:
            zero, one = self.constant(0), self.constant(1)
            if (cases[0], cases[1]) in ((zero, one), (one, zero)):
                return which if cases[1] is one else self.negate(which)
        return self.make("select", which, *cases, span=span)
