"""Find the equations that choose by a scalar: conds, switches, selects and products with a flag."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable
from typing import Literal

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.zeros import Zero, zero_where
from jaxpasses.analysis.predicates import Term, Terms
from jaxpasses.analysis.views import Step

# Planning a group of choices reads all that lies between them. Once the groups together span the body this many
# times, further ones are cut wherever their choices lie far apart, which keeps planning linear.
_MOST_SPANS = 16
_FAR_APART = 64  # equations

Kind = Literal["cond", "select", "gate"]


@dataclasses.dataclass(frozen=True, eq=False)
class Choice:
    """An equation that needs only some of its operands, depending on a predicate.

    Attributes:
        kind: A "gate" is any equation whose results are zero while a flag is off.
        selector: An operand, or a value that an operand was made from, that holds the predicate.
        terms: The terms of the jaxpr that `eqn` is in.
        arms: For each value of the predicate, the number of the equation's own branch or case.
            A gate's are 0 for shut and 1 for open.
        needs: For each value of the predicate, the operands that are then read.
    """

    node: int
    eqn: ir.Eqn
    kind: Kind
    selector: ir.Var
    terms: Terms
    arms: tuple[int, ...]
    needs: tuple[tuple[ir.Atom, ...], ...]

    @property
    def drops_nan(self) -> bool:
        """Whether skipping the unneeded operands could hide a NaN or an infinity."""
        return self.kind == "gate" and any(ir.has_dtype(var, jnp.inexact) for var in self.eqn.outvars)

    @functools.cached_property
    def predicate(self) -> Term:
        return self.terms[self.selector].polarity()[0]

    def value_of(self, var: ir.Var, case: int) -> int | None:
        """What `var` is when the predicate is `case`, if it holds the predicate or its negation."""
        root, negated = self.terms[var].polarity()
        if root is not self.predicate or not root.range.within(0, len(self.arms) - 1):
            return None
        return 1 - case if negated else case


def choices_by_predicate(graph: Graph, keeps_nans: Callable[[ir.Eqn], bool]) -> list[list[Choice]]:
    """The choices on each scalar predicate, in source order. Predicates come latest first.

    Those that could hide a NaN that must be kept form groups of their own.
    """
    groups: dict[Hashable, list[Choice]] = collections.defaultdict(list)
    for node, eqn in enumerate(graph.eqns):
        may_choose = eqn.primitive.name in ("cond", "select_n") or (eqn.outvars and zero_where(eqn.outvars[0], graph))
        if may_choose and (choice := _recognize(node, graph)):
            groups[choice.predicate, len(choice.arms), choice.drops_nan and keeps_nans(eqn)].append(choice)
    return latest_first(groups.values(), graph)


def latest_first(groups: Iterable[list[Choice]], graph: Graph) -> list[list[Choice]]:
    budget, found = _MOST_SPANS * len(graph.eqns), []
    for group in sorted(groups, key=lambda group: -group[-1].node):
        budget -= group[-1].node - group[0].node
        if budget >= 0:
            found.append(group)
            continue
        gaps = [i for i in range(1, len(group)) if group[i].node - group[i - 1].node > _FAR_APART]
        found += [group[start:end] for start, end in itertools.pairwise([0, *gaps, len(group)])]
    return sorted(found, key=lambda group: -group[-1].node)


def branch_operands(eqn: ir.Eqn, branch: int) -> list[ir.Atom]:
    """The operands of a cond that one of its branches reads."""
    is_read = ir.inputs_read(eqn.params["branches"][branch].jaxpr)
    return list(itertools.compress(eqn.invars[1:], is_read))


def _recognize(node: int, graph: Graph) -> Choice | None:
    eqn, terms = graph.eqns[node], graph.terms
    kind: Kind
    if ir.is_branch(eqn):
        kind, operand, which = "cond", eqn.invars[0], terms[eqn.invars[0]]
        needs = [branch_operands(eqn, k) for k in range(len(eqn.params["branches"]))]
        # A raw cond and `lax.switch` send an index that is out of range to different branches.
        if not which.range.within(0, len(needs) - 1):
            return None
    elif eqn.primitive.name == "select_n" and terms[eqn.invars[0]].uniform:
        kind, operand, which = "select", eqn.invars[0], terms[eqn.invars[0]]
        needs = [[case] for case in eqn.invars[1:]]
    elif zero := _last_zero(eqn, graph):
        kind, operand, which = "gate", zero.operand, zero.flag
        needs = [[], list(eqn.invars)]
    else:
        return None
    negated = which.polarity()[1]
    if which.range.value is not None or len(needs) < 2 or (negated and len(needs) > 2):
        return None
    selector = graph.view(operand, Step.REARRANGE | Step.RESPELL).source
    if not isinstance(selector, ir.Var) or not ir.size(selector) or not ir.is_unsharded(selector):
        return None
    arms = (1, 0) if negated else tuple(range(len(needs)))
    return Choice(node, eqn, kind, selector, terms, arms, tuple(tuple(needs[k]) for k in arms))


def _last_zero(eqn: ir.Eqn, graph: Graph) -> Zero | None:
    """The scalar flag that zeroes the results of `eqn`, if some user of theirs is no longer zeroed by it."""
    zero = _scalar_zero(eqn, graph)
    if zero is None or not zero.multiplied:
        return None
    for var in eqn.outvars:
        onward = [_scalar_zero(user, graph) for user in graph.users(var)]
        if var in graph.order.results or any(other is None or other.flag is not zero.flag for other in onward):
            return zero
    return None


def _scalar_zero(eqn: ir.Eqn, graph: Graph) -> Zero | None:
    zeros = zero_where(eqn.outvars[0], graph) if eqn.outvars else ()
    return next((zero for zero in zeros if zero.flag.uniform), None)


def is_guard(eqn: ir.Eqn, graph: Graph) -> bool:
    """Whether a select's cases are all equal, as in the `select(p, stop_gradient(x), x)` of a vmapped cond."""
    return eqn.primitive.name == "select_n" and len({graph.terms[case] for case in eqn.invars[1:]}) == 1
