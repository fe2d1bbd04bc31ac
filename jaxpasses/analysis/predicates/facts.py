"""What is known to hold inside a branch."""

from __future__ import annotations

from jaxpasses.analysis.predicates import ranges, terms
from jaxpasses.analysis.predicates.ranges import Range
from jaxpasses.analysis.predicates.terms import Term

_FALSE, _TRUE = Range.exactly(0), Range.exactly(1)


class Facts:
    """Ranges that terms are known to lie in. For an array, they hold at one position of interest."""

    def __init__(self) -> None:
        self._known: dict[Term, Range] = {}
        self._undecided: list[tuple[Term, Range]] = []
        self._derived: dict[Term, Range] = {}

    def assuming(self, term: Term, value: int) -> Facts:
        """These facts, and all that follows from `term == value`."""
        facts = Facts()
        facts._known = dict(self._known)
        # `not (p and q)` says nothing of `q` until `p` is known, so such facts are tried again.
        for pending in [(term, Range.exactly(value)), *self._undecided]:
            facts._learn(*pending)
        return facts

    def range_of(self, term: Term) -> Range:
        if not self._known:
            return term.range
        if term not in self._derived:
            found = terms.evaluate(term.op, term.detail, [self.range_of(arg) for arg in term.args])
            self._derived[term] = found & term.range & self._known.get(term, found)
        return self._derived[term]

    def possible_cases(self, index: Term, count: int) -> list[int]:
        """The cases, out of `count`, that `index` may pick. All of them if it may be out of range."""
        span = self.range_of(index)
        possible = [k for k in range(count) if k in span] if span.within(0, count - 1) else []
        return possible or list(range(count))

    def _learn(self, term: Term, span: Range) -> None:
        span &= self.range_of(term)
        if self._known.get(term) == span and term.op != "and":
            return
        self._known[term] = span
        self._derived.clear()
        match term.op, term.args:
            case "not", [flag] if span.value is not None:
                self._learn(flag, Range.exactly(1 - span.value))
            case "and", [a, b] if span.value == 1:
                for flag in (a, b):
                    if self._known.get(flag) != _TRUE:
                        self._learn(flag, _TRUE)
            case "and", [a, b] if span.value == 0:
                self._learn_not_both(term, a, b)
            case "among", [order] if span.value is not None:
                self._learn(order, Range.among({k for k in range(4) if (k in term.detail) == span.value}))
            case "order", [a, b]:
                allowed = {outcome for outcome in range(4) if outcome in span}
                self._learn(a, ranges.satisfying(allowed, self.range_of(b)))
                self._learn(b, ranges.satisfying({terms.MIRRORED[k] for k in allowed}, self.range_of(a)))
            case "min" | "max", [_, _]:
                self._learn_bound(term, span)
            case "select", [which, *cases] if self.range_of(which).within(0, len(cases) - 1):
                live = {k for k, case in enumerate(cases) if _may_meet(self.range_of(case), span)}
                self._learn(which, Range.among(live))
                if len(live) == 1:
                    self._learn(cases[live.pop()], span)

    def _learn_not_both(self, term: Term, a: Term, b: Term) -> None:
        for one, other in ((a, b), (b, a)):
            if self.range_of(one).value == 1:
                self._learn(other, _FALSE)
                return
        self._undecided.append((term, _FALSE))

    def _learn_bound(self, term: Term, span: Range) -> None:
        for one, other in (term.args, term.args[::-1]):
            if not _may_meet(self.range_of(other), span):
                self._learn(one, span)
            else:
                self._learn(one, Range(low=span.low) if term.op == "min" else Range(high=span.high))


def _may_meet(a: Range, b: Range) -> bool:
    return (a.nan and b.nan) or ranges.EQUAL in ranges.outcomes(a, b)
