"""Find the selects and products whose predicate has one flag for each lane of a batch."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence

from jaxpasses import ir
from jaxpasses.analysis.chances import is_dropout
from jaxpasses.analysis.choices import Choice, Kind, latest_first
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import ALL_LANES, is_usually_on
from jaxpasses.analysis.masks.zeros import zero_where
from jaxpasses.analysis.views import Step, View

# For each case, the operand that is then the result. A product whose flag is off has none, and gives zeros.
_Cases = list[tuple[ir.Atom, ...]]


def choices_by_flags(
    eqns: Sequence[ir.Eqn], graph: Graph, keeps_nans: Callable[[ir.Eqn], bool]
) -> tuple[list[list[Choice]], dict[int, View]]:
    """The choices on each array of flags, latest first, and how each node's predicate views its flags.

    Those that could hide a NaN that must be kept form groups of their own.
    """
    groups: dict[Hashable, list[Choice]] = collections.defaultdict(list)
    views: dict[int, View] = {}
    for eqn in eqns:
        if (split := _predicate_and_cases(eqn, graph)) is None:
            continue
        predicate, cases = split
        flags = graph.view(predicate, Step.SPREAD)
        root, negated = graph.terms[flags.source].polarity()
        is_negated_index = len(cases) > 2 and (negated or flags.negated)
        if not flags.axes or root.uniform or is_negated_index:
            continue
        # Most lanes take the one arm that has any work.
        if all(graph.constant(atom) == 0 for atom in cases[0]) and not flags.negated and is_dropout(predicate, graph):
            continue
        node = graph.order.node(eqn)
        arms = (1, 0) if negated != flags.negated else tuple(range(len(cases)))
        kind: Kind = "select" if all(cases) else "gate"
        assert isinstance(flags.source, ir.Var)
        choice = Choice(node, eqn, kind, flags.source, graph.terms, arms, tuple(cases[arm] for arm in arms))
        groups[root, flags.shape, len(cases), choice.drops_nan and keeps_nans(eqn)].append(choice)
        views[node] = flags
    return latest_first(groups.values(), graph), views


def _predicate_and_cases(eqn: ir.Eqn, graph: Graph) -> tuple[ir.Atom, _Cases] | None:
    (result,) = eqn.outvars
    if not ir.has_static_shape(result) or ir.size(result) < 2 or is_usually_on(eqn) or ALL_LANES.is_on(eqn):
        return None
    if not all(isinstance(atom, ir.Var) for atom in eqn.invars):
        return None
    if eqn.primitive.name == "select_n":
        which, *cases = eqn.invars
        return (which, [(case,) for case in cases]) if len(cases) > 1 else None
    for zero in zero_where(result, graph):
        if zero.origin is eqn and graph.range(zero.operand).is_flag and not (zero.masking and zero.masking.beside):
            value = eqn.invars[1] if zero.operand is eqn.invars[0] else eqn.invars[0]
            if (ir.shape(value), ir.dtype(value)) == (ir.shape(result), ir.dtype(result)):
                return zero.operand, [(), (value,)]
    return None
