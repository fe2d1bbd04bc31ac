"""What must come before what, by data, effects and refs."""

from __future__ import annotations

import collections
import dataclasses
import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence

from jaxpasses import ir
from jaxpasses.analysis import effects, memo


class Dependences:
    """Data and order edges between the equations of one jaxpr. A node is an equation's index.

    Attributes:
        node_of: The node that defines each variable. Inputs have none.
        readers: The nodes that read each variable, each once, in source order.
        results: The variables that the jaxpr returns.
        before, after: For each node, its direct predecessors and successors by any edge.
        pure: For each node, whether it may be moved, repeated or skipped.
    """

    def __init__(self, jaxpr: ir.Jaxpr, *, differentiable: bool = True) -> None:
        self.eqns: Sequence[ir.Eqn] = jaxpr.eqns
        self.node_of = {var: node for node, eqn in enumerate(self.eqns) for var in eqn.outvars}
        self.readers: dict[ir.Var, list[int]] = collections.defaultdict(list)
        self.results = set(ir.variables(jaxpr.outvars))
        self.before: list[set[int]] = [set() for _ in self.eqns]
        self.after: list[set[int]] = [set() for _ in self.eqns]
        self.pure: list[bool] = []

        refs = _RefOrder()
        last_ordered: list[int] = []
        for node, eqn in enumerate(self.eqns):
            earlier = self.before[node]
            for var in dict.fromkeys(ir.variables(eqn.invars)):
                self.readers[var].append(node)
                if var in self.node_of:
                    earlier.add(self.node_of[var])
            self.pure.append(effects.is_pure(eqn, differentiable=differentiable))
            if not self.pure[node]:
                earlier.update(refs.access(node, eqn))
                if effects.is_ordered(eqn, differentiable=differentiable):
                    earlier.update(last_ordered)
                    last_ordered = [node]
            for other in earlier:
                self.after[other].add(node)

    @classmethod
    def of(cls, jaxpr: ir.Jaxpr, *, differentiable: bool = True) -> Dependences:
        return memo.recall(jaxpr, (cls, differentiable), lambda: cls(jaxpr, differentiable=differentiable))

    def node(self, eqn: ir.Eqn) -> int:
        return self.node_of[eqn.outvars[0]] if eqn.outvars else self.eqns.index(eqn)

    def definition(self, atom: ir.Atom) -> ir.Eqn | None:
        node = self.node_of.get(atom) if isinstance(atom, ir.Var) else None
        return None if node is None else self.eqns[node]

    def producers(self, atoms: Iterable[ir.Atom]) -> list[int]:
        return [self.node_of[var] for var in ir.variables(atoms) if var in self.node_of]

    def is_read(self, var: ir.Var | None) -> bool:
        return var in self.results or (var is not None and bool(self.readers[var]))

    def ancestors(self, nodes: Iterable[int]) -> set[int]:
        """`nodes` and all that must come before them."""
        return _reachable(nodes, self.before, len(self.eqns))

    def descendants(self, nodes: Iterable[int]) -> set[int]:
        """`nodes` and all that must come after them."""
        return _reachable(nodes, self.after, len(self.eqns))

    def escaping(self, nodes: Iterable[int]) -> list[ir.Var]:
        """The variables that `nodes` define and something else reads, in source order."""
        inside = set(nodes)
        return [
            var
            for node in sorted(inside)
            for var in self.eqns[node].outvars
            if var in self.results or not inside.issuperset(self.readers[var])
        ]

    def between(self, nodes: Iterable[int]) -> set[int]:
        """The other nodes on any path from one of `nodes` to another."""
        ends = set(nodes)
        reaching = set(ends)
        for node in sorted(_reachable(ends, self.after, max(ends)), reverse=True):
            if not reaching.isdisjoint(self.after[node]):
                reaching.add(node)
        return reaching - ends

    def levels(self, nodes: Iterable[int], is_beside: Callable[[int, int], bool]) -> dict[int, int]:
        """Sort some nodes into loops. For them and all between them, this gives how many loops must have ended first.

        Args:
            is_beside: Whether a node can run in the same loop as an earlier one that it reads.
        """
        inside, levels = set(nodes), dict[int, int]()
        for node in sorted(self.between(inside) | inside):
            levels[node] = 0
            for earlier in levels.keys() & self.before[node]:
                must_end = earlier in inside and not (node in inside and is_beside(node, earlier))
                levels[node] = max(levels[node], levels[earlier] + must_end)
        return levels

    def loop_invariant(self, inputs: Iterable[ir.Var]) -> set[int]:
        """The pure nodes that depend on nothing but `inputs` and constants."""
        fixed, nodes = set(inputs), set()
        for node, eqn in enumerate(self.eqns):
            if self.pure[node] and fixed.issuperset(ir.variables(eqn.invars)):
                nodes.add(node)
                fixed.update(eqn.outvars)
        return nodes

    def schedule(
        self, groups: Iterable[Sequence[int]], also_after: Mapping[int, set[int]] | None = None
    ) -> list[tuple[int, ...]]:
        """Order all nodes so that each of the disjoint `groups` runs as one step.

        A group stands where its last node stood, and only what depends on it is put off. Where groups
        would form a cycle, one is broken up again into single nodes.

        Args:
            also_after: For the last nodes of some groups, further nodes that the group waits for unless it is broken.
        """
        step_of: list[tuple[int, ...]] = [(node,) for node in range(len(self.eqns))]
        groups = [group for group in groups if len(group) > 1]
        if not groups and not also_after:
            return step_of
        awaited, awaiting = dict(also_after or {}), collections.defaultdict(list)
        for last, nodes in awaited.items():
            for node in nodes:
                awaiting[node].append(last)
        for group in groups:
            step = tuple(sorted(group))
            for node in step:
                step_of[node] = step
        done = [False] * len(self.eqns)
        waiting: dict[int, int] = {}  # by a step's last node
        ready: list[int] = []

        def enlist(step: tuple[int, ...]) -> None:
            last = step[-1]
            waiting[last] = sum(not done[p] and step_of[p][-1] != last for n in step for p in self.before[n])
            waiting[last] += sum(not done[node] for node in awaited.get(last, ()))
            if not waiting[last]:
                heapq.heappush(ready, last)

        for node, step in enumerate(step_of):
            if node == step[-1]:
                enlist(step)
        order: list[tuple[int, ...]] = []
        for first in range(len(self.eqns)):
            while not done[first]:
                if not ready:
                    stuck = step_of[first]
                    awaited.pop(stuck[-1], None)
                    for node in stuck:
                        step_of[node] = (node,)
                    for node in stuck:
                        enlist((node,))
                step = step_of[heapq.heappop(ready)]
                order.append(step)
                for node in step:
                    done[node] = True
                freed = [step_of[s][-1] for node in step for s in self.after[node] if not done[s]]
                freed += [last for node in step for last in awaiting.get(node, ()) if last in awaited]
                for later in freed:
                    waiting[later] -= 1
                    if not waiting[later]:
                        heapq.heappush(ready, later)
        return order


