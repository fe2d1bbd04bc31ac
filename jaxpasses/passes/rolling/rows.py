"""Values that are rows of one array, so that a loop can read them where they lie."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.rolling.repeats import position
from jaxpasses.passes.rolling.trips import Place, Trips

# So many trips at either end may stay out of a loop, to spare it a copy of what the others read.
_MOST_LEFT_OUT = 2


class Row(NamedTuple):
    stack: ir.Var
    number: int


class Rows:
    """Knows the rows that the program takes from its arrays, and those that the loops so far will stack."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._stacked: dict[ir.Atom, Row] = {}
        self._rolled: set[int] = set()

    def add(self, trips: Trips) -> dict[Place, ir.Var]:
        """New variables for what a loop stacks."""
        stacks = {}
        for place in trips.stacked:
            results = trips.results(place)
            aval = ir.with_shape(results[0], (trips.count, *ir.shape(results[0])))
            stacks[place] = ir.Var(aval.update(weak_type=False))
            self._stacked.update({var: Row(stacks[place], number) for number, var in enumerate(results)})
        self._rolled.update(trips.nodes)
        return stacks

    def is_stacked_by_a_loop(self, atom: ir.Atom) -> bool:
        return isinstance(atom, ir.Var) and atom in self._stacked

    def common(self, atoms: Sequence[ir.Atom]) -> tuple[ir.Var, list[int]] | None:
        """The array of which all are rows, and their numbers."""
        rows = list(filter(None, map(self._row, atoms)))
        if len(rows) < len(atoms) or len({row.stack for row in rows}) > 1:
            return None
        return rows[0].stack, [row.number for row in rows]

    def trimmed(self, trips: Trips) -> Trips:
        """Without the first or last trips, if they alone read something else. A backward pass often has such."""
        first, stop = 0, trips.count
        for atoms in trips.varying.values():
            stacks = [row and row.stack for row in map(self._row, atoms)]
            ((usual, _),) = collections.Counter(stacks).most_common(1)
            inside = [trip for trip, stack in enumerate(stacks) if usual is not None and stack is usual]
            if inside and len(inside) == inside[-1] + 1 - inside[0] >= trips.count - _MOST_LEFT_OUT:
                first, stop = max(first, inside[0]), min(stop, inside[-1] + 1)
        return trips.within(first, stop) if 2 < stop - first < trips.count else trips

    def _row(self, atom: ir.Atom) -> Row | None:
        if not isinstance(atom, ir.Var) or (eqn := self._graph.producer(atom)) is None:
            return None
        if self._graph.order.node(eqn) in self._rolled:
            return self._stacked.get(atom)
        if eqn.primitive.name == "unstack" and eqn.params["axis"] == 0:
            stack, number = eqn.invars[0], eqn.outvars.index(atom)
        elif eqn.primitive.name == "squeeze" and (cut := self._graph.producer(eqn.invars[0])):
            if cut.primitive.name != "slice" or not (start := position(cut)) or tuple(eqn.params["dimensions"]) != (0,):
                return None
            stack, number = cut.invars[0], int(start[0])
        else:
            return None
        is_at_hand = isinstance(stack, ir.Var) and self._rolled.isdisjoint(self._graph.order.producers([stack]))
        return Row(stack, number) if is_at_hand and ir.shape(stack)[1:] == ir.shape(atom) else None  # type: ignore[arg-type]
