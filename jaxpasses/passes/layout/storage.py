"""Replay a program with some of its arrays stored in another order."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.families import WRITES
from jaxpasses.analysis.marks import KV_CACHE
from jaxpasses.emit.moving import apply_moved
from jaxpasses.passes.layout.caches import Cache, Order, can_enter


class Storage:
    """Replays a program with some values stored in another order, and notes where that needs a transpose."""

    def __init__(self, plans: Mapping[Any, dict[ir.Var, Order]]) -> None:
        """Each plan belongs to a `Cache`, or to a value that only products read."""
        self._owner = {var: cache for cache, orders in plans.items() for var in orders}
        self._orders = {var: plans[cache][var] for var, cache in self._owner.items()}
        self._broadcasts: dict[ir.Var, ir.Eqn] = {}
        self.obstacles: dict[Cache, ir.Eqn] = {}

    def trace(
        self, eqns: Sequence[ir.Eqn], inputs: Sequence[ir.Var], outputs: Sequence[ir.Var], at: ir.Eqn
    ) -> ir.Jaxpr:
        """The equations, from `inputs` to `outputs`, which both keep their own order."""
        place = _Place(at, in_loop=False)

        def run(*args: Any) -> list[Any]:
            values = ir.Values({var: self._store(x, _natural(var), var, place) for var, x in zip(inputs, args)})
            self._replay(eqns, values, in_loop=False)
            return [self._fetch(values, var, _natural(var), place) for var in outputs]

        return ir.trace_at(at, run, inputs)

    def _order(self, atom: ir.Atom) -> Order:
        return self._orders.get(atom, _natural(atom)) if isinstance(atom, ir.Var) else _natural(atom)

    def _is_moved(self, atom: ir.Atom) -> bool:
        return isinstance(atom, ir.Var) and atom in self._orders

    def _layout(self, atom: ir.Atom) -> Order:
        """The axes of the array that stands for `atom`."""
        return tuple(a for a in self._order(atom) if ir.shape(atom)[a] != 1 or not self._is_moved(atom))

    def _fetch(self, values: ir.Values, atom: ir.Atom, order: Any, place: _Place) -> Any:
        if isinstance(atom, ir.Var) and (source := self._broadcasts.get(atom)) and tuple(order) != _natural(atom):
            full = (*order, *(axis for axis in _natural(atom) if axis not in order))
            moved = apply_moved(source, [], full, lambda _, own: self._fetch(values, source.invars[0], own, place))
            assert moved is not None
            return self._arrange(moved[0], atom, full, tuple(order), place)
        return self._arrange(values.read(atom), atom, self._layout(atom), tuple(order), place)

    def _store(self, value: Any, order: Any, var: ir.Var, place: _Place) -> Any:
        return self._arrange(value, var, tuple(order), self._layout(var), place)

    def _arrange(self, value: Any, atom: ir.Atom, have: Order, want: Order, place: _Place) -> Any:
        if have == want:
            return value
        shape = ir.shape(atom)
        old, new = ([axis for axis in order if shape[axis] != 1] for order in (have, want))
        if old != new:
            self._note_transpose(atom, place)
            value = lax.transpose(lax.reshape(value, [shape[axis] for axis in old]), [old.index(axis) for axis in new])
        return lax.reshape(value, [shape[axis] for axis in want])

    def _note_transpose(self, atom: ir.Atom, place: _Place) -> None:
        eqn = place.eqn
        is_update = eqn.primitive.name in WRITES and atom is not eqn.invars[0] and atom is not eqn.outvars[0]
        is_product = eqn.primitive.name == "dot_general" and atom is eqn.outvars[0]
        if not place.in_loop or is_update or is_product:
            return
        for var in ir.variables([atom, *eqn.invars, *eqn.outvars]):
            if var in self._owner and 2 * ir.size(atom) > self._owner[var].layer_size:
                self.obstacles.setdefault(self._owner[var], eqn)
                return

    def _replay(self, eqns: Sequence[ir.Eqn], values: ir.Values, *, in_loop: bool) -> None:
        def rule(eqn: ir.Eqn) -> list[Any] | None:
            place = _Place(eqn, in_loop)
            if can_enter(eqn):
                return self._enter(values, place) if self._touches(eqn) else None
            if not any(map(self._is_moved, (*eqn.invars, *eqn.outvars))):
                if eqn.primitive.name == "broadcast_in_dim":
                    self._broadcasts[eqn.outvars[0]] = eqn
                return None
            with KV_CACHE.scope():
                return self._apply(values, place)

        values.replay(eqns, rule)

    def _touches(self, eqn: ir.Eqn) -> bool:
        inside = (var for body in ir.bodies(eqn) for step in ir.walk(body.jaxpr) for var in step.outvars)
        return any(map(self._is_moved, (*eqn.invars, *eqn.outvars))) or any(map(self._is_moved, inside))

    def _apply(self, values: ir.Values, place: _Place) -> list[Any]:
        eqn = place.eqn

        def fetch(position: int, order: Any) -> Any:
            return self._fetch(values, eqn.invars[position], order, place)

        orders = list(map(self._order, eqn.invars))
        if eqn.outvars and (moved := apply_moved(eqn, orders, self._order(eqn.outvars[0]), fetch)):
            return [self._store(*moved, eqn.outvars[0], place)]
        results = ir.bind(eqn, [fetch(i, _natural(atom)) for i, atom in enumerate(eqn.invars)])
        return [self._store(result, _natural(var), var, place) for result, var in zip(results, eqn.outvars)]

    def _enter(self, values: ir.Values, place: _Place) -> list[Any]:
        """Each operand crosses into the bodies as it is stored, and each result comes out so. A carry is both."""
        eqn = place.eqn
        within = _Place(eqn, place.in_loop or ir.trip_count(eqn) > 1)
        operands = [self._layout(atom) for atom in eqn.invars]
        results = [self._layout(var) for var in eqn.outvars]
        if loop := ir.Loop.of(eqn):
            # A vmapped while has its lanes in front, and a scan steps along the first axis of what is stacked.
            test_constants, constants, _, stacked = loop.split(operands)
            carried = [_with_leading(len(loop.lanes), layout) for layout in results[: len(loop.carries)]]
            results = [*carried, *(_with_leading(1, layout) for layout in results[len(carried) :])]
            operands = [*test_constants, *constants, *carried, *(_with_leading(1, layout) for layout in stacked)]
        jaxprs = [self._body(body, operands, results, within) for body in ir.bodies(eqn)]
        arrays = [self._fetch(values, atom, layout, place) for atom, layout in zip(eqn.invars, operands)]
        outputs = ir.bind_with_bodies(eqn, arrays, jaxprs)
        return [self._store(value, layout, var, place) for value, layout, var in zip(outputs, results, eqn.outvars)]

    def _body(self, body: ir.Body, operands: list[Order], results: list[Order], place: _Place) -> ir.Jaxpr:
        eqn, jaxpr = body.parent, body.jaxpr

        def inside(layout: Order, outer: ir.Atom, inner: ir.Atom) -> Order:
            return layout if len(ir.shape(outer)) == len(ir.shape(inner)) else tuple(axis - 1 for axis in layout[1:])

        inputs = [inside(operands[i], eqn.invars[i], var) for i, var in zip(body.sources, jaxpr.invars)]
        if body.gives_results:
            outputs = list(map(inside, results, eqn.outvars, jaxpr.outvars))
        else:
            outputs = [_natural(jaxpr.outvars[0])]

        def run(*args: Any) -> list[Any]:
            values = ir.Values()
            for var, constant in ir.constants(jaxpr).items():
                values[var] = self._store(constant, _natural(var), var, place)
            for var, layout, value in zip(jaxpr.invars, inputs, args):
                values[var] = self._store(value, layout, var, place)
            self._replay(jaxpr.eqns, values, in_loop=place.in_loop)
            return [self._fetch(values, atom, layout, place) for atom, layout in zip(jaxpr.outvars, outputs)]

        avals = [
            ir.with_shape(var, [ir.shape(var)[axis] for axis in layout]) for var, layout in zip(jaxpr.invars, inputs)
        ]
        return ir.trace(run, avals)


@dataclasses.dataclass(frozen=True)
class _Place:
    eqn: ir.Eqn
    in_loop: bool


def _with_leading(count: int, layout: Order) -> Order:
    return (*range(count), *(axis for axis in layout if axis >= count))


def _natural(atom: ir.Atom) -> Order:
    return tuple(range(len(ir.shape(atom))))
