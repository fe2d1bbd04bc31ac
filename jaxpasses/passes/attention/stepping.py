"""Compute one position of a causal body, from caches of the values that it reads at other positions."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.axes import Labels
from jaxpasses.analysis.marks import ALL_LANES
from jaxpasses.analysis.views import Step
from jaxpasses.emit.parts import Window
from jaxpasses.emit.resizing import resize
from jaxpasses.passes.attention import exactness
from jaxpasses.passes.attention.causality import Causality
from jaxpasses.passes.attention.softmax import Obstacle

# A value at the one position along an axis.
Row = tuple[ir.Var, int]


class Stepping:
    """What one body needs for some rows.

    Attributes:
        rows: The dear values that are computed at one position.
        cached: Those that are also read at others, each with its axis.
        replayed: The nodes that run on whole caches, such as the padding before a convolution.
        inner: The same for the body of each scan.
    """

    def __init__(self, facts: Causality, wanted: Iterable[Row]) -> None:
        self.facts, self.graph = facts, facts.graph
        self.rows: dict[Row, None] = {}
        self.cached: dict[ir.Var, int] = {}
        self.replayed: set[int] = set()
        self.inner: dict[int, Stepping] = {}
        self.obstacle: Obstacle | None = None
        self._pending = list(wanted)
        while self._pending:
            if (row := self._pending.pop()) not in self.rows and facts[row[0]].is_dear:
                self.rows[row] = None
                self._ask_for_row(*row)

    def label_of(self, var: ir.Var, axis: int) -> int | None:
        """The label along which the equation that makes a value can run on one position."""
        eqn = self.graph.producer(var)
        assert eqn is not None
        signature = self.graph.axes[eqn]
        label = signature.results[eqn.outvars.index(var)][axis]
        return label if label is not None and signature.blocks[label] == self.facts.length else None

    def all_cached(self) -> list[ir.Var]:
        return [*self.cached, *(var for inner in self.inner.values() for var in inner.all_cached())]

    def _ask_for_row(self, var: ir.Var, axis: int) -> None:
        if (node := self.graph.order.node_of.get(var)) is None:
            return
        eqn = self.graph.eqns[node]
        if node in self.facts.inner:
            self._enter(node)
        elif (label := self.label_of(var, axis)) is None:
            self._replay(node)
        else:
            for atom, labels in zip(eqn.invars, self.graph.axes[eqn].operands):
                if isinstance(atom, ir.Var) and label in labels:
                    self._pending.append((atom, labels.index(label)))
                else:
                    self._ask_for_whole(atom, eqn)

    def _ask_for_whole(self, atom: ir.Atom, reader: ir.Eqn) -> None:
        fact = self.facts[atom]
        if not fact.is_dear or not isinstance(atom, ir.Var):
            return
        node, axis = self.graph.order.node_of.get(atom), self.facts.aligned_axis(atom)
        # Heads that are repeated are cached once.
        is_repeated = ir.size(self.graph.view(atom, Step.REARRANGE).source) < ir.size(atom)
        if len(fact.lags) > 1:
            self.obstacle = Obstacle(reader, "needs the scores of all pairs of positions")
        elif node is not None and (axis is None or is_repeated):
            self._replay(node)
        elif fact.unsteady:
            self.obstacle = fact.unsteady
        elif axis is not None:
            self.cached[atom] = axis
            self._pending.append((atom, axis))

    def _replay(self, node: int) -> None:
        if node not in self.replayed:
            self.replayed.add(node)
            for atom in self.graph.eqns[node].invars:
                self._ask_for_whole(atom, self.graph.eqns[node])

    def _enter(self, node: int) -> None:
        if node in self.inner:
            return
        facts, eqn = self.facts.inner[node], self.graph.eqns[node]
        jaxpr = facts.graph.jaxpr
        self.inner[node] = Stepping(facts, [(x, axis) for x, axis in _held_rows(facts) if isinstance(x, ir.Var)])
        self.obstacle = self.obstacle or self.inner[node].obstacle
        for atom, var in zip(eqn.invars, jaxpr.invars):
            if isinstance(atom, ir.Var) and (axis := _axis_outside(atom, var, facts)) is not None:
                self._pending.append((atom, axis))


def _held_rows(facts: Causality) -> list[tuple[ir.Atom, Any]]:
    """For each result of a scan's body, the axis along which the scan holds one position of it, if any."""
    assert facts.graph.outer is not None
    loop = ir.Loop(facts.graph.outer[1].parent)
    like = [*(carry.old for carry in loop.carries), *loop.rows]
    return [(atom, facts.aligned_axis(own)) for atom, own in zip(loop.body.outvars, like) if facts[own].is_dear]


