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
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis import effects, families, memo, ranges
from jaxpasses.analysis.ranges import EQUAL, GREATER, LESS, UNORDERED, Range

# Deeper terms keep their name and lose their structure, which bounds every recursion over them.
_MAX_DEPTH = 24

_COMPARISONS = {
    "lt": {LESS},
    "le": {LESS, EQUAL},
    "eq": {EQUAL},
    "ne": {LESS, GREATER, UNORDERED},
    "ge": {GREATER, EQUAL},
    "gt": {GREATER},
}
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


class Terms:
    """The terms of one jaxpr's variables. Nested bodies made by `enter` share terms with it."""

    def __init__(self, jaxpr: ir.Jaxpr, outer: Terms | None = None, known: dict[ir.Var, Term] | None = None):
        self._table: dict[Hashable, Term] = outer._table if outer else {}
        self._of = dict(known or {})
        self._constants = ir.constants(jaxpr)
        self._definitions = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}

    @classmethod
    def of(cls, jaxpr: ir.Jaxpr) -> Terms:
        return memo.recall(jaxpr, cls, lambda: cls(jaxpr))

    def __getitem__(self, atom: ir.Atom) -> Term:
        if isinstance(atom, ir.Literal):
            key = ir.atom_key(atom)
            if key not in self._table:
                self._table[key] = self._of_value(atom.val, atom)
            return self._table[key]
        pending = [atom]
        while pending:
            var = pending[-1]
            if var in self._of:
                pending.pop()
            elif var in self._constants:
                self._of[var] = self._of_value(self._constants[var], var)
            elif (eqn := self._definitions.get(var)) is None:
                self._of[var] = self._opaque(object(), var)
            elif missing := [operand for operand in ir.variables(eqn.invars) if operand not in self._of]:
                pending += missing
            else:
                self._of.update(zip(eqn.outvars, self._define(eqn)))
        return self._of[atom]

    def enter(self, body: ir.Body) -> Terms:
        return Terms(body.jaxpr, self, {var: self[atom] for var, atom in body.fixed.items()})

    def _define(self, eqn: ir.Eqn) -> list[Term]:
        args = [self[atom] for atom in eqn.invars]
        rule = _RULES.get(eqn.primitive.name)
        if rule and all(map(_is_real, (*eqn.invars, *eqn.outvars))) and (term := rule(self, eqn, *args)):
            return [term]
        key: Hashable = object()
        if effects.is_pure(eqn):
            key = ir.operation_key(eqn), *args, *((ir.shape(a), getattr(a.aval, "dtype", None)) for a in eqn.invars)
        stacked = tuple(args) if eqn.primitive.name in ("stack", "concatenate") else ()
        return [self._opaque((key, i), var, stacked) for i, var in enumerate(eqn.outvars)]

    def _intern(self, key: Hashable, op: str, args: tuple[Term, ...], detail: Any, span: Range, uniform: bool) -> Term:
        if key not in self._table:
            depth = 1 + max((arg.depth for arg in args), default=0)
            if depth > _MAX_DEPTH and op not in ("not", "among"):
                op, args, depth = "opaque", (), 1
            self._table[key] = Term(op, args, detail, span, uniform, depth, len(self._table))
        return self._table[key]

    def _opaque(self, key: Hashable, like: ir.Atom, parts: tuple[Term, ...] = ()) -> Term:
        span = ranges.range_of_dtype(ir.dtype(like)) if _is_real(like) else Range()
        is_list = ir.shape(like) == (len(parts),) and all(part.uniform for part in parts)
        return self._intern(key, "opaque", (), parts if is_list else None, span, _is_single(like))

    def _of_value(self, value: Any, like: ir.Atom) -> Term:
        if _is_real(like) and 0 < ir.size(like) <= 4096 and not isinstance(value, jax.core.Tracer):
            array = np.asarray(value).astype(ir.dtype(like)).ravel()
            if array.tobytes() == array[:1].tobytes() * array.size:
                if _is_ordinary(array[0]):
                    return self.constant(array[0].item())
                return self._intern((array.dtype, array[:1].tobytes()), "opaque", (), None, Range(), True)
        return self._opaque(("value", id(value)), like)

    def constant(self, value: float) -> Term:
        return self._intern(("constant", value), "opaque", (), None, Range.exactly(value + 0), True)

    def make(self, op: str, *args: Term, detail: Any = None, span: Range | None = None) -> Term:
        found = evaluate(op, detail, [arg.range for arg in args])
        if found.value is not None and op not in ("select", "order"):
            return self.constant(found.value)
        uniform = all(arg.uniform for arg in args)
        return self._intern((op, args, detail), op, args, detail, found & span if span else found, uniform)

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

    def compare(self, a: Term, allowed: set[int], b: Term) -> Term:
        """The flag that says whether comparing `a` with `b` has an `allowed` outcome."""
        if (a.range.value is not None, a.serial) > (b.range.value is not None, b.serial):
            a, b, allowed = b, a, {MIRRORED[outcome] for outcome in allowed}
        bound = b.range.value
        if bound is not None and a.op == "rounded" and abs(bound) < a.detail:
            a = a.args[0]
        if bound is not None and a.range.is_flag:
            holds = [not allowed.isdisjoint(ranges.outcomes(Range.exactly(k), b.range)) for k in (0, 1)]
            return self.constant(int(holds[0])) if holds[0] == holds[1] else a if holds[1] else self.negate(a)
        one_sided = (LESS in allowed) != (GREATER in allowed)
        if bound is not None and math.isfinite(bound) and one_sided and a.range.integral and not a.range.nan:
            # For integers `n <= 3`, `n < 3.5` and `not n >= 4` are all `n < 4`.
            inclusive = (LESS in allowed) == (EQUAL in allowed)
            b = self.constant(math.floor(bound) + 1 if inclusive else math.ceil(bound))
            allowed = {LESS} if LESS in allowed else {EQUAL, GREATER}
        order = self.make("order", a, b)
        possible = {outcome for outcome in range(4) if outcome in order.range}
        if possible and max(possible) in allowed:
            return self.negate(self.make("among", order, detail=frozenset(possible - allowed)))
        return self.make("among", order, detail=frozenset(possible & allowed))

    def select(self, which: Term, cases: Sequence[Term], span: Range) -> Term:
        which, negated = which.polarity()
        cases = [cases[1], cases[0]] if negated and len(cases) > 1 else cases
        if which.range.value in range(len(cases)):
            return cases[int(which.range.value or 0)]
        if which.range.is_flag and len(cases) == 2:
            zero, one = self.constant(0), self.constant(1)
            if (cases[0], cases[1]) in ((zero, one), (one, zero)):
                return which if cases[1] is one else self.negate(which)
        return self.make("select", which, *cases, span=span)


