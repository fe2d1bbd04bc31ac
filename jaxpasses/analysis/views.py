"""The same data, viewed otherwise: what a value was before it was transposed, broadcast, reshaped or converted."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from jaxpasses import ir
from jaxpasses.analysis import axes, families
from jaxpasses.analysis.predicates import Terms


class Definitions(Protocol):
    """What a view needs of a `Graph`."""

    def producer(self, atom: ir.Atom) -> ir.Eqn | None: ...

    @property
    def terms(self) -> Terms: ...


class Step(enum.Flag):
    """The kinds of equation that a view may look through."""

    NONE = 0
    TRANSPOSE = enum.auto()
    BROADCAST = enum.auto()
    SQUEEZE = enum.auto()  # a reshape that only adds or removes axes of size 1
    RESHAPE = enum.auto()  # any other
    SLICE = enum.auto()
    COPY = enum.auto()
    CAST = enum.auto()  # a conversion, which may round
    RESPELL = enum.auto()  # elementwise work that gives the same numbers or their negation, as `p.astype(int) > 0`

    REARRANGE = TRANSPOSE | BROADCAST | SQUEEZE | RESHAPE
    # Whatever lies between an array of flags and the predicate that it becomes.
    SPREAD = TRANSPOSE | BROADCAST | SQUEEZE | RESPELL


_KINDS = {
    "transpose": Step.TRANSPOSE,
    "broadcast_in_dim": Step.BROADCAST,
    "squeeze": Step.SQUEEZE,
    "reshape": Step.RESHAPE,
    "slice": Step.SLICE,
    "copy": Step.COPY,
    "name": Step.COPY,
    "stop_gradient": Step.COPY,
    "convert_element_type": Step.CAST,
}


@dataclasses.dataclass(frozen=True)
class View:
    """A value as what some steps make of `source`.

    Attributes:
        places: For each axis of `source`, the axis of the value along which it lies whole, if there is one.
        steps: The equations on the way, in the order in which they run.
        negated: Whether the value is the negation of the flags in `source`.
    """

    source: ir.Atom
    places: tuple[int | None, ...]
    steps: tuple[ir.Eqn, ...] = ()
    negated: bool = False

    @staticmethod
    def plain(atom: ir.Atom) -> View:
        return View(atom, tuple(range(len(ir.shape(atom)))))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `source`, without its axes of size 1."""
        return tuple(size for size in ir.shape(self.source) if size != 1)

    @property
    def axes(self) -> tuple[Any, ...]:
        """Where each axis of `shape` lies in the value."""
        return tuple(place for place, size in zip(self.places, ir.shape(self.source)) if size != 1)

    @property
    def is_transposed(self) -> bool:
        return list(self.axes) != sorted(self.axes)

    def labels(self, of_value: Sequence[Hashable]) -> list[Hashable]:
        """The labels of the axes of `source`, given those of the value."""
        return [None if place is None else of_value[place] for place in self.places]


def view(graph: Definitions, atom: ir.Atom, through: Step) -> View:
    found = View.plain(atom)
    while (eqn := graph.producer(found.source)) is not None:
        position = _viewed_operand(eqn, graph, through)
        if position is None:
            break
        operand, negated = eqn.invars[position], found.negated
        if Step.RESPELL in through and eqn.primitive.name in families.ELEMENTWISE:
            negated ^= graph.terms[operand].polarity()[1] != graph.terms[found.source].polarity()[1]
        places = tuple(None if axis is None else found.places[axis] for axis in kept_axes(eqn, position))
        found = View(operand, places, (eqn, *found.steps), negated)
    return found


def kind_of(eqn: ir.Eqn) -> Step:
    kind = _KINDS.get(eqn.primitive.name, Step.NONE)
    if kind is Step.RESHAPE and eqn.params["dimensions"] is None:
        old, new = View.plain(eqn.invars[0]), View.plain(eqn.outvars[0])
        return Step.SQUEEZE if old.shape == new.shape else kind
    if kind is Step.CAST and eqn.params["sharding"] is not None:
        return Step.NONE
    return kind


def kept_axes(eqn: ir.Eqn, position: int = 0) -> list[int | None]:
    """For each axis of an operand, the axis of the result along which it lies whole, if there is one."""
    operands, (result, *_) = axes.label(eqn)
    result_shape = ir.shape(eqn.outvars[0])
    kept: list[int | None] = []
    for label, size in zip(operands[position], ir.shape(eqn.invars[position])):
        axis = result.index(label) if label is not None and label in result else None
        kept.append(axis if axis is not None and result_shape[axis] == size else None)
    return kept


def _viewed_operand(eqn: ir.Eqn, graph: Definitions, through: Step) -> int | None:
    name = eqn.primitive.name
    # Before `pvary` a value is not yet typed as differing between devices.
    if Step.RESPELL in through and name in families.ELEMENTWISE and name != "pvary":
        root = graph.terms[eqn.outvars[0]].polarity()[0]
        for position, atom in enumerate(eqn.invars):
            if isinstance(atom, ir.Var) and graph.terms[atom].polarity()[0] is root:
                return position
    if name in _KINDS and kind_of(eqn) & through and isinstance(eqn.invars[0], ir.Var):
        return 0
    return None
