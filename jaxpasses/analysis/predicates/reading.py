"""The term of each variable of a jaxpr."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis import effects, memo
from jaxpasses.analysis.predicates import counters, ranges, rules
from jaxpasses.analysis.predicates.facts import Facts
from jaxpasses.analysis.predicates.ranges import Range
from jaxpasses.analysis.predicates.terms import Algebra, Term

# Larger constants are not read, except for flags, such as those that say which indices are negative.
_LARGEST_CONSTANT, _MOST_FLAGS = 4096, 2**20


class Known(NamedTuple):
    """What the code around a body knows about one of its inputs.

    Attributes:
        count_along: An axis and an offset, if each element is its position along that axis plus the offset.
    """

    range: Range
    uniform: bool
    count_along: tuple[int, int] | None = None


class Terms(Algebra):
    """The terms of one jaxpr's variables, found when they are first asked for."""

    def __init__(self, jaxpr: ir.Jaxpr, known: tuple[Known, ...] = ()) -> None:
        super().__init__()
        self._of: dict[ir.Var, Term] = {}
        self._known: Mapping[ir.Var, Known] = dict(zip(jaxpr.invars, known))
        self._constants = ir.constants(jaxpr)
        self._definitions = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self._known_inputs: dict[Hashable, tuple[Known, ...]] = {}

    @classmethod
    def of(cls, jaxpr: ir.Jaxpr, known: tuple[Known, ...] = ()) -> Terms:
        return memo.recall(jaxpr, (cls, known), lambda: cls(jaxpr, known))

    def __getitem__(self, atom: ir.Atom) -> Term:
        if isinstance(atom, ir.Literal):
            key = ir.atom_key(atom)
            if key not in self.made:
                self.made[key] = self._of_value(atom.val, atom)
            return self.made[key]
        pending = [atom]
        while pending:
            var = pending[-1]
            if var in self._of:
                pending.pop()
            elif (eqn := self._definitions.get(var)) is None:
                self._of[var] = self._of_input(var)
            elif missing := [operand for operand in ir.variables(eqn.invars) if operand not in self._of]:
                pending += missing
            else:
                self._of.update(zip(eqn.outvars, self._of_results(eqn)))
        return self._of[atom]

    def assume(self, var: ir.Var, term: Term) -> None:
        """Give a variable another term, before any is asked for."""
        self._of[var] = term

    def range_of(self, atom: ir.Atom) -> Range:
        """The range of an atom's term. Finding a term reads all that leads to it, which this often need not."""
        eqn = self._definitions.get(atom) if isinstance(atom, ir.Var) else None
        if eqn and atom not in self._of and not rules.may_bound(eqn):
            return rules.range_of_type(atom)
        return self[atom].range

    def known_inputs(self, body: ir.Body) -> tuple[Known, ...]:
        """What holds for the inputs of a body of one of this jaxpr's equations, whenever it runs."""
        key = body.parent, body.index
        if key not in self._known_inputs:
            operands = {var: self[body.parent.invars[position]] for position, var in body.readers.items()}
            found = {var: Known(term.range, term.uniform) for var, term in operands.items()}
            if loop := ir.Loop.of(body.parent):
                spans = _unchanged(loop, self)
                if body.gives_results:
                    spans |= _ranges_in_body(loop, self)
                found |= {var: Known(span, rules.is_single(var)) for var, span in spans.items()}
            self._known_inputs[key] = tuple(found.get(var) or _unknown(var) for var in body.jaxpr.invars)
        return self._known_inputs[key]

    def enter(self, body: ir.Body) -> Terms:
        """The terms of a body, which can be compared with these."""
        inner = Terms(body.jaxpr, self.known_inputs(body))
        inner.made = self.made
        inner._of = {var: self[atom] for var, atom in body.fixed.items()}
        return inner

    def _of_input(self, var: ir.Var) -> Term:
        if var in self._constants:
            return self._of_value(self._constants[var], var)
        span, uniform, _ = self._known.get(var) or _unknown(var)
        if span.value is not None:
            return self.constant(span.value)
        return self.opaque(object(), span, uniform or rules.is_single(var))

    def _of_results(self, eqn: ir.Eqn) -> list[Term]:
        args = [self[atom] for atom in eqn.invars]
        if term := rules.term_of(self, eqn, args):
            return [term]
        key: Hashable = object()
        if effects.is_pure(eqn):
            types = [(ir.shape(atom), getattr(atom.aval, "dtype", None)) for atom in eqn.invars]
            key = ir.operation_key(eqn), *args, *types
        span, listed = rules.range_of(eqn, args), rules.listed_terms(eqn, args)
        return [
            self.opaque((key, i), span or rules.range_of_type(var), rules.is_single(var), listed)
            for i, var in enumerate(eqn.outvars)
        ]

    def _of_value(self, value: Any, like: ir.Atom) -> Term:
        span, uniform, _ = _unknown(like)
        most = _MOST_FLAGS if ir.has_dtype(like, np.bool_) else _LARGEST_CONSTANT
        if rules.is_real(like) and 0 < ir.size(like) <= most and not isinstance(value, jax.core.Tracer):
            array = np.asarray(value).astype(ir.dtype(like)).ravel()
            first = array[:1].tobytes()
            if array.tobytes() == first * array.size:
                if _is_ordinary(array[0]):
                    return self.constant(array[0].item())
                return self.opaque((array.dtype, first), Range(), uniform=True)
            if array.dtype.kind in "iu":
                span = Range.integers(int(array.min()), int(array.max()))
        return self.opaque(("value", id(value)), span, uniform)


