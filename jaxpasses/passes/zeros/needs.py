"""Needed only where a mask is on: what is multiplied by its zeros, selected by it or gathered, and the work before."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Iterator

from jaxpasses import ir
from jaxpasses.analysis import effects, families
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import ALL_LANES
from jaxpasses.analysis.masks import finding, placement
from jaxpasses.analysis.masks.finding import Mask
from jaxpasses.analysis.masks.placement import Masking
from jaxpasses.analysis.masks.vanishing import PRODUCTS
from jaxpasses.analysis.masks.zeros import zero_where, zeros_of

# Given zeros in the place of an operand, these make no NaN that they did not make before.
_TAME = (families.VIEWS | PRODUCTS).union("add add_any convert_element_type neg reduce_sum select_n sub".split())
# Where all that these operands choose among is zero, they make no difference.
_STEERING = {("select_n", 0), ("scatter-add", 1)}
_MOST_MASKS = 4


class Rest(enum.IntEnum):
    """What may stand in the positions that are not needed."""

    UNCHANGED = 0  # They are multiplied by zero in the end, but other work could first make a NaN of a zero.
    ZEROS = 1
    ANYTHING = 2


@dataclasses.dataclass(frozen=True)
class Need:
    masking: Masking
    rest: Rest

    def joined(self, other: Need) -> Need | None:
        masking = self.masking.joined(other.masking)
        return Need(masking, min(self.rest, other.rest)) if masking else None


# A value is needed only where all of these say so.
ByMask = dict[Mask, Need]


class Needs:
    """Which positions of each value of a body can affect its results."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._of_value: dict[ir.Var, ByMask] = {}
        self._by_reader: dict[ir.Var, dict[int, ByMask]] = {}
        for node in reversed(range(len(graph.eqns))):
            for var in graph.eqns[node].outvars:
                readers = self._by_reader.get(var, {})
                if readers and len(readers) == len(graph.order.readers[var]) and var not in graph.order.results:
                    self._of_value[var] = _common(readers.values())
            if graph.order.pure[node]:
                self._visit(node)

    def __getitem__(self, var: ir.Var) -> ByMask:
        return self._of_value.get(var, {})

    def by_reader(self, var: ir.Var, node: int) -> ByMask:
        return self._by_reader.get(var, {}).get(node, {})

    def _visit(self, node: int) -> None:
        eqn, graph = self._graph.eqns[node], self._graph
        is_reached = not self._of_value.keys().isdisjoint(eqn.outvars)
        if not is_reached and eqn.primitive.name not in PRODUCTS | {"div", "gather", "scatter-add", "select_n"}:
            return
        uses: dict[ir.Var, list[ByMask]] = {}
        for position, var in enumerate(eqn.invars):
            if isinstance(var, ir.Var) and var in graph.order.node_of:
                needs = self._handed_back(eqn, position) if is_reached else {}
                for own in _made_by(eqn, position, graph):
                    known = needs.get(own.masking.mask)
                    if known is None or known.masking.positions <= own.masking.positions:
                        needs[own.masking.mask] = own
                uses.setdefault(var, []).append(dict(list(needs.items())[-_MOST_MASKS:]))
        for var, each in uses.items():
            if common := _common(each):
                self._by_reader.setdefault(var, {})[node] = common

    def _handed_back(self, eqn: ir.Eqn, position: int) -> ByMask:
        graph, name, each = self._graph, eqn.primitive.name, list[ByMask]()
        is_tame = name in _TAME or (name == "div" and position == 0)
        for i, var in enumerate(eqn.outvars):
            if not graph.order.is_read(var):
                continue
            each.append(found := {})
            for mask, need in self[var].items():
                if masking := placement.across(need.masking, eqn, len(eqn.invars) + i, position, graph):
                    takes_anything = need.rest == Rest.ANYTHING and not effects.may_hang(eqn)
                    found[mask] = Need(masking, need.rest if is_tame or takes_anything else Rest.UNCHANGED)
        return _common(each)


def _made_by(eqn: ir.Eqn, position: int, graph: Graph) -> Iterator[Need]:
    name, operand = eqn.primitive.name, eqn.invars[position]
    if name in PRODUCTS or (name == "div" and position == 1 and ir.is_backward(eqn)):
        for zero in zeros_of(graph).of_operands(eqn, graph)[1 - position]:
            if zero.masking and (masking := placement.across(zero.masking, eqn, 1 - position, position, graph)):
                yield Need(masking, Rest.UNCHANGED if name == "div" else Rest.ZEROS)
    elif name == "select_n" and ALL_LANES.is_on(eqn):  # It runs only when most lanes are flagged.
        return
    elif name == "select_n" and position and ir.shape(eqn.invars[0]) and ir.shape(operand):
        if masking := Masking.of(finding.taking_case(eqn, position - 1, graph), operand):
            yield Need(masking, Rest.ANYTHING)
    elif name == "gather" and position == 0 and (masking := Masking.of(finding.named_by(eqn, graph), operand)):
        yield Need(masking, Rest.ANYTHING)
    elif (name, position) in _STEERING:
        for zero in zero_where(eqn.outvars[0], graph):
            if zero.masking and zero.origin is not eqn:
                masking = placement.across(zero.masking, eqn, len(eqn.invars), position, graph)
                yield from [Need(masking, Rest.ANYTHING)] if masking else []


def _common(each: Iterable[ByMask]) -> ByMask:
    """What some uses of a value need between them."""
    common, *others = list(each) or [{}]
    for other in others:
        joined = {mask: need.joined(other[mask]) for mask, need in common.items() if mask in other}
        common = {mask: need for mask, need in joined.items() if need}
    return common
