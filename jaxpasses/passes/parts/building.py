"""Run the cuts of a plan."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis.demand.spans import WHOLE, Origin, Part
from jaxpasses.passes.parts import taking
from jaxpasses.passes.parts.cuts import Cut, PartsPlan
from jaxpasses.passes.parts.pricing import made_of


def build(plan: PartsPlan, nodes: Sequence[int], outputs: Sequence[ir.Var], values: ir.Values) -> list[Any]:
    """The whole of `outputs`. Those of `nodes` that have no cuts run as they are."""
    store = _Store(plan, values)
    steps = [(plan.graph.eqns[node], cut) for node in nodes for cut in cuts_of(plan, node)]
    # An index may be computed later than the work that it cuts.
    while steps:
        waiting = [(eqn, cut) for eqn, cut in steps if not store.try_to_run(eqn, cut)]
        assert len(waiting) < len(steps), "an index depends on the part that it names"
        steps = waiting
    return [store.get(var, WHOLE) for var in outputs]


def cuts_of(plan: PartsPlan, node: int) -> list[Cut]:
    if node in plan.cuts:
        return plan.cuts[node]
    eqn = plan.graph.eqns[node]
    return [Cut([WHOLE] * len(eqn.outvars), [(atom, WHOLE) for atom in eqn.invars], lambda _, *x: ir.bind(eqn, x))]


class _Store:
    """The parts of each value that have been traced so far."""

    def __init__(self, plan: PartsPlan, values: ir.Values) -> None:
        self._plan = plan
        self._parts: dict[ir.Var, dict[Part, Any]] = collections.defaultdict(dict)
        self._parts.update({var: {WHOLE: value} for var, value in values.items()})
        self._places: dict[Origin, Any] = {}

    def try_to_run(self, eqn: ir.Eqn, cut: Cut) -> bool:
        if not all(self._is_ready(atom, part) for atom, part in cut.needs):
            return False
        with ir.located_at(eqn):
            for origin in cut.origins:
                if origin not in self._places:
                    self._places[origin] = taking.locate(origin, self.get(origin.indices, WHOLE))
            operands = [self.get(atom, part) for atom, part in cut.asks]
            if cut.takes_rows:
                results = cut.build(self._places, *operands)
            else:
                rows = [(operand, part.rows) for operand, (_, part) in zip(operands, cut.asks)]
                results = taking.for_each_row(cut.build, rows, cut.parts, cut.origins, self._places)
        made = [(var, part) for var, part in zip(eqn.outvars, cut.made) if part is not None]
        for (var, part), result in zip(made, results, strict=True):
            self._parts[var][part] = result
        return True

    def get(self, atom: ir.Atom, part: Part) -> Any:
        if isinstance(atom, ir.Literal):
            return taking.take(atom.val, part, self._places) if part else atom.val
        parts = self._parts[atom]
        if part not in parts:
            held = self._holding(atom, part)
            if held is None:  # It is zero elsewhere.
                (made,), held = made_of(self._plan, atom), WHOLE
                parts[WHOLE] = taking.among_zeros(parts[made], made, atom, self._places)
            parts[part] = taking.take(parts[held], part, self._places, held=held)
        return parts[part]

    def _holding(self, var: ir.Var, part: Part) -> Part | None:
        made = [*made_of(self._plan, var), WHOLE]
        return next((own for own in made if own in self._parts[var] and part.within(own) is not None), None)

    def _is_ready(self, atom: ir.Atom, part: Part) -> bool:
        if isinstance(atom, ir.Literal) or self._holding(atom, part) is not None:
            return True
        return bool(self._parts[atom]) and self._plan.graph.order.node_of[atom] in self._plan.sparse