def _unknown(atom: ir.Atom) -> Known:
    return Known(rules.range_of_type(atom), rules.is_single(atom))


def _is_ordinary(number: np.generic) -> bool:
    """Not NaN, not minus zero, and not a subnormal, which hardware may flush to zero."""
    value = number.item()
    if not isinstance(value, float):
        return True
    return abs(value) >= float(jnp.finfo(number.dtype).tiny) or (value == 0 and not np.signbit(value))


def _unchanged(loop: ir.Loop, outer: Terms) -> dict[ir.Var, Range]:
    """The range of each carry that stays as it started, as a `fori_loop`'s limit does, in the body and the test."""
    kept = [carry for carry in loop.carries if carry.new is carry.old]
    return {var: outer.range_of(carry.start) for carry in kept for var in (carry.old, carry.tested) if var}


def _ranges_in_body(loop: ir.Loop, outer: Terms) -> dict[ir.Var, Range]:
    """The range of each counter at the start of a trip, unless it may wrap around."""
    found = {}
    for carry, step in counters.steps(loop):
        start, limits = outer[carry.start].range, ranges.range_of_dtype(ir.dtype(carry.old))
        span = _in_scan(loop, start, step) if loop.is_scan else _in_while(loop, carry, start, step, outer)
        if span and span.low <= span.high and span.within(limits.low, limits.high):
            found[carry.old] = span
    return found


def _in_scan(loop: ir.Loop, start: Range, step: int) -> Range | None:
    if not isinstance(loop.length, int) or loop.length < 1:
        return None
    travel = step * (loop.length - 1)
    return Range.integers(start.low + min(travel, 0), start.high + max(travel, 0))


def _in_while(loop: ir.Loop, carry: ir.Carry, start: Range, step: int, outer: Terms) -> Range | None:
    """The test bounds a counter on the side towards which it moves, and its start on the other."""
    test = ir.bodies(loop.eqn)[0]
    terms = outer.enter(test)
    assert carry.tested is not None
    passing = Facts().assuming(terms[test.jaxpr.outvars[0]], 1).range_of(terms[carry.tested])
    limits = ranges.range_of_dtype(ir.dtype(carry.old))
    last = passing.high if step > 0 else passing.low
    if last + step not in limits:
        return None
    if loop.lanes:  # The body also runs on lanes that have ended.
        return Range.integers(min(start.low, last + step), max(start.high, last + step))
    return Range.integers(start.low, last) if step > 0 else Range.integers(last, start.high)
