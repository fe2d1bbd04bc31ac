"""Find the equations that choose by a scalar: conds, switches, selects and gates."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Literal

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.gates import Gate, find_gates
from jaxpasses.analysis.terms import Term, Terms

_SPANS_PER_EQUATION, _LONG_GAP = 24, 64


@dataclasses.dataclass(frozen=True)
class Choice:
    """An equation that needs only some of its operands, depending on a predicate.

    Attributes:
        selector: An operand, or a value that an operand was made from, that holds the predicate.
        terms: The terms of the jaxpr that `eqn` is in.
        arms: For each value of the predicate, the number of the equation's own branch or case.
            A gate's are 0 for shut and 1 for open.
        needs: For each value of the predicate, the operands that are then read.
    """

    node: int
    eqn: ir.Eqn
    kind: Literal["cond", "select", "gate"]
    selector: ir.Var
    terms: Terms
    arms: tuple[int, ...]
    needs: tuple[tuple[ir.Atom, ...], ...]

    @property
    def drops_nan(self) -> bool:
        """Whether skipping the unneeded operands could hide a NaN or an infinity."""
        return self.kind == "gate" and any(ir.has_dtype(var, jnp.inexact) for var in self.eqn.outvars)

    @property
    def predicate(self) -> Term:
        return self.terms[self.selector].polarity()[0]

    def value_of(self, var: ir.Var, case: int) -> int | None:
        """What `var` is when the predicate is `case`, if it holds the predicate or its negation."""
        root, negated = self.terms[var].polarity()
        if root is not self.predicate or not root.range.within(0, len(self.arms) - 1):
            return None
        return 1 - case if negated else case


def choices_by_predicate(graph: DependenceGraph, terms: Terms) -> list[list[Choice]]:
    """The choices on each scalar predicate, in source order. Predicates come latest first."""
    groups: dict[tuple[Term, int], list[Choice]] = collections.defaultdict(list)
    gates = find_gates(graph, terms)
    for node in range(len(graph.eqns)):
        if choice := _recognize(node, gates.get(node), graph, terms):
            groups[choice.predicate, len(choice.arms)].append(choice)
    return latest_first(groups.values(), graph)


def latest_first(groups: Iterable[list[Choice]], graph: DependenceGraph) -> list[list[Choice]]:
    """Planning a group reads all that it spans. Once that stops being linear, groups are cut at long gaps."""
    budget, found = _SPANS_PER_EQUATION * len(graph.eqns), []
    for group in sorted(groups, key=lambda group: -group[-1].node):
        budget -= group[-1].node - group[0].node
        cuts = [i for i in range(1, len(group)) if budget < 0 and group[i].node - group[i - 1].node > _LONG_GAP]
        found += [group[start:end] for start, end in itertools.pairwise([0, *cuts, len(group)])]
    return sorted(found, key=lambda group: -group[-1].node)


def branch_operands(eqn: ir.Eqn, branch: int) -> list[ir.Atom]:
    """The operands of a cond that one of its branches reads."""
    jaxpr = eqn.params["branches"][branch]
    read = set(ir.free_variables(jaxpr.eqns, jaxpr.outvars))
    return [atom for atom, var in zip(eqn.invars[1:], jaxpr.invars) if var in read]


def _recognize(node: int, gate: Gate | None, graph: DependenceGraph, terms: Terms) -> Choice | None:
    eqn = graph.eqns[node]
    kind: Literal["cond", "select", "gate"]
    if ir.is_branch(eqn):
        kind, operand, which = "cond", eqn.invars[0], terms[eqn.invars[0]]
        needs = [branch_operands(eqn, k) for k in range(len(eqn.params["branches"]))]
        # A raw cond and `lax.switch` send an index that is out of range to different branches.
        if not which.range.within(0, len(needs) - 1):
            return None
    elif eqn.primitive.name == "select_n" and terms[eqn.invars[0]].uniform:
        kind, operand, which = "select", eqn.invars[0], terms[eqn.invars[0]]
        needs = [[case] for case in eqn.invars[1:]]
    elif gate:
        kind, operand, which, needs = "gate", gate.operand, gate.flag, [[], list(eqn.invars)]
    else:
        return None
    negated = which.polarity()[1]
    if which.range.value is not None or len(needs) < 2 or (negated and len(needs) > 2):
        return None
    selector = _source(operand, graph, terms)
    if not isinstance(selector, ir.Var) or not ir.size(selector) or not ir.is_unsharded(selector):
        return None
    arms = (1, 0) if negated else tuple(range(len(needs)))
    return Choice(node, eqn, kind, selector, terms, arms, tuple(tuple(needs[k]) for k in arms))


def _source(atom: ir.Atom, graph: DependenceGraph, terms: Terms) -> ir.Atom:
    """The earliest value that `atom` was made from and that holds the same predicate."""
    predicate = terms[atom].polarity()[0]
    # Past `pvary` the value would no longer be typed as differing between devices.
    while (eqn := graph.definition(atom)) and eqn.primitive.name != "pvary":
        earlier = [other for other in eqn.invars if terms[other].polarity()[0] is predicate]
        if not earlier:
            break
        atom = earlier[0]
    return atom
