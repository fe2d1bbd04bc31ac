"""The walk back from some readers to the work that they need."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from jaxpasses import ir
from jaxpasses.analysis.dependence import Dependences

# Says which part of a value is read: along which axes, or in which cases of a predicate.
T = TypeVar("T")


class Demand(Generic[T]):
    """Collects which parts of each value are read. Iterating gives their producers, each after all that read it."""

    def __init__(self, order: Dependences, readers: Iterable[int] = ()) -> None:
        self._order = order
        self._parts: dict[ir.Var, list[T]] = collections.defaultdict(list)
        self._readers = set(readers)
        self._queued: set[int] = set()
        self._queue: list[int] = []

    def __iter__(self) -> Iterator[int]:
        while self._queue:
            yield -heapq.heappop(self._queue)

    def visit(self, node: int) -> None:
        if node not in self._queued:
            self._queued.add(node)
            heapq.heappush(self._queue, -node)

    def ask(self, atom: ir.Atom, part: T) -> None:
        if not isinstance(atom, ir.Var) or part in self._parts[atom]:
            return
        self._parts[atom].append(part)
        node = self._order.node_of.get(atom)
        if node is not None and node not in self._queued:
            self.visit(node)

    def take_in(self, node: int) -> None:
        """Note that `node` reads no more of its operands than it asks for."""
        self._readers.add(node)

    def parts_of(self, var: ir.Var) -> list[T]:
        return self._parts.get(var, [])

    def parts_of_results(self, node: int) -> list[T]:
        return [part for var in self._order.eqns[node].outvars for part in self._parts.get(var, ())]

    def all_parts(self) -> list[tuple[ir.Var, T]]:
        return [(var, part) for var, parts in self._parts.items() for part in parts]

    def is_private(self, node: int) -> bool:
        """Whether nothing reads the results of `node` but what the walk has taken in."""
        return all(var not in self._order.results and self.has_taken_in(var) for var in self._order.eqns[node].outvars)

    def has_taken_in(self, var: ir.Var) -> bool:
        """Whether the walk has taken in all that read `var`."""
        return self._readers.issuperset(self._order.readers[var])
