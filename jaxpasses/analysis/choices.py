"""Find the equations that choose by a scalar: conds, switches, selects and gates."""

from __future__ import annotations

import collections
import dataclasses
from typing import Literal

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.terms import Term, Terms


@dataclasses.dataclass(frozen=True)
class Choice:
    """An equation that needs only some of its operands, depending on a predicate.

    Attributes:
        selector: An operand, or a value that an operand was made from, that holds the predicate.
        inverted: Whether `selector` holds the predicate's negation.
        arms: For each value of the predicate, the number of the equation's own branch or case.
            A gate's are 0 for shut and 1 for open.
        needs: For each value of the predicate, the operands that are then read.
    """

    node: int
    eqn: ir.Eqn
    kind: Literal["cond", "select", "gate"]
    selector: ir.Var
    inverted: bool
    arms: tuple[int, ...]
    needs: tuple[tuple[ir.Atom, ...], ...]

    @property
    def drops_nan(self) -> bool:
        """Whether skipping the unneeded operands could hide a NaN or an infinity."""
        return self.kind == "gate" and ir.has_dtype(self.eqn.outvars[0], jnp.inexact)


def choices_by_predicate(graph: DependenceGraph, terms: Terms) -> list[list[Choice]]:
    """The choices on each scalar predicate, in source order. Predicates come latest first."""
    groups: dict[tuple[Term, int], list[Choice]] = collections.defaultdict(list)
    for node, eqn in enumerate(graph.eqns):
        if found := _recognize(node, eqn, graph, terms):
            predicate, choice = found
            groups[predicate, len(choice.arms)].append(choice)
    return sorted(groups.values(), key=lambda group: -group[-1].node)


def branch_operands(eqn: ir.Eqn, branch: int) -> list[ir.Atom]:
    """The operands of a cond that one of its branches reads."""
    jaxpr = eqn.params["branches"][branch]
    read = set(ir.free_variables(jaxpr.eqns, jaxpr.outvars))
    return [atom for atom, var in zip(eqn.invars[1:], jaxpr.invars) if var in read]


def _recognize(node: int, eqn: ir.Eqn, graph: DependenceGraph, terms: Terms) -> tuple[Term, Choice] | None:
    kind: Literal["cond", "select", "gate"]
    if ir.is_branch(eqn):
        kind, operand, which = "cond", eqn.invars[0], terms[eqn.invars[0]]
        needs = [branch_operands(eqn, k) for k in range(len(eqn.params["branches"]))]
        # A raw cond and `lax.switch` send an index that is out of range to different branches.
        if not which.range.within(0, len(needs) - 1):
            return None
    elif eqn.primitive.name == "select_n":
        kind, operand, which = "select", eqn.invars[0], terms[eqn.invars[0]]
        needs = [[case] for case in eqn.invars[1:]]
    elif eqn.primitive.name == "mul" and (gate := _gate(eqn, terms)):
        kind, (operand, which), needs = "gate", gate, [[], list(eqn.invars)]
    else:
        return None
    predicate, negated = which.polarity()
    if not which.uniform or which.range.value is not None or len(needs) < 2 or (negated and len(needs) > 2):
        return None
    selector = _source(operand, predicate, graph, terms)
    if selector is None:
        return None
    arms = (1, 0) if negated else tuple(range(len(needs)))
    inverted = terms[selector].polarity()[1]
    return predicate, Choice(node, eqn, kind, selector, inverted, arms, tuple(tuple(needs[k]) for k in arms))


def _gate(eqn: ir.Eqn, terms: Terms) -> tuple[ir.Atom, Term] | None:
    """A factor of a product that is zero unless some flag is set, and that flag."""
    for factor in eqn.invars:
        if terms[factor].uniform and (flag := _opening_flag(terms[factor])):
            return factor, flag
    return None


def _opening_flag(term: Term) -> Term | None:
    if term.range.is_flag:
        return term if term.range.value is None else None
    if term.op in ("mul", "float_mul"):  # flag * rate * x
        return next(filter(None, map(_opening_flag, term.args)), None)
    return None


def _source(atom: ir.Atom, predicate: Term, graph: DependenceGraph, terms: Terms) -> ir.Var | None:
    """The earliest value that holds `predicate` among those that `atom` was made from."""

    def carries(atom: ir.Atom) -> bool:
        flag = _opening_flag(terms[atom]) or terms[atom]
        return flag.polarity()[0] is predicate

    best = None
    while True:
        if isinstance(atom, ir.Var) and terms[atom].polarity()[0] is predicate:
            best = atom
        eqn = graph.definition(atom)
        # Past `pvary` the value would no longer be typed as differing between devices.
        earlier = [] if eqn is None or eqn.primitive.name == "pvary" else list(filter(carries, eqn.invars))
        if not earlier:
            break
        atom = earlier[0]
    readable = best is not None and ir.size(best) > 0 and not any(ir.aval(best).sharding.spec)
    return best if readable else None
