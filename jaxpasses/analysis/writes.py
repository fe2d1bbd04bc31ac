"""Find selects whose cases are one buffer after a few writes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.facts import Facts
from jaxpasses.analysis.families import WRITES
from jaxpasses.analysis.lanes import Lanes, find_lanes, is_guard
from jaxpasses.analysis.terms import Terms

_LONGEST_CHAIN = 32


class Version(NamedTuple):
    """A state of the buffer. Transposing `var` by `order` gives it the axes of the select."""

    var: ir.Var
    order: tuple[int, ...]


class Write(NamedTuple):
    eqn: ir.Eqn
    order: tuple[int, ...]

    @property
    def update_position(self) -> int:
        return 1 if self.eqn.primitive.name == "dynamic_update_slice" else 2


@dataclasses.dataclass(frozen=True)
class SelectedWrites:
    """A select whose cases are all `buffer`, each after the writes in its chain."""

    select: ir.Eqn
    lanes: Lanes
    buffer: Version
    chains: Sequence[Sequence[Write]]

    @property
    def writes(self) -> list[Write]:
        return [write for chain in self.chains for write in chain]

    @property
    def written(self) -> int:
        return sum(ir.size(write.eqn.invars[write.update_position]) for write in self.writes)


def match_selected_writes(eqn: ir.Eqn, graph: DependenceGraph, terms: Terms) -> SelectedWrites | None:
    if eqn.primitive.name != "select_n" or not ir.has_static_shape(eqn.outvars[0]):
        return None
    which, *cases = eqn.invars
    if not isinstance(which, ir.Var) or not any(_is_written(case, graph) for case in cases):
        return None
    lanes = find_lanes(which, graph, terms)
    histories = [_history(atom, case, lanes, graph, terms) for case, atom in enumerate(cases)]
    for buffer in histories[0]:
        if all(buffer in history for history in histories):
            chains = [history[buffer] for history in histories]
            return SelectedWrites(eqn, lanes, buffer, chains) if any(chains) else None
    return None


def _is_written(atom: ir.Atom, graph: DependenceGraph) -> bool:
    while (eqn := graph.definition(atom)) and eqn.primitive.name == "transpose":
        atom = eqn.invars[0]
    return eqn is not None and eqn.primitive.name in WRITES


def _history(
    atom: ir.Atom, case: int, lanes: Lanes, graph: DependenceGraph, terms: Terms
) -> dict[Version, list[Write]]:
    """Each earlier version of a buffer, latest first, with the writes made since."""
    versions: dict[Version, list[Write]] = {}
    writes: list[Write] = []
    order = tuple(range(len(ir.shape(atom))))
    while isinstance(atom, ir.Var) and len(writes) <= _LONGEST_CHAIN:
        versions[Version(atom, order)] = writes
        if (eqn := graph.definition(atom)) is None:
            break
        if _can_be_masked(eqn):
            atom, writes = eqn.invars[0], [Write(eqn, order), *writes]
        elif eqn.primitive.name == "transpose":
            atom, order = eqn.invars[0], tuple(eqn.params["permutation"][axis] for axis in order)
        elif is_guard(eqn, terms) and isinstance(eqn.invars[0], ir.Var) and len(eqn.invars) == 3:
            # Past a guard only if it lets derivatives through wherever the select takes this case.
            own = find_lanes(eqn.invars[0], graph, terms)
            facts = Facts().assuming(terms[lanes.source], 1 - case if lanes.negated else case)
            same_lanes = own.axes == tuple(order[axis] for axis in lanes.axes)
            if not same_lanes or facts.range_of(terms[own.source]).value != (not own.negated):
                break
            atom = eqn.invars[2]
        else:
            break
    return versions


def _can_be_masked(eqn: ir.Eqn) -> bool:
    name = eqn.primitive.name
    if name == "scatter":
        return eqn.params["update_jaxpr"] is None  # `.at[].apply` brings a function
    # An update that combines needs a value that changes nothing, which only the usual dtypes are sure to have.
    usual = (jnp.bool_, jnp.integer, jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)
    return name == "dynamic_update_slice" or (name in WRITES and ir.has_dtype(eqn.invars[0], *usual))
