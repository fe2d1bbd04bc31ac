"""Only this part is read: compute some positions of a value by running what made it on those positions only."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis.axes import Axes, Labels
from jaxpasses.analysis.demand.walk import Demand
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.views import Step

# For each label of an equation that is cut, which of the cut axes it is.
_Cut = dict[int, int]


@dataclasses.dataclass(frozen=True)
class Restriction:
    """How to compute parts of some values. It holds for any window or rows along their axes.

    Attributes:
        counts: The length of each cut axis.
        partial: The nodes that run on parts, in source order.
        whole: The nodes that must run in full beforehand, in source order.
        taken: The full values out of which parts are cut.
        mixers: For each node that was wanted in part and cannot be cut, the equation that mixes positions.
    """

    graph: Graph
    wanted: Sequence[tuple[ir.Atom, Axes]]
    counts: Sequence[int]
    partial: Sequence[tuple[int, _Cut]]
    whole: Sequence[int]
    taken: Sequence[tuple[ir.Var, Axes]]
    mixers: dict[int, ir.Eqn]

    def partial_eqns(self) -> list[ir.Eqn]:
        return [self.graph.eqns[node] for node, _ in self.partial]

    def whole_eqns(self) -> list[ir.Eqn]:
        return [self.graph.eqns[node] for node in self.whole]

    def inputs(self) -> list[ir.Var]:
        """What must be at hand before the whole nodes run."""
        read: list[ir.Atom] = [var for var, _ in self.taken]
        for node, cut in self.partial:
            eqn = self.graph.eqns[node]
            read += [atom for atom, labels in cut_operands(eqn, cut, self.graph) if cut.keys().isdisjoint(labels)]
        return ir.free_variables(self.whole_eqns(), read)


def restrict(
    graph: Graph,
    wanted: Sequence[tuple[ir.Atom, Axes]],
    counts: Sequence[int],
    *,
    owned: Collection[int] = (),
    readers: Iterable[int] = (),
    may_repeat: Callable[[int, bool], bool] = lambda node, is_private: False,
    may_take: Callable[[ir.Atom], bool] = lambda atom: True,
) -> Restriction:
    """Work back from the `wanted` parts for as long as positions stay apart.

    Args:
        counts: The length of each cut axis.
        owned: Nodes that go away with the rewrite. Each runs on a part if it can, and else whole.
        readers: Nodes that will read the wanted parts in the place of the whole values.
        may_repeat: Whether any other node may run on a part, given whether nothing else reads its results.
        may_take: Whether a part may be cut out of an operand.
    """
    planner = _Planner(graph, counts, may_take, Demand(graph.order, readers))
    for atom, axes in wanted:
        planner.demand.ask(atom, axes)
    for node in planner.demand:
        if node in owned:
            planner.visit(node, is_owned=True)
        elif may_repeat(node, planner.demand.is_private(node)):
            planner.visit(node, is_owned=False)
        else:
            planner.rebroadcast(node)
    asked = [(var, axes) for var, axes in planner.demand.all_parts() if axes is not None]
    taken = [(var, axes) for var, axes in asked if (var, axes) not in planner.made and _is_cut(axes)]
    return Restriction(graph, wanted, counts, planner.partial[::-1], planner.whole[::-1], taken, planner.mixers)


@dataclasses.dataclass
class _Planner:
    graph: Graph
    counts: Sequence[int]
    may_take: Callable[[ir.Atom], bool]
    # None asks for all of a value, before any part is computed.
    demand: Demand[Axes | None]
    partial: list[tuple[int, _Cut]] = dataclasses.field(default_factory=list)
    whole: list[int] = dataclasses.field(default_factory=list)
    mixers: dict[int, ir.Eqn] = dataclasses.field(default_factory=dict)
    made: set[tuple[ir.Var, Axes]] = dataclasses.field(default_factory=set)

    def rebroadcast(self, node: int) -> None:
        """A broadcast is made afresh for each use, wherever it stands, so that it is never stored in full."""
        eqn = self.graph.eqns[node]
        if eqn.primitive.name != "broadcast_in_dim":
            return
        for axes in self.demand.parts_of(eqn.outvars[0]):
            if axes is not None:
                cut = {axis: i for i, axis in enumerate(axes) if axis is not None}
                if self._can_cut(eqn, cut):
                    self._cut(node, cut)

    def visit(self, node: int, *, is_owned: bool) -> None:
        self.rebroadcast(node)
        eqn = self.graph.eqns[node]
        asked = [
            (i, axes)
            for i, var in enumerate(eqn.outvars)
            for axes in self.demand.parts_of(var)
            if (var, axes) not in self.made
        ]
        if not asked:
            return
        cut = self._agreed_cut(eqn, asked)
        if cut and self._can_cut(eqn, cut):
            self._cut(node, cut)
            return
        if eqn.invars and (mixer := self._mixer(eqn, asked)):
            self.mixers[node] = mixer
        if is_owned:
            self.whole.append(node)
            for atom in eqn.invars:
                self.demand.ask(atom, None)

    def _agreed_cut(self, eqn: ir.Eqn, asked: Sequence[tuple[int, Axes | None]]) -> _Cut | None:
        """The one cut of `eqn` that gives all the parts asked for, if there is one."""
        results, cut = self.graph.axes[eqn].results, {}
        for i, axes in asked:
            if axes is None:
                return None
            for number, axis in enumerate(axes):
                if axis is not None and (label := results[i][axis]) is not None:
                    cut[label] = number
        agrees = all(cut_axes(results[i], cut, len(self.counts)) == axes for i, axes in asked)
        return cut if agrees else None

    def _mixer(self, eqn: ir.Eqn, asked: Sequence[tuple[int, Axes | None]]) -> ir.Eqn | None:
        signature = self.graph.axes[eqn]
        for i, axes in asked:
            for axis in axes or ():
                if axis is not None and signature.results[i][axis] is None:
                    return signature.mixers.get((i, axis), eqn)
        return None

    def _can_cut(self, eqn: ir.Eqn, cut: _Cut) -> bool:
        signature = self.graph.axes[eqn]
        if any(signature.blocks[label] % self.counts[i] for label, i in cut.items()):
            return False
        for labels in (*signature.operands, *signature.results, *signature.meetings):
            found = [cut[label] for label in labels if label in cut]
            if len(found) > len(set(found)):
                return False
        operands = [atom for atom, labels in zip(eqn.invars, signature.operands) if not cut.keys().isdisjoint(labels)]
        return all(isinstance(atom, ir.Var) and self.may_take(atom) for atom in operands)

    def _cut(self, node: int, cut: _Cut) -> None:
        eqn, rank = self.graph.eqns[node], len(self.counts)
        signature = self.graph.axes[eqn]
        self.partial.append((node, cut))
        self.demand.take_in(node)
        self.made.update((var, cut_axes(labels, cut, rank)) for var, labels in zip(eqn.outvars, signature.results))
        for atom, labels in cut_operands(eqn, cut, self.graph):
            self.demand.ask(atom, cut_axes(labels, cut, rank))


def cut_operands(eqn: ir.Eqn, cut: _Cut, graph: Graph) -> list[tuple[ir.Atom, Any]]:
    """What a cut equation reads, with the labels of each.

    A product reads a shared matrix as it is stored. Its transpose would be moved out of a loop, and stored too.
    """
    operands: list[tuple[ir.Atom, Any]] = list(zip(eqn.invars, graph.axes[eqn].operands))
    if eqn.primitive.name == "dot_general":
        for i, (atom, labels) in enumerate(operands):
            if cut.keys().isdisjoint(labels) and ir.is_unsharded(atom):
                stored = graph.view(atom, Step.TRANSPOSE)
                operands[i] = stored.source, tuple(stored.labels(labels))
    return operands


def cut_axes(labels: Labels, cut: _Cut, rank: int) -> Axes:
    found = {cut[label]: axis for axis, label in enumerate(labels) if label in cut}
    return tuple(found.get(i) for i in range(rank))


def _is_cut(axes: Axes) -> bool:
    return any(axis is not None for axis in axes)
