"""Resolve the conds and selects whose outcome is known.

What a branch has decided holds in all the bodies below it, so this is one walk over the whole program.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import choices, effects
from jaxpasses.analysis.predicates import Facts, Terms
from jaxpasses.rewriting.offers import Note

_CHOOSING = frozenset({"cond", "select_n"})


def resolve_choices(jaxpr: ir.Jaxpr, *, learn: bool) -> tuple[ir.Jaxpr, list[Note]]:
    """Resolve choices on constants and, with `learn`, on what enclosing choices have decided."""
    if _CHOOSING.isdisjoint(ir.primitives_within(jaxpr)):
        return jaxpr, []
    resolver = _Resolver(jaxpr, Terms.of(jaxpr), Facts(), set(), [], learn)
    return resolver.run(), resolver.notes


def callback_at_risk(jaxpr: ir.Jaxpr) -> ir.Eqn | None:
    """A `pure_callback` that nothing would read once XLA had folded constants and dropped overwritten writes."""
    if not effects.holds_undeclared_effect(jaxpr):
        return None
    folded = _Resolver(jaxpr, Terms.of(jaxpr), Facts(), set(), [], learn=False, like_xla=True).run()
    folded = ir.rewrite_everywhere(folded, _drop_overwritten)
    return None if folded is jaxpr else effects.first_lost(jaxpr, ir.drop_dead_code(folded))


def _drop_overwritten(jaxpr: ir.Jaxpr) -> ir.Jaxpr:
    builder, overwritten = ir.Builder(jaxpr), effects.overwritten(jaxpr)
    for eqn in jaxpr.eqns:
        if eqn not in overwritten:
            builder.keep(eqn)
    return builder.finish()


@dataclasses.dataclass
class _Resolver:
    jaxpr: ir.Jaxpr
    terms: Terms
    facts: Facts
    # Values that keep a callback alive: XLA drops `pure_callback` once nothing reads its result.
    anchors: set[ir.Var]
    notes: list[Note]
    learn: bool
    # Whether to fold whatever a constant decides, callback or not.
    like_xla: bool = False

    def run(self) -> ir.Jaxpr:
        self._builder = ir.Builder(self.jaxpr)
        self._selects: dict[ir.Var, ir.Eqn] = {}
        has_callbacks = effects.holds_undeclared_effect(self.jaxpr)
        for eqn in self.jaxpr.eqns:
            if (has_callbacks and effects.has_undeclared_effect(eqn)) or self._is_anchor(eqn.invars):
                self.anchors.update(eqn.outvars)
            if ir.is_branch(eqn):
                self._cond(eqn)
            elif eqn.primitive.name == "select_n":
                self._select(eqn)
            elif self.like_xla and (value := self._absorbed(eqn)) is not None:
                self._emit(eqn, functools.partial(_constant, eqn, value), [])
            else:
                self._builder.keep(ir.rewrite_bodies(eqn, functools.partial(self._descend, facts=self.facts)))
        return self._builder.finish()

    def _emit(self, eqn: ir.Eqn, fun: Callable[..., list[Any]], inputs: Sequence[ir.Atom]) -> None:
        self._builder.emit(eqn.outvars, inputs, ir.trace_at(eqn, fun, inputs), eqn)

    def _descend(self, body: ir.Body, facts: Facts) -> ir.Jaxpr:
        if self._has_nothing_to_resolve(body):
            return body.jaxpr
        anchors = set()
        if self._is_anchor(body.parent.invars):
            clear = {var for var, atom in body.fixed.items() if not self._is_anchor([atom])}
            anchors = set(body.jaxpr.invars) - clear
        terms = self.terms.enter(body)
        return dataclasses.replace(self, jaxpr=body.jaxpr, terms=terms, facts=facts, anchors=anchors).run()

    def _has_nothing_to_resolve(self, body: ir.Body) -> bool:
        return not self.like_xla and _CHOOSING.isdisjoint(ir.primitives_within(body.jaxpr))

    def _absorbed(self, eqn: ir.Eqn) -> float | None:
        """The result of an operation like `False & x`."""
        if len(eqn.outvars) == 1 and self._is_anchor(eqn.invars):
            return self.terms[eqn.outvars[0]].range.value
        return None

    def _is_anchor(self, atoms: Sequence[ir.Atom]) -> bool:
        return bool(self.anchors) and not self.anchors.isdisjoint(ir.variables(atoms))

    def _live_cases(self, eqn: ir.Eqn, count: int) -> list[int]:
        live = self.facts.possible_cases(self.terms[eqn.invars[0]], count)
        if len(live) < count and self._is_anchor(eqn.invars) and not self.like_xla:
            reads = [choices.branch_operands(eqn, k) if ir.is_branch(eqn) else [eqn.invars[1 + k]] for k in live]
            dropped = set(ir.variables(eqn.invars)).difference(*map(ir.variables, reads))
            if self._is_anchor(list(dropped)):
                reason = "the outcome is known, but the unused side keeps a callback running"
                self.notes.append(Note(eqn, reason, applied=False))
                return list(range(count))
        return live

    def _cond(self, eqn: ir.Eqn) -> None:
        index, count = self.terms[eqn.invars[0]], len(eqn.params["branches"])
        live = self._live_cases(eqn, count)
        in_range = self.facts.range_of(index).within(0, count - 1)

        def descend(body: ir.Body) -> ir.Jaxpr:
            if body.index not in live or self._has_nothing_to_resolve(body):
                return body.jaxpr
            # An index that is out of range goes to the last branch.
            decided = self.learn and (in_range or body.index < count - 1)
            return self._descend(body, self.facts.assuming(index, body.index) if decided else self.facts)

        eqn = ir.rewrite_bodies(eqn, descend)
        if len(live) == count:
            self._builder.keep(eqn)
            return
        self._report(eqn, "cond" if count == 2 else "switch", live, count)
        if len(live) == 1:
            self._builder.inline(eqn, eqn.params["branches"][live[0]], eqn.invars[1:])
        else:
            self._emit(eqn, functools.partial(_narrow_switch, eqn, live), eqn.invars)

    def _select(self, eqn: ir.Eqn) -> None:
        (which, *cases), (result,) = eqn.invars, eqn.outvars
        live = self._live_cases(eqn, len(cases))
        kept = [self._look_through(cases[k], eqn, k) if k in live else None for k in range(len(cases))]
        first = next(atom for atom in kept if atom is not None)
        new_cases = [first if atom is None else atom for atom in kept]
        if len(live) == 1:
            if self.learn and not self._wraps_index(eqn):
                self._report(eqn, "select", live, len(cases))
            self._builder.alias(result, first, eqn)
            return
        if any(new is not old for new, old in zip(new_cases, cases)) and _same_types(new_cases, cases):
            if len(live) < len(cases):
                self._report(eqn, "select", live, len(cases))
            else:
                self.notes.append(Note(eqn, "bypassed an inner select that this select's predicate decides"))
            eqn = eqn.replace(invars=[which, *new_cases])
        self._selects[result] = eqn
        self._builder.keep(eqn)

    def _look_through(self, atom: ir.Atom, outer: ir.Eqn, case: int) -> ir.Atom:
        """What `atom` is wherever `outer` picks it, if it comes from selects that are then decided."""
        facts = None
        while self.learn and isinstance(atom, ir.Var) and atom in self._selects and atom not in self.anchors:
            which, *cases = self._selects[atom].invars
            facts = facts or self.facts.assuming(self.terms[outer.invars[0]], case)
            live = facts.possible_cases(self.terms[which], len(cases))
            if len(live) > 1:
                break
            atom = cases[live[0]]
        return atom

    def _wraps_index(self, eqn: ir.Eqn) -> bool:
        """Every dynamic index comes with `where(i < 0, i + n, i)`, which is not worth a remark."""
        return ir.has_dtype(eqn.outvars[0], jnp.integer) and self.terms[eqn.invars[-1]].op == "add"

    def _report(self, eqn: ir.Eqn, kind: str, live: list[int], count: int) -> None:
        outcome = f"is always {bool(live[0])}" if count == 2 else f"can only take case {', '.join(map(str, live))}"
        reason = "" if self.terms[eqn.invars[0]].range.value is not None else " in the enclosing branch"
        self.notes.append(Note(eqn, f"this {kind} {outcome}{reason}; dropped the rest"))


def _same_types(a: Sequence[ir.Atom], b: Sequence[ir.Atom]) -> bool:
    return all(ir.same_type(x.aval, y.aval) for x, y in zip(a, b))


def _constant(eqn: ir.Eqn, value: float) -> list[Any]:
    return [ir.full_like(eqn.outvars[0], value)]


def _narrow_switch(eqn: ir.Eqn, live: list[int], index: Any, *operands: Any) -> list[Any]:
    position = sum((index >= k).astype(np.int32) for k in live[1:])
    return lax.switch(position, [functools.partial(ir.evaluate, eqn.params["branches"][k], operands) for k in live])
