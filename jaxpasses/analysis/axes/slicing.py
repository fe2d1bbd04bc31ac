"""Compute some positions of a value along an axis, by running what made it on those positions only."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from fractions import Fraction
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis.axes.signature import Labels
from jaxpasses.analysis.axes.table import AxisTable
from jaxpasses.analysis.dependence import DependenceGraph

# Where each of the sliced axes lies in a value. None if the value does not have it.
Axes = tuple[int | None, ...]
Part = tuple[ir.Var, Axes]
# For each label that is sliced, the number of the axis that it is.
_Cut = dict[int, int]


@dataclasses.dataclass(frozen=True)
class Slicing:
    """How to compute parts of some values.

    Attributes:
        sliced: The nodes that run on parts, in source order.
        whole: The nodes that must run in full beforehand, in source order.
        taken: The parts that are cut out of full values.
        mixers: For each whole node that was wanted in part, the equation that mixes positions.
    """

    graph: DependenceGraph
    table: AxisTable
    sliced: Sequence[tuple[int, _Cut]]
    whole: Sequence[int]
    taken: Sequence[Part]
    mixers: dict[int, ir.Eqn]

    def sliced_eqns(self) -> list[ir.Eqn]:
        return [self.graph.eqns[node] for node, _ in self.sliced]

    def whole_eqns(self) -> list[ir.Eqn]:
        return [self.graph.eqns[node] for node in self.whole]

    def inputs(self) -> list[ir.Var]:
        """What must be at hand before the whole nodes run."""
        read = [var for var, _ in self.taken]
        for node, cut in self.sliced:
            eqn = self.graph.eqns[node]
            read += ir.variables(
                a for a, labels in zip(eqn.invars, self.table[eqn].operands) if cut.keys().isdisjoint(labels)
            )
        return ir.free_variables(self.whole_eqns(), read)

    def run(
        self, values: ir.Values, taken: Sequence[Any], scales: Sequence[Fraction]
    ) -> Callable[[ir.Atom, Axes], Any]:
        """Replay the sliced nodes, given the `taken` parts. Returns a function that looks up any wanted part."""
        parts = dict(zip(self.taken, taken, strict=True))

        def part(atom: ir.Atom, axes: Axes) -> Any:
            return parts[atom, axes] if isinstance(atom, ir.Var) and (atom, axes) in parts else values.read(atom)

        for node, cut in self.sliced:
            eqn = self.graph.eqns[node]
            signature = self.table[eqn]
            operands = [part(a, _axes(labels, cut, len(scales))) for a, labels in zip(eqn.invars, signature.operands)]
            with ir.located_at(eqn):
                results = self.table.resize(eqn, operands, {name: scales[i] for name, i in cut.items()})
            for var, labels, result in zip(eqn.outvars, signature.results, results):
                parts[var, _axes(labels, cut, len(scales))] = result
        return part


def plan_slicing(
    graph: DependenceGraph,
    table: AxisTable,
    wanted: Iterable[tuple[ir.Atom, Axes]],
    nodes: Collection[int],
    counts: Sequence[int],
    may_take: Callable[[ir.Atom], bool] = lambda atom: True,
) -> Slicing:
    """Work back from the `wanted` parts through `nodes`, for as long as positions stay apart.

    Args:
        counts: The length of each sliced axis. A longer dimension holds that many blocks.
        may_take: Whether a part may be cut out of an operand.
    """
    planner = _Planner(graph, table, counts, may_take)
    for atom, axes in wanted:
        planner.want(atom, axes)
    for node in sorted(nodes, reverse=True):
        planner.visit(node)
    made = {part for node, cut in planner.sliced for part in planner.results(node, cut)}
    parts = [(var, axes) for var, all_axes in planner.parts.items() for axes in all_axes if _is_cut(axes)]
    sliced = sorted(planner.sliced, key=lambda entry: entry[0])
    return Slicing(graph, table, sliced, planner.whole[::-1], [p for p in parts if p not in made], planner.mixers)


class _Planner:
    def __init__(
        self, graph: DependenceGraph, table: AxisTable, counts: Sequence[int], may_take: Callable[[ir.Atom], bool]
    ) -> None:
        self.graph, self.table, self.counts, self.may_take = graph, table, counts, may_take
        self.parts: dict[ir.Var, list[Axes]] = collections.defaultdict(list)
        self.in_full: set[ir.Var] = set()
        self.sliced: list[tuple[int, _Cut]] = []
        self.whole: list[int] = []
        self.mixers: dict[int, ir.Eqn] = {}
        self._rebroadcast: set[Part] = set()

    def want(self, atom: ir.Atom, axes: Axes) -> None:
        if not isinstance(atom, ir.Var) or axes in self.parts[atom]:
            return
        self.parts[atom].append(axes)
        # A broadcast is made afresh for each use, wherever it stands, so that it is never stored in full.
        eqn = self.graph.definition(atom)
        if eqn and eqn.primitive.name == "broadcast_in_dim":
            cut = {axis: i for i, axis in enumerate(axes) if axis is not None}
            if self._can_cut(eqn, cut):
                self._rebroadcast.add((atom, axes))
                self._slice(self.graph.producer[atom], cut)

    def visit(self, node: int) -> None:
        eqn = self.graph.eqns[node]
        signature = self.table[eqn]
        asked = [
            (i, axes)
            for i, var in enumerate(eqn.outvars)
            for axes in self.parts.get(var, ())
            if (var, axes) not in self._rebroadcast
        ]
        needed_in_full = not self.in_full.isdisjoint(eqn.outvars)
        if not asked and not needed_in_full:
            return
        names = {
            (i, axis): (signature.results[i][axis], j)
            for i, axes in asked
            for j, axis in enumerate(axes)
            if axis is not None
        }
        cut = {name: j for name, j in names.values() if name is not None}
        agrees = all(_axes(signature.results[i], cut, len(self.counts)) == axes for i, axes in asked)
        if cut and agrees and not needed_in_full and self._can_cut(eqn, cut):
            self._slice(node, cut)
            return
        mixed = [place for place, (name, _) in names.items() if name is None]
        if mixed and eqn.invars:
            self.mixers[node] = signature.mixers.get(mixed[0], eqn)
        self.whole.append(node)
        self.in_full.update(ir.variables(eqn.invars))

    def _can_cut(self, eqn: ir.Eqn, cut: _Cut) -> bool:
        signature = self.table[eqn]
        if any(signature.blocks[name] % self.counts[i] for name, i in cut.items()):
            return False
        for labels in (*signature.operands, *signature.results, *signature.meetings):
            found = [cut[name] for name in labels if name in cut]
            if len(found) > len(set(found)):
                return False
        pairs = zip(eqn.invars, signature.operands)
        return all(isinstance(a, ir.Var) and self.may_take(a) for a, labels in pairs if cut.keys() & set(labels))

    def _slice(self, node: int, cut: _Cut) -> None:
        self.sliced.append((node, cut))
        eqn = self.graph.eqns[node]
        for atom, labels in zip(eqn.invars, self.table[eqn].operands):
            self.want(atom, _axes(labels, cut, len(self.counts)))

    def results(self, node: int, cut: _Cut) -> list[Part]:
        eqn = self.graph.eqns[node]
        return [
            (var, _axes(labels, cut, len(self.counts))) for var, labels in zip(eqn.outvars, self.table[eqn].results)
        ]


def _axes(labels: Labels, cut: _Cut, count: int) -> Axes:
    found = {cut[name]: axis for axis, name in enumerate(labels) if name in cut}
    return tuple(found.get(i) for i in range(count))


def _is_cut(axes: Axes) -> bool:
    return any(axis is not None for axis in axes)
