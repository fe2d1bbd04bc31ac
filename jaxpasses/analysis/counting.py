"""Values that only count along one axis, and the masks and indices that are made of them."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.predicates import Known
from jaxpasses.analysis.views import Definitions, Step, view

_SAME_NUMBERS = Step.TRANSPOSE | Step.BROADCAST | Step.SQUEEZE | Step.COPY


class _Graph(Definitions, Protocol):
    """A `Graph` asks which inputs of a body count, so this module cannot import it."""

    jaxpr: ir.Jaxpr

    def constant(self, atom: ir.Atom) -> float | None: ...

    @property
    def known_inputs(self) -> tuple[Known, ...]: ...


class Count(NamedTuple):
    """Each element is its own position along `axis`, plus `offset`."""

    axis: int
    offset: int


class OneHot(NamedTuple):
    """Flags that are set where the position along `axis`, plus `offset`, equals `ids`. These do not vary along it."""

    ids: ir.Atom
    axis: int
    offset: int


def one_hot(flags: ir.Atom, graph: _Graph) -> OneHot | None:
    test = graph.producer(flags)
    if test and test.primitive.name == "pvary":
        test = graph.producer(view(graph, test.invars[0], Step.COPY).source)
    if test is None or test.primitive.name != "eq":
        return None
    for ids, positions in (test.invars, test.invars[::-1]):
        count = count_of(positions, graph)
        if count is None or ir.shape(positions)[count.axis] == 1:
            continue
        spread = view(graph, ids, _SAME_NUMBERS)
        if count.axis not in spread.axes and None not in spread.axes:
            return OneHot(ids, count.axis, count.offset)
    return None


def count_of(atom: ir.Atom, graph: _Graph) -> Count | None:
    same = view(graph, atom, _SAME_NUMBERS)
    found = _count_made(same.source, graph)
    place = None if found is None else same.places[found.axis]
    if found is None or place is None:
        return None
    # A narrow type may have wrapped around.
    limits = np.iinfo(ir.dtype(atom))
    fits = limits.min <= found.offset and found.offset + ir.shape(atom)[place] - 1 <= limits.max
    return Count(place, found.offset) if fits else None


def _count_given(atom: ir.Atom, graph: _Graph) -> Count | None:
    """A constant from NumPy, or a value that was made outside this loop or branch."""
    if isinstance(atom, ir.Var) and atom not in graph.jaxpr.constvars:
        found = dict(zip(graph.jaxpr.invars, graph.known_inputs)).get(atom)
        return Count(*found.count_along) if found and found.count_along else None
    value = atom.val if isinstance(atom, ir.Literal) else ir.constants(graph.jaxpr)[atom]
    if isinstance(value, jax.core.Tracer) or ir.size(atom) < 2 or ir.size(atom) not in ir.shape(atom):
        return None
    numbers = np.asarray(value).ravel()
    counts = np.array_equal(numbers, int(numbers[0]) + np.arange(numbers.size))
    return Count(ir.shape(atom).index(numbers.size), int(numbers[0])) if counts else None


def _count_made(atom: ir.Atom, graph: _Graph) -> Count | None:
    eqn = graph.producer(atom)
    if not ir.has_dtype(atom, jnp.integer) or not ir.has_static_shape(atom):
        return None
    if eqn is None:
        return _count_given(atom, graph)
    if eqn.primitive.name == "copy":
        return _count_given(eqn.invars[0], graph)
    name = eqn.primitive.name
    if name == "iota":
        return Count(eqn.params["dimension"], 0)
    if name in ("convert_element_type", "pvary"):
        return count_of(eqn.invars[0], graph)
    if name in ("add", "sub"):
        left, right = eqn.invars
        if name == "add" and graph.constant(left) is not None:
            left, right = right, left
        if (shift := graph.constant(right)) is not None and (found := count_of(left, graph)):
            return Count(found.axis, found.offset + int(shift if name == "add" else -shift))
    return None
