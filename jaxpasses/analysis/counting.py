"""Values that only count along one axis, and the masks and indices that are made of them."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.views import Step

if TYPE_CHECKING:
    from jaxpasses.analysis.graph import Graph

_SAME_NUMBERS = Step.TRANSPOSE | Step.BROADCAST | Step.SQUEEZE | Step.COPY


class Count(NamedTuple):
    """Each element is its own position along `axis`, plus `offset`."""

    axis: int
    offset: int


class OneHot(NamedTuple):
    """Flags that are set where the position along `axis`, plus `offset`, equals `ids`. These do not vary along it."""

    ids: ir.Atom
    axis: int
    offset: int


def one_hot(flags: ir.Atom, graph: Graph) -> OneHot | None:
    test = graph.producer(flags)
    if test is None or test.primitive.name != "eq":
        return None
    for ids, positions in (test.invars, test.invars[::-1]):
        count = count_of(positions, graph)
        if count is None or ir.shape(positions)[count.axis] == 1:
            continue
        spread = graph.view(ids, _SAME_NUMBERS)
        if count.axis not in spread.axes and None not in spread.axes:
            return OneHot(ids, count.axis, count.offset)
    return None


def count_of(atom: ir.Atom, graph: Graph) -> Count | None:
    view = graph.view(atom, _SAME_NUMBERS)
    found = _count_made(view.source, graph)
    place = None if found is None else view.places[found.axis]
    if found is None or place is None:
        return None
    # A narrow type may have wrapped around.
    limits = np.iinfo(ir.dtype(atom))
    fits = limits.min <= found.offset and found.offset + ir.shape(atom)[place] - 1 <= limits.max
    return Count(place, found.offset) if fits else None


def _count_made(atom: ir.Atom, graph: Graph) -> Count | None:
    eqn = graph.producer(atom)
    if eqn is None or not ir.has_dtype(atom, jnp.integer) or not ir.has_static_shape(atom):
        return None
    name = eqn.primitive.name
    if name == "iota":
        return Count(eqn.params["dimension"], 0)
    if name == "convert_element_type":
        return count_of(eqn.invars[0], graph)
    if name in ("add", "sub"):
        left, right = eqn.invars
        if name == "add" and graph.constant(left) is not None:
            left, right = right, left
        if (shift := graph.constant(right)) is not None and (found := count_of(left, graph)):
            return Count(found.axis, found.offset + int(shift if name == "add" else -shift))
    return None
