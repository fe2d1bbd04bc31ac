"""Split the supported equations of a jaxpr into as few groups as its dependences allow."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis.dependence import Dependences


def partition(graph: Dependences, supported: Sequence[bool]) -> list[list[int]]:
    """Groups of supported nodes that can each run as one step, in an order in which they can run.

    Each node gets a level, such that levels never fall along an edge and rise wherever an edge leaves the
    supported nodes. A level's supported nodes are a group, so no merge can make a cycle or break an order
    edge. The earliest levels give the fewest groups. A node with a choice of levels then joins its
    consumers or producers, failing that its siblings, and otherwise stays with unrelated nodes.
    """
    levels = _Levels(graph, supported)
    levels.sink_to_consumers()
    levels.join_neighbours()
    groups: dict[int, list[int]] = collections.defaultdict(list)
    for node, level in enumerate(levels.of):
        if supported[node]:
            groups[level].append(node)
    return [groups[level] for level in sorted(groups)]


class _Levels:
    def __init__(self, graph: Dependences, supported: Sequence[bool]) -> None:
        self.graph, self.supported = graph, supported
        self.nodes = range(len(graph.eqns))
        self.of = [0] * len(self.nodes)
        for node in self.nodes:
            self.of[node] = self._earliest([node])
        self.last = max((self.of[node] for node in self.nodes if supported[node]), default=0)

    def _rise(self, source: int, target: int) -> bool:
        return self.supported[source] and not self.supported[target]

    def _earliest(self, nodes: Sequence[int]) -> int:
        inside, before = set(nodes), self.graph.before
        return max((self.of[p] + self._rise(p, n) for n in nodes for p in before[n] if p not in inside), default=0)

    def _latest(self, nodes: Sequence[int], default: int) -> int:
        inside, after = set(nodes), self.graph.after
        return min((self.of[s] - self._rise(n, s) for n in nodes for s in after[n] if s not in inside), default=default)

    def sink_to_consumers(self) -> None:
        for node in reversed(self.nodes):
            latest = self._latest([node], self.last + 1)
            consumers = (self.of[other] for other in self.graph.after[node] if self.supported[other])
            if not self.supported[node] or latest in consumers:
                self.of[node] = latest

    def join_neighbours(self) -> None:
        """Move connected nodes together, where they can, to a level that holds their relatives."""
        graph = self.graph
        last_reader = {
            var: max((self.of[user] for user in users if self.supported[user]), default=0)
            for var, users in graph.readers.items()
        }
        for component in self._components():
            feasible = range(self._earliest(component), min(self._latest(component, self.last), self.last) + 1)
            adjacent = {other for node in component for other in graph.before[node] | graph.after[node]}
            partners = [self.of[other] for other in adjacent.difference(component) if self.supported[other]]
            siblings = [last_reader[var] for node in component for var in ir.variables(graph.eqns[node].invars)]
            options = [n for n in partners if n in feasible] or [n for n in siblings if n in feasible]
            level = max(options, default=self.of[component[0]])
            for node in component:
                self.of[node] = level

    def _components(self) -> list[list[int]]:
        """The supported nodes that edges within a level connect, latest first."""
        graph, seen, components = self.graph, set(), []
        for start in reversed(self.nodes):
            if not self.supported[start] or start in seen:
                continue
            component = [start]
            seen.add(start)
            for node in component:
                for other in sorted(graph.before[node] | graph.after[node]):
                    if self.supported[other] and self.of[other] == self.of[start] and other not in seen:
                        seen.add(other)
                        component.append(other)
            components.append(component)
        return components