def _reachable(start: Iterable[int], edges: Sequence[set[int]], limit: int) -> set[int]:
    found = set(start)
    stack = list(found)
    while stack:
        for node in edges[stack.pop()]:
            if node < limit and node not in found:
                found.add(node)
                stack.append(node)
    return found


@dataclasses.dataclass
class _Memory:
    last_write: int | None = None
    reads_since: list[int] = dataclasses.field(default_factory=list)


class _RefOrder:
    """Read-after-write, write-after-read and write-after-write edges."""

    def __init__(self) -> None:
        # A caller may pass one ref twice, so all refs that come from outside count as one memory.
        outside = _Memory()
        self._memories: dict[ir.Var, list[_Memory]] = collections.defaultdict(lambda: [outside])

    def access(self, node: int, eqn: ir.Eqn) -> set[int]:
        """Record the accesses of `eqn` and return the earlier nodes that they must follow."""
        refs = [var for var in ir.variables(eqn.invars) if ir.is_ref(var)]
        earlier = set()
        for ref in refs:
            for memory in self._memories[ref]:
                if memory.last_write is not None:
                    earlier.add(memory.last_write)
                if effects.only_reads(eqn, ref):
                    memory.reads_since.append(node)
                else:
                    earlier.update(memory.reads_since)
                    memory.last_write, memory.reads_since = node, []
        for var in filter(ir.is_ref, eqn.outvars):
            self._memories[var] = [memory for ref in refs for memory in self._memories[ref]] or [_Memory()]
        return earlier - {node}