def _axis_outside(outer: ir.Atom, inner: ir.Atom, facts: Causality) -> int | None:
    axis = facts.aligned_axis(inner) if facts[inner].is_dear else None
    return None if axis is None else axis + len(ir.shape(outer)) - len(ir.shape(inner))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Caches:
    """The arrays of one body's `cached`, and those of each of its scans, stacked."""

    own: list[Any]
    inner: list[Caches]


def fill(plan: Stepping, nodes: Sequence[int], values: ir.Values, position: Any) -> tuple[Caches, Any]:
    """Run some nodes as they were written. Gives the caches, and whether the masks were exact before `position`."""
    graph, inner, is_exact = plan.graph, {}, jnp.array(True)

    def rule(eqn: ir.Eqn) -> list[Any] | None:
        nonlocal is_exact
        if (node := graph.order.node(eqn)) not in plan.inner:
            return None
        own, loop = plan.inner[node], ir.Loop(eqn)
        _, constants, start, stacked = loop.split(values.read_all(eqn.invars))

        def layer(carry: list[Any], slices: list[Any]) -> Any:
            within = ir.Values.entering(loop.body, [*constants, *carry, *slices])
            found = fill(own, range(len(own.graph.eqns)), within, position)
            results = within.read_all(loop.body.outvars)
            return results[: len(carry)], (results[len(carry) :], found)

        carry, (rows, (inner[node], each_exact)) = loop.rebuild(layer, start, stacked)
        is_exact &= each_exact.all()
        return [*carry, *rows]

    def is_earlier(like: Any, axis: int) -> Any:
        return lax.broadcasted_iota(jnp.int32, like.shape, axis) < position

    values.replay([graph.eqns[node] for node in nodes], rule)
    for peak, (attention, queries) in plan.facts.attentions.items():
        if (peak, queries) in plan.rows:
            is_exact &= (
                exactness.stands_out(attention.hiding, values[peak]) | ~is_earlier(values[peak], queries)
            ).all()
    # Later positions are stale by the time that they are read, and must then hold no NaN.
    with ALL_LANES.scope():
        own = [_only_where(is_earlier(values[var], axis), values[var]) for var, axis in plan.cached.items()]
    return Caches(own, [inner[node] for node in plan.inner]), is_exact


def _only_where(flags: Any, value: Any) -> Any:
    return jnp.where(flags, value, jnp.zeros_like(value))