def _is_real(atom: ir.Atom) -> bool:
    return ir.is_array(atom) and _is_real_dtype(ir.dtype(atom))


@functools.cache
def _is_real_dtype(dtype: Any) -> bool:
    return any(jax.dtypes.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating))


def _is_ordinary(number: np.generic) -> bool:
    """Not NaN, not minus zero, and not a subnormal, which hardware may flush to zero."""
    value = number.item()
    if not isinstance(value, float):
        return True
    return abs(value) >= float(jnp.finfo(number.dtype).tiny) or (value == 0 and math.copysign(1, value) > 0)


def _is_single(atom: ir.Atom) -> bool:
    return all(size == 1 for size in ir.shape(atom))


def _result_range(eqn: ir.Eqn) -> Range:
    return ranges.range_of_dtype(ir.dtype(eqn.outvars[0]))


def _same(terms: Terms, eqn: ir.Eqn, x: Term) -> Term:
    return x


def _rearranged(terms: Terms, eqn: ir.Eqn, x: Term, *sizes: Term) -> Term | None:
    if x.uniform or sizes:
        return x if x.uniform else None
    # Rearrange below a negation, so that `~mask[:, None]` and `(~mask)[:, None]` are one term.
    root, negated = x.polarity()
    key = ir.operation_key(eqn), root, ir.shape(eqn.invars[0])
    moved = terms._intern(key, "opaque", (), None, root.range, _is_single(eqn.outvars[0]))
    return terms.negate(moved) if negated else moved


