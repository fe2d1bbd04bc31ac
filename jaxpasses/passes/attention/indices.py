"""Where a loop reads and writes a buffer, as a sum of its counters."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis import counting
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.predicates import counters
from jaxpasses.analysis.views import Step

# For each variable, how often it is added. `_ONE` stands for the number 1, and `_PLACE` for an element's own position.
Sum = collections.Counter[Hashable]
_ONE, _PLACE = "one", "place"


class Access(NamedTuple):
    """One position along `axis`, which `eqn` reads or writes."""

    eqn: ir.Eqn
    axis: int
    position: Sum


def single_positions(eqn: ir.Eqn, graph: Graph) -> list[Access]:
    """The axes of its first operand along which an equation touches one position, the same for all of its rows."""
    name, shape = eqn.primitive.name, ir.shape(eqn.invars[0]) if eqn.invars else ()
    if name in ("dynamic_slice", "dynamic_update_slice"):
        sizes, indices = ir.shape(ir.slices_of(eqn)), dict(enumerate(eqn.invars[len(eqn.invars) - len(shape) :]))
    elif name in ("gather", "scatter"):
        indexed = ir.Indexing.of(eqn).indexed
        sizes, indices = tuple(ir.slice_sizes(eqn)), dict(zip(indexed, _columns(eqn.invars[1], len(indexed), graph)))
    else:
        return []
    sums = {axis: _as_sum(index, graph) for axis, index in indices.items() if sizes[axis] == 1 < shape[axis]}
    return [Access(eqn, axis, index) for axis, index in sums.items() if index is not None and not index[_PLACE]]


def _columns(indices: ir.Atom, count: int, graph: Graph) -> list[ir.Atom]:
    if count == 1:
        return [indices]
    maker = graph.producer(graph.view(indices, Step.COPY | Step.CAST | Step.BROADCAST).source)
    is_joined = maker is not None and maker.primitive.name == "concatenate" and len(maker.invars) == count
    return list(maker.invars) if maker and is_joined else []


def _as_sum(atom: ir.Atom, graph: Graph) -> Sum | None:
    """This ignores overflow, and the wrapping of a negative index. New code tests the true positions."""
    source = graph.view(atom, Step.REARRANGE | Step.COPY | Step.CAST).source
    if (number := graph.constant(source)) is not None:
        return Sum({_ONE: int(number)})
    if count := counting.count_of(source, graph):
        return Sum({_PLACE: 1, _ONE: count.offset})
    eqn = graph.producer(source)
    name = eqn.primitive.name if eqn else None
    if eqn and name in ("add", "sub"):
        left, right = (_as_sum(operand, graph) for operand in eqn.invars)
        if left is not None and right is not None:
            (left.update if name == "add" else left.subtract)(right)
        return None if right is None else left
    if eqn and name == "pvary":
        return _as_sum(eqn.invars[0], graph)
    if eqn and name == "select_n" and _is_negative_test(eqn, graph):
        return _as_sum(eqn.invars[1], graph)
    return Sum(ir.variables([source])) if isinstance(source, ir.Var) and ir.size(source) == 1 else None


def _is_negative_test(select: ir.Eqn, graph: Graph) -> bool:
    test = graph.producer(select.invars[0])
    return test is not None and test.primitive.name == "lt" and graph.constant(test.invars[1]) == 0


def step_of(index: Sum, loop: ir.Loop, inner: Graph, outer: Graph) -> int | None:
    """By how much an index grows on each trip, if that is known."""
    steps: dict[Hashable, int] = {_ONE: 0, **{carry.old: step for carry, step in counters.steps(loop)}}
    steps |= dict.fromkeys(invariants(loop, inner), 0)
    for var, stacked in zip(loop.slices, loop.split(loop.eqn.invars).stacked):
        if len(ir.shape(stacked)) == 1 and (numbers := _as_sum(stacked, outer)) is not None:
            steps[var] = -numbers[_PLACE] if loop.eqn.params["reverse"] else numbers[_PLACE]
    terms = {key: times for key, times in index.items() if times}
    return sum(steps[key] * times for key, times in terms.items()) if terms.keys() <= steps.keys() else None


def invariants(loop: ir.Loop, inner: Graph) -> set[ir.Var]:
    inputs = [*(inner.scope.invariant or ()), *loop.body.constvars]
    inputs += [carry.old for carry in loop.carries if carry.new is carry.old]
    return {var for node in inner.order.loop_invariant(inputs) for var in inner.eqns[node].outvars}.union(inputs)


def distance(a: Sum, b: Sum) -> int | None:
    """`a - b`, if that is a known number."""
    is_known = all(a[key] == b[key] for key in (*a, *b) if key != _ONE)
    return a[_ONE] - b[_ONE] if is_known else None


def write_of(carry: ir.Carry, graph: Graph) -> list[Access]:
    """Where a trip may change a carry, if it only writes or blends in single positions."""
    eqn = graph.producer(carry.new)
    if eqn and eqn.primitive.name == "select_n" and len(eqn.invars) == 3 and carry.old in eqn.invars[1:]:
        flags = graph.view(eqn.invars[0], Step.SPREAD)
        if (hot := counting.one_hot(flags.source, graph)) and eqn.invars[1 + flags.negated] is carry.old:
            axis, index = flags.places[hot.axis], _as_sum(hot.ids, graph)
            return [Access(eqn, axis, index)] if axis is not None and index is not None and not hot.offset else []
        eqn = graph.producer(eqn.invars[2 if eqn.invars[1] is carry.old else 1])
    is_write = eqn is not None and eqn.primitive.name in ("dynamic_update_slice", "scatter")
    return single_positions(eqn, graph) if eqn and is_write and eqn.invars[0] is carry.old else []
