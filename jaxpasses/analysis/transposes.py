"""The transposes in front of a product: those that were written, and those that XLA would add."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis.dependence import DependenceGraph


@dataclasses.dataclass(frozen=True)
class Transposed:
    """A value as `transpose(atom, order)`, followed by the dtype conversions in `casts`."""

    atom: ir.Atom
    order: tuple[int, ...]
    casts: tuple[ir.Eqn, ...] = ()

    @staticmethod
    def plain(atom: ir.Atom) -> Transposed:
        return Transposed(atom, tuple(range(len(ir.shape(atom)))))

    @property
    def moves(self) -> bool:
        wide = [axis for axis in self.order if ir.shape(self.atom)[axis] != 1]
        return wide != sorted(wide)

    def labels(self, transposed: Sequence[Hashable]) -> list[Hashable]:
        """The labels of `atom`, given those of the transposed value."""
        return [transposed[self.order.index(axis)] for axis in range(len(self.order))]

    def read(self, values: ir.Values) -> Any:
        value = values.read(self.atom)
        for cast in self.casts:
            (value,) = ir.bind(cast, [value])
        return value


def see_through_transposes(atom: ir.Atom, graph: DependenceGraph) -> Transposed:
    found = Transposed.plain(atom)
    while eqn := graph.definition(found.atom):
        if eqn.primitive.name == "transpose":
            order = tuple(eqn.params["permutation"][axis] for axis in found.order)
            found = Transposed(eqn.invars[0], order, found.casts)
        elif eqn.primitive.name == "convert_element_type" and eqn.params["sharding"] is None:
            found = Transposed(eqn.invars[0], found.order, (eqn, *found.casts))
        else:
            break
    return found


def larger_side(dot: ir.Eqn) -> int:
    return int(ir.size(dot.invars[1]) > ir.size(dot.invars[0]))


def reads_in_place(dot: ir.Eqn) -> bool:
    """Whether the larger operand has its batch axes first. If not, XLA transposes it."""
    side = larger_side(dot)
    wide = [axis for axis, size in enumerate(ir.shape(dot.invars[side])) if size != 1]
    batch = sorted(axis for axis in dot.params["dimension_numbers"][1][side] if axis in wide)
    return batch == wide[: len(batch)]
