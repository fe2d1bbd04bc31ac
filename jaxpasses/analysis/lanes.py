"""Find the selects and gates whose predicate has one flag per lane of a batch."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Literal

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.choices import Choice, latest_first
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.marks import PADDING
from jaxpasses.analysis.terms import Terms


@dataclasses.dataclass(frozen=True)
class Lanes:
    """A predicate as `source` spread along new axes.

    Attributes:
        axes: Where in the predicate each dimension of `source` lies, those of size 1 aside.
        negated: Whether the predicate is the negation of `source`.
    """

    source: ir.Var
    axes: tuple[int, ...]
    negated: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size in ir.shape(self.source) if size != 1)


def choices_by_flags(graph: DependenceGraph, terms: Terms) -> Iterator[tuple[list[Choice], dict[int, Lanes]]]:
    """The selects and gates on each array of flags, latest first, with where each node has its lanes.

    A shut gate needs nothing and gives zeros.
    """
    groups: dict[Hashable, list[Choice]] = collections.defaultdict(list)
    found: dict[int, Lanes] = {}
    for node, eqn in enumerate(graph.eqns):
        if (split := _predicate_and_cases(eqn, terms)) is None:
            continue
        which, cases = split
        lanes = found[node] = find_lanes(which, graph, terms)
        root, negated = terms[lanes.source].polarity()
        if lanes.axes and not root.uniform and not (len(cases) > 2 and (negated or lanes.negated)):
            arms = (1, 0) if negated != lanes.negated else tuple(range(len(cases)))
            kind: Literal["select", "gate"] = "select" if all(cases) else "gate"
            choice = Choice(node, eqn, kind, lanes.source, terms, arms, tuple(cases[arm] for arm in arms))
            groups[root, lanes.shape, len(cases)].append(choice)
    for group in latest_first(groups.values(), graph):
        yield group, found


def _predicate_and_cases(eqn: ir.Eqn, terms: Terms) -> tuple[ir.Var, list[tuple[ir.Atom, ...]]] | None:
    name, operands = eqn.primitive.name, list(ir.variables(eqn.invars))
    if name not in ("select_n", "mul") or len(operands) < len(eqn.invars) or PADDING.is_on(eqn):
        return None
    (result,) = eqn.outvars
    if not ir.has_static_shape(result) or ir.size(result) < 2:
        return None
    if name == "select_n":
        return (operands[0], [(case,) for case in operands[1:]]) if len(operands) > 2 else None
    for flag, value in (operands, operands[::-1]):
        if (ir.shape(value), ir.dtype(value)) == (ir.shape(result), ir.dtype(result)) and terms[flag].range.is_flag:
            return flag, [(), (value,)]
    return None


def find_lanes(predicate: ir.Var, graph: DependenceGraph, terms: Terms) -> Lanes:
    var, negated = predicate, False
    # For each dimension of `var` that is not of size 1, the dimension of `predicate` that it becomes.
    axes = [axis for axis, size in enumerate(ir.shape(var)) if size != 1]
    while eqn := graph.definition(var):
        name, operands = eqn.primitive.name, list(ir.variables(eqn.invars))
        mine = dict(zip(_wide_axes(var), axes))
        root = terms[var].polarity()[0]
        same = [x for x in operands if terms[x].polarity()[0] is root and len(ir.shape(x)) == len(ir.shape(var))]
        if same and name in families.ELEMENTWISE and name != "pvary":
            negated ^= terms[same[0]] is not terms[var]
            var = same[0]
            axes = [mine[axis] for axis in _wide_axes(var)]
        elif operands and name == "broadcast_in_dim":
            var = operands[0]
            axes = [mine[eqn.params["broadcast_dimensions"][axis]] for axis in _wide_axes(var)]
        elif operands and name == "transpose":
            var = operands[0]
            axes = [mine[eqn.params["permutation"].index(axis)] for axis in _wide_axes(var)]
        elif operands and name in ("reshape", "squeeze") and _only_size_one_changes(eqn):
            var = operands[0]
        else:
            break
    return Lanes(var, tuple(axes), negated)


def _wide_axes(atom: ir.Atom) -> list[int]:
    return [axis for axis, size in enumerate(ir.shape(atom)) if size != 1]


def _only_size_one_changes(eqn: ir.Eqn) -> bool:
    old, new = ([size for size in ir.shape(atom) if size != 1] for atom in (eqn.invars[0], eqn.outvars[0]))
    return old == new and (eqn.primitive.name == "squeeze" or eqn.params["dimensions"] is None)


def is_guard(eqn: ir.Eqn, terms: Terms) -> bool:
    """Whether a select's cases are all equal, as in the `select(p, stop_gradient(x), x)` of a vmapped cond."""
    return eqn.primitive.name == "select_n" and len({terms[case] for case in eqn.invars[1:]}) == 1
