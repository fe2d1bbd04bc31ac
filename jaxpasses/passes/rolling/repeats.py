"""Find stretches of a body in which the same operations recur, whatever they read."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.copies import has_plain_arrays
from jaxpasses.analysis.graph import Graph

# Each period that is tried takes one pass over the body.
_MOST_PERIODS = 48
# A trip may hold each operation several times. Some sequence of one of these lengths is then likely to be unique.
_SEQUENCES = 1, 4, 16, 64


class Repeat(NamedTuple):
    """From node `start` to node `stop`, each operation is the same as the one `period` nodes before."""

    start: int
    stop: int
    period: int


def repeats(graph: Graph, least_trips: int) -> list[Repeat]:
    """Those that would spare the most equations come first. They may overlap."""
    numbers: dict[Hashable, int] = {}
    keys = (_key(eqn) if is_pure else node for node, (eqn, is_pure) in enumerate(zip(graph.eqns, graph.order.pure)))
    kinds = np.array([numbers.setdefault(key, len(numbers)) for key in keys])
    found = [one for period in _likely_periods(kinds, least_trips) for one in _with_period(kinds, period, least_trips)]
    return sorted(found, key=lambda one: one.start + one.period - one.stop)


def position(eqn: ir.Eqn) -> tuple[int, ...] | None:
    """Where a slice reads, or where a pad puts its operand. Trips may differ in that."""
    if eqn.primitive.name == "slice" and set(eqn.params["strides"] or ()) <= {1}:
        return tuple(eqn.params["start_indices"])
    if eqn.primitive.name == "pad":
        lows, highs, betweens = zip(*eqn.params["padding_config"], (0, 0, 0))
        return lows[:-1] if min(*lows, *highs) >= 0 and not any(betweens) else None
    return None


def _key(eqn: ir.Eqn) -> Hashable:
    if not has_plain_arrays(eqn):
        return eqn
    types = tuple(atom.aval for atom in (*eqn.invars, *eqn.outvars))
    return eqn.primitive, eqn.ctx, types, _parameters(eqn) if position(eqn) is None else None


def _parameters(eqn: ir.Eqn) -> Hashable:
    """A loop or a branch is traced anew on each trip, so its bodies are compared by what they hold."""
    if eqn.primitive.name not in (*ir.LOOPS, "cond"):
        return ir.operation_key(eqn)
    others = tuple((name, value) for name, value in eqn.params.items() if "jaxpr" not in name and name != "branches")
    return others, *(_contents(body.jaxpr) for body in ir.bodies(eqn))


def _contents(body: ir.Jaxpr) -> Hashable:
    made = (var for eqn in body.eqns for var in eqn.outvars)
    numbers: dict[Any, int] = {var: number for number, var in enumerate((*body.constvars, *body.invars, *made))}

    def named(atoms: Any) -> Hashable:
        return tuple((numbers[x], x.aval) if isinstance(x, ir.Var) else ir.atom_key(x) for x in atoms)

    eqns = tuple((eqn.primitive, eqn.ctx, _parameters(eqn), named(eqn.invars)) for eqn in body.eqns)
    return tuple(map(id, body.consts)), eqns, named(body.outvars)


def _likely_periods(kinds: np.ndarray, least_trips: int) -> list[int]:
    """The distances at which sequences recur most."""
    votes = collections.Counter[int]()
    hashes, length = kinds.astype(np.uint64), 1
    for wanted in _SEQUENCES:
        while length < wanted:
            hashes, length = hashes[:-length] * np.uint64(0x9E3779B97F4A7C15 + 2 * length) + hashes[length:], 2 * length
        order = np.argsort(hashes, kind="stable")
        votes.update(np.diff(order)[np.diff(hashes[order]) == 0].tolist())
    periods = [period for period, count in votes.items() if count + 1 >= least_trips <= len(kinds) / period]
    return sorted(periods, key=lambda period: -votes[period] * period)[:_MOST_PERIODS]


def _with_period(kinds: np.ndarray, period: int, least_trips: int) -> Iterator[Repeat]:
    edges = np.flatnonzero(np.diff(kinds[:-period] == kinds[period:], prepend=False, append=False)).reshape(-1, 2)
    for start, stop in edges[edges[:, 1] - edges[:, 0] >= (least_trips - 1) * period].tolist():
        yield Repeat(start, stop + period, period)