class Trip:
    """One trip. `values` holds what is at hand whole, and `rows` the dear values at `position`."""

    def __init__(self, plan: Stepping, values: ir.Values, caches: Caches, position: Any) -> None:
        self._plan, self.values, self._window = plan, values, Window(position, 1)
        self._own, self._inner = dict(zip(plan.cached, caches.own)), dict(zip(plan.inner, caches.inner))
        self.rows: dict[Row, Any] = {}
        self.is_exact = jnp.array(True)

    @property
    def caches(self) -> Caches:
        return Caches(list(self._own.values()), list(self._inner.values()))

    def row(self, atom: ir.Atom, axis: int) -> Any:
        if isinstance(atom, ir.Var) and (atom, axis) in self.rows:
            return self.rows[atom, axis]
        return self._window.take(self.values.read(atom), axis, self._plan.facts.length)

    def give(self, var: ir.Var, axis: int, row: Any) -> None:
        self.rows[var, axis] = row
        if self._plan.cached.get(var) == axis:
            self.values[var] = self._own[var] = self._window.put(self._own[var], axis, row)
        if (found := self._plan.facts.attentions.get(var)) and found[1] == axis:
            self.is_exact &= exactness.stands_out(found[0].hiding, row).all()

    def run(self, node: int) -> None:
        plan, eqn = self._plan, self._plan.graph.eqns[node]
        if node in plan.inner:
            return self._scan(node)
        is_at_hand = not any(plan.facts[atom].is_dear for atom in eqn.invars)
        if node in plan.replayed or (is_at_hand and not all(plan.facts[var].is_dear for var in eqn.outvars)):
            self.values.replay([eqn])
        for var in eqn.outvars:
            for axis in range(len(ir.shape(var))):
                if (var, axis) in plan.rows and (var, axis) not in self.rows:
                    with ir.located_at(eqn):
                        self._compute(eqn, var, axis)

    def _compute(self, eqn: ir.Eqn, var: ir.Var, axis: int) -> None:
        plan, label = self._plan, self._plan.label_of(var, axis)
        if label is None:
            return self.give(var, axis, self.row(var, axis))
        signature, operands = plan.graph.axes[eqn], []
        for atom, labels in zip(eqn.invars, signature.operands):
            operand = self.row(atom, labels.index(label)) if label in labels else self.values.read(atom)
            operands.append(self._without_later_keys(operand, atom, labels, eqn))
        results = resize(plan.graph.axes, eqn, operands, {label: Fraction(1, plan.facts.length)})
        for result, row, labels in zip(eqn.outvars, results, signature.results):
            if label in labels:
                self.give(result, labels.index(label), row)

    def _without_later_keys(self, value: Any, atom: ir.Atom, labels: Labels, eqn: ir.Eqn) -> Any:
        """Later positions of a cache hold zeros, of which a division may have made NaNs. A sum skips them."""
        lags, kept = self._plan.facts[atom].lags, self._plan.graph.axes[eqn].results[0]
        if eqn.primitive.name not in ("dot_general", "reduce_sum") or len(lags) != 2:
            return value
        for axis in (axis for axis in lags if labels[axis] not in kept):
            with ALL_LANES.scope():
                value = _only_where(lax.broadcasted_iota(jnp.int32, value.shape, axis) <= self._window.start, value)
        return value

    def _scan(self, node: int) -> None:
        plan, eqn = self._plan.inner[node], self._plan.graph.eqns[node]
        loop, facts = ir.Loop(eqn), plan.facts
        axes = [_axis_outside(atom, var, facts) for atom, var in zip(eqn.invars, loop.body.invars)]
        operands = [self.values.read(x) if axis is None else self.row(x, axis) for x, axis in zip(eqn.invars, axes)]
        _, constants, start, stacked = loop.split(operands)
        like = [*(carry.old for carry in loop.carries), *loop.rows]

        def layer(carry: list[Any], inputs: Any) -> Any:
            slices, caches = inputs
            trip = Trip(plan, ir.Values(ir.constants(loop.body)), caches, self._window.start)
            for var, value in zip(loop.body.invars, [*constants, *carry, *slices]):
                if (axis := _axis_outside(var, var, facts)) is None:
                    trip.values[var] = value
                else:
                    trip.give(var, axis, value)
            for step in range(len(plan.graph.eqns)):
                trip.run(step)
            pairs = ((atom, _axis_outside(own, own, facts)) for atom, own in zip(loop.body.outvars, like))
            results = [trip.values.read(atom) if axis is None else trip.row(atom, axis) for atom, axis in pairs]
            return results[: len(carry)], (results[len(carry) :], trip.caches, trip.is_exact)

        with ir.located_at(eqn):
            carry, (rows, self._inner[node], each_exact) = loop.rebuild(layer, start, (stacked, self._inner[node]))
        self.is_exact &= each_exact.all()
        for var, own, value in zip(eqn.outvars, like, [*carry, *rows]):
            if (axis := _axis_outside(var, own, facts)) is None:
                self.values[var] = value
            else:
                self.give(var, axis, value)
