"""Find the axes along which a value repeats itself, as it does after a broadcast."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis import effects, families
from jaxpasses.analysis.graph import Graph


class LabelledOperand(NamedTuple):
    """An operand that has some label, and how many copies it holds along it. 0 if it varies."""

    operand: int
    axis: int
    copies: int


class Copies:
    """For each value of a body and each axis along which it repeats itself, how many times."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._found: dict[ir.Var, dict[int, int]] = {}
        for eqn in graph.eqns:
            name = eqn.primitive.name
            if name == "broadcast_in_dim" or (name in families.FUSIBLE and self.reach(eqn)):
                self._note(eqn)

    def __getitem__(self, atom: ir.Atom) -> Mapping[int, int]:
        return self._found.get(atom, {}) if isinstance(atom, ir.Var) else {}

    def is_held_as_constant(self, atom: ir.Atom) -> bool:
        graph = self._graph
        if not isinstance(atom, ir.Var) or atom not in graph.constants:
            return False
        makers = [graph.eqns[node] for node in graph.order.ancestors(graph.order.producers([atom]))]
        reads = [atom, *(operand for eqn in makers for operand in eqn.invars)]
        return any(ir.size(read) > 1 and graph.producer(read) is None for read in reads)

    def reach(self, eqn: ir.Eqn) -> bool:
        return not self._found.keys().isdisjoint(ir.variables(eqn.invars))

    def along(self, eqn: ir.Eqn, label: int) -> list[LabelledOperand]:
        found = []
        for operand, (atom, labels) in enumerate(zip(eqn.invars, self._graph.axes[eqn].operands)):
            if label in labels:
                axis = labels.index(label)
                found.append(LabelledOperand(operand, axis, self[atom].get(axis, 0)))
        return found

    def _note(self, eqn: ir.Eqn) -> None:
        if not has_plain_arrays(eqn) or not effects.is_pure(eqn, differentiable=False):
            return
        signature = self._graph.axes[eqn]
        for var, labels in zip(eqn.outvars, signature.results):
            for axis, label in enumerate(labels):
                if label is None:
                    continue
                counts = [operand.copies for operand in self.along(eqn, label)]
                if all(counts) and (count := math.gcd(signature.blocks[label], *counts)) > 1:
                    self._found.setdefault(var, {})[axis] = count


def has_plain_arrays(eqn: ir.Eqn) -> bool:
    atoms = (*eqn.invars, *eqn.outvars)
    return all(ir.is_unsharded(atom) and ir.has_static_shape(atom) and ir.size(atom) for atom in atoms)
