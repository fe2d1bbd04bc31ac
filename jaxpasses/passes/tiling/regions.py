"""Find the work in which one axis of a large value stays apart, from where that is made to where it is reduced."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.chances import is_dropout
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.tiling.cuts import Cut, cut_at

# A value counts as large if it has this share of the first one's elements.
_SHARE_OF_A_LARGE_VALUE = 1 / 8
_MOST_JOINS = 4


class Region:
    """The equations that make or read the large values, and the small work between them, such as a softmax's sums.

    Attributes:
        cuts: How each of its nodes is cut.
        levels: For each, how many loops must end before it can run. Something global stands between two levels.
        obstacles: The equations that need or give a large value whole.
    """

    def __init__(self, graph: Graph, seed: ir.Var, axis: int, fixed: Collection[int]) -> None:
        self.graph, self._fixed, self._least = graph, fixed, _SHARE_OF_A_LARGE_VALUE * ir.size(seed)
        self.seen: set[tuple[ir.Var, int]] = set()
        self.obstacles: list[ir.Eqn] = []
        self._core: dict[int, Cut] = {}
        found = [(seed, axis)]
        for _ in range(_MOST_JOINS):
            self._spread(found)
            self.cuts, self.levels = self._with_work_between()
            if not (found := self._large_neighbours()):
                break

    def is_large(self, atom: ir.Atom) -> bool:
        return ir.size(atom) >= self._least

    def maker(self, atom: ir.Atom, axis: int | None) -> int | None:
        """The node of the region that gives blocks of a value along this axis."""
        return _maker(atom, axis, self.cuts, self.graph)

    def afresh(self, atom: ir.Atom, axis: int) -> Cut | None:
        """A broadcast or an iota is made anew for each block. Its readers need not agree on what its axes mean."""
        eqn = self.graph.producer(atom)
        if eqn is None or eqn.primitive.name not in ("broadcast_in_dim", "iota") or not self.is_large(atom):
            return None
        cut = cut_at(eqn, len(eqn.invars), axis, self.graph)
        return cut if cut and not cut.read else None

    def _cut_of_maker(self, var: ir.Var, axis: int) -> Cut | None:
        eqn = self.graph.producer(var)
        if eqn is None or self.graph.order.node(eqn) in self._fixed:
            return None
        return cut_at(eqn, len(eqn.invars) + eqn.outvars.index(var), axis, self.graph)

    def _spread(self, start: Iterable[tuple[ir.Var, int]]) -> None:
        graph, pending = self.graph, list(start)
        for var, axis in pending:
            if (var, axis) in self.seen or self.afresh(var, axis):
                continue
            self.seen.add((var, axis))
            # Random bits are drawn whole, and are smallest as flags.
            if not (maker := graph.producer(var)) or is_dropout(var, graph):
                continue
            if not (made := self._cut_of_maker(var, axis)):
                self.obstacles.append(maker)
                continue
            found = [made]
            for reader in graph.users(var):
                is_free = graph.order.node(reader) not in self._fixed if reader.outvars else False
                if is_free and (cut := cut_at(reader, reader.invars.index(var), axis, graph)):
                    found.append(cut)
                else:
                    self.obstacles.append(reader)
            for cut in found:
                if self._core.setdefault(graph.order.node(cut.eqn), cut) is cut:
                    pending += self._large_values(cut)

    def _large_values(self, cut: Cut) -> list[tuple[ir.Var, int]]:
        return [(x, axis) for x, axis in (*cut.read, *cut.made) if isinstance(x, ir.Var) and self.is_large(x)]

    def _with_work_between(self) -> tuple[dict[int, Cut], dict[int, int]]:
        """Small work joins where it lets the large work on its two sides share a loop."""
        order, cuts, levels = self.graph.order, dict(self._core), dict[int, int]()
        for node in sorted(order.between(cuts).union(cuts)) if cuts else ():
            if node not in cuts and node not in self._fixed and (cut := self._following(node, cuts)):
                cuts[node] = cut
                level = self._level(node, cuts, levels)
                if not any(levels[earlier] == level for earlier in order.before[node] & cuts.keys()):
                    del cuts[node]
            levels[node] = self._level(node, cuts, levels)
        for node in sorted(cuts.keys() - self._core.keys(), reverse=True):
            if not any(levels[later] == levels[node] for later in order.after[node] & cuts.keys()):
                del cuts[node]
        return cuts, {node: levels[node] for node in cuts}

    def _following(self, node: int, cuts: dict[int, Cut]) -> Cut | None:
        graph = self.graph
        for place, atom in enumerate(graph.eqns[node].invars):
            for maker in cuts.keys() & graph.order.producers([atom]):
                if (axis := dict[ir.Atom, int](cuts[maker].made).get(atom)) is not None:
                    return cut_at(graph.eqns[node], place, axis, graph)
        return None

    def _level(self, node: int, cuts: dict[int, Cut], levels: dict[int, int]) -> int:
        order, eqn = self.graph.order, self.graph.eqns[node]
        axes = cuts[node].operands if node in cuts else [None] * len(eqn.invars)
        whole = order.producers(x for x, axis in zip(eqn.invars, axes) if _maker(x, axis, cuts, self.graph) is None)
        earlier = order.before[node] & levels.keys()
        return max((levels[other] + (other in cuts and other in whole) for other in earlier), default=0)

    def _large_neighbours(self) -> list[tuple[ir.Var, int]]:
        """Other large values that the small work needs, as the norm of a gradient needs those of all layers."""
        found, pending, visited = [], [self.cuts[node] for node in sorted(self.cuts.keys() - self._core.keys())], set()
        for cut in pending:
            found += [part for part in self._large_values(cut) if part not in self.seen and not self.afresh(*part)]
            for var, axis in cut.read:
                if not isinstance(var, ir.Var) or self.is_large(var) or var in visited:
                    continue
                visited.add(var)
                made = None if self.maker(var, axis) is not None else self._cut_of_maker(var, axis)
                if made and made.eqn.primitive.name in families.FUSIBLE | families.REDUCTIONS:
                    pending.append(made)
        return found


def _maker(atom: ir.Atom, axis: int | None, cuts: dict[int, Cut], graph: Graph) -> int | None:
    node = graph.order.node_of.get(atom) if isinstance(atom, ir.Var) else None
    return node if node in cuts and (atom, axis) in cuts[node].made else None
