"""Find selects whose cases are one buffer after a few writes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis.choices import is_guard
from jaxpasses.analysis.families import WRITES
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.predicates import Facts
from jaxpasses.analysis.views import Step, View
from jaxpasses.emit.masked_writes import can_be_masked

_LONGEST_CHAIN = 32


class Version(NamedTuple):
    """A state of the buffer. Transposing `var` by `order` gives it the axes of the select."""

    var: ir.Var
    order: tuple[int, ...]


class Write(NamedTuple):
    eqn: ir.Eqn
    order: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class SelectedWrites:
    """A select whose cases are all `buffer`, each after the writes in its chain."""

    flags: View
    buffer: Version
    chains: Sequence[Sequence[Write]]

    @property
    def writes(self) -> list[ir.Eqn]:
        return [write.eqn for chain in self.chains for write in chain]


def match_selected_writes(select: ir.Eqn, graph: Graph) -> SelectedWrites | None:
    which, *cases = select.invars
    if not isinstance(which, ir.Var) or not any(_is_written(case, graph) for case in cases):
        return None
    flags = graph.view(which, Step.SPREAD)
    histories = [_history(atom, case, flags, graph) for case, atom in enumerate(cases)]
    for buffer in histories[0]:
        if all(buffer in history for history in histories):
            chains = [history[buffer] for history in histories]
            return SelectedWrites(flags, buffer, chains) if any(chains) else None
    return None


def _is_written(atom: ir.Atom, graph: Graph) -> bool:
    eqn = graph.producer(graph.view(atom, Step.TRANSPOSE).source)
    return eqn is not None and eqn.primitive.name in WRITES and ir.has_static_shape(atom)


def _history(atom: ir.Atom, case: int, flags: View, graph: Graph) -> dict[Version, list[Write]]:
    """Each earlier version of a buffer, latest first, with the writes made since."""
    versions: dict[Version, list[Write]] = {}
    writes: list[Write] = []
    order = tuple(range(len(ir.shape(atom))))
    while len(writes) <= _LONGEST_CHAIN:
        stored = graph.view(atom, Step.TRANSPOSE)
        if not isinstance(stored.source, ir.Var):
            break
        order = tuple(stored.places.index(axis) for axis in order)
        versions[Version(stored.source, order)] = writes
        eqn = graph.producer(stored.source)
        if eqn and can_be_masked(eqn):
            atom, writes = eqn.invars[0], [Write(eqn, order), *writes]
        elif eqn and is_guard(eqn, graph) and _is_open(eqn, case, flags, order, graph):
            atom = eqn.invars[2]
        else:
            break
    return versions


def _is_open(guard: ir.Eqn, case: int, flags: View, order: Sequence[int], graph: Graph) -> bool:
    """Whether a guard lets derivatives through wherever the select takes this case."""
    if len(guard.invars) != 3:
        return False
    own = graph.view(guard.invars[0], Step.SPREAD)
    if own.axes != tuple(order[axis] for axis in flags.axes):
        return False
    facts = Facts().assuming(graph.terms[flags.source], 1 - case if flags.negated else case)
    return facts.range_of(graph.terms[own.source]).value == (not own.negated)