def _convert(terms: Terms, eqn: ir.Eqn, x: Term) -> Term | None:
    old, new = ir.dtype(eqn.invars[0]), ir.dtype(eqn.outvars[0])
    if new == jnp.bool_:
        return terms.compare(x, _COMPARISONS["ne"], terms.constant(0))
    is_integer = x.range.integral and not x.range.nan
    if jnp.issubdtype(new, jnp.integer):
        span = _result_range(eqn)
        return x if is_integer and x.range.within(span.low, span.high) else None
    if old == new or (old, new) == (jnp.float32, jnp.float64):
        return x
    if not is_integer or new.itemsize < 2:
        return None
    exact = 2 ** (jnp.finfo(new).nmant + 1)
    return x if x.range.within(-exact, exact) else terms.make("rounded", x, detail=exact)


def _logic(terms: Terms, eqn: ir.Eqn, *args: Term) -> Term | None:
    name = eqn.primitive.name
    if not all(arg.range.is_flag for arg in args):
        return None
    if name == "not":
        return terms.negate(args[0]) if ir.dtype(eqn.outvars[0]) == jnp.bool_ else None
    if name == "xor":
        return terms.compare(args[0], _COMPARISONS["ne"], args[1])
    return terms.both(*args) if name == "and" else terms.either(*args)


def _arithmetic(terms: Terms, eqn: ir.Eqn, a: Term, b: Term) -> Term | None:
    name, span = eqn.primitive.name, _result_range(eqn)
    if name == "sub" and a.range.value == 1 and b.range.is_flag:
        return terms.negate(b)
    if name == "mul" and all(x.range.is_flag and x.range.value != 0 for x in (a, b)):
        return terms.both(a, b)
    if not span.integral:
        return terms.make("float_" + name, a, b, detail=ir.dtype(eqn.outvars[0]))  # stays uniform
    return _bound(terms, name, a, b) if name in ("min", "max") else terms.make(name, a, b, detail=span)


def _bound(terms: Terms, op: str, a: Term, b: Term) -> Term:
    for low, high in ((a, b), (b, a)):
        if low.range.high <= high.range.low:
            return low if op == "min" else high
    return terms.make(op, *sorted((a, b), key=lambda term: term.serial))


def _clamp(terms: Terms, eqn: ir.Eqn, low: Term, x: Term, high: Term) -> Term | None:
    return _bound(terms, "min", _bound(terms, "max", x, low), high) if _result_range(eqn).integral else None


def _compare(terms: Terms, eqn: ir.Eqn, a: Term, b: Term) -> Term:
    return terms.compare(a, _COMPARISONS[eqn.primitive.name], b)


def _select(terms: Terms, eqn: ir.Eqn, which: Term, *cases: Term) -> Term:
    return terms.select(which, cases, _result_range(eqn))


def _first_true(terms: Terms, eqn: ir.Eqn, stack: Term) -> Term | None:
    """`jnp.select` takes the argmax of its stacked conditions."""
    flags = stack.detail if stack.op == "opaque" else None
    if not isinstance(flags, tuple) or not all(flag.range.is_flag for flag in flags):
        return None
    index = terms.constant(0)
    for k, flag in reversed(list(enumerate(flags))):
        index = terms.select(flag, [index, terms.constant(k)], _result_range(eqn))
    return index


_RULES: dict[str, Callable[..., Term | None]] = {
    **dict.fromkeys(families.IDENTICAL, _same),
    **dict.fromkeys(families.REARRANGING, _rearranged),
    **dict.fromkeys(["not", "and", "or", "xor"], _logic),
    **dict.fromkeys(["add", "sub", "mul", "min", "max"], _arithmetic),
    **dict.fromkeys(_COMPARISONS, _compare),
    "convert_element_type": _convert,
    "clamp": _clamp,
    "select_n": _select,
    "argmax": _first_true,
}
