"""Give a cache whose heads are merged into its last axis an axis for them. A part of `TransposeKVCache`.

    loop(cache[b, s, h * d]: write, reshape, dot)   ->   loop(cache[b, s, h, d]: write, dot)

A reshape moves nothing, so this is legal for any use. It lets the heads be stored before the positions.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import axes, families
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.layout.caches import can_enter
from jaxpasses.rewriting import Offer


def with_heads_apart(graph: Graph, factors: dict[ir.Var, tuple[int, int]], at: ir.Eqn) -> Offer:
    """A whole body, in which the last axis of each of these values is held as its two factors."""
    nodes = range(len(graph.eqns))
    inputs, outputs = ir.free_variables(graph.eqns), graph.order.escaping(nodes)

    def run(*args: Any) -> list[Any]:
        return _Splitter(factors).call(graph.eqns, dict(zip(inputs, args)), outputs, [None] * len(outputs))

    return Offer(run, inputs, at=at, replaces=nodes, outputs=outputs)


@dataclasses.dataclass(frozen=True)
class _Splitter:
    """Replays equations with the last axis of some values held as two."""

    factors: dict[ir.Var, tuple[int, int]]

    def call(
        self, eqns: Sequence[ir.Eqn], given: dict[ir.Var, Any], results: Sequence[ir.Atom], forms: Any
    ) -> list[Any]:
        values = ir.Values({var: _in_form(value, var, self._form(var)) for var, value in given.items()})
        values.replay(eqns, lambda eqn: self._apply(eqn, values))
        return [_in_form(values.read(atom), atom, form) for atom, form in zip(results, forms)]

    def _form(self, atom: ir.Atom) -> tuple[int, int] | None:
        return self.factors.get(atom) if isinstance(atom, ir.Var) else None

    def _apply(self, eqn: ir.Eqn, values: ir.Values) -> list[Any] | None:
        if can_enter(eqn):
            results = self._enter(eqn, values)
        elif not any(map(self._form, (*eqn.invars, *eqn.outvars))):
            return None
        elif eqn.primitive.name in _RULES and (form := self._form(eqn.outvars[0])) and _keeps_last_axis(eqn):
            results = _RULES[eqn.primitive.name](eqn, values.read_all(eqn.invars), form)
        elif eqn.primitive.name in ("reshape", "squeeze") and _keeps_order(eqn):
            results = [lax.reshape(values.read(eqn.invars[0]), _shape(eqn.outvars[0], self._form(eqn.outvars[0])))]
        else:
            results = ir.bind(eqn, [_in_form(values.read(atom), atom, None) for atom in eqn.invars])
        return [_in_form(result, var, self._form(var)) for result, var in zip(results, eqn.outvars)]

    def _enter(self, eqn: ir.Eqn, values: ir.Values) -> list[Any]:
        """Each operand crosses into the bodies as it is held, and each result comes out so. A carry is both."""
        operands, results = list(map(self._form, eqn.invars)), list(map(self._form, eqn.outvars))
        for i, carry in enumerate(loop.carries if (loop := ir.Loop.of(eqn)) else ()):
            operands[carry.position] = results[i]

        def retraced(body: ir.Body) -> ir.Jaxpr:
            jaxpr, forms = body.jaxpr, results if body.gives_results else [None]

            def run(*args: Any) -> list[Any]:
                return self.call(jaxpr.eqns, ir.Values.entering(jaxpr, args), jaxpr.outvars, forms)

            inputs = zip(jaxpr.invars, body.sources)
            return ir.trace(run, [ir.with_shape(var, _shape(var, operands[source])) for var, source in inputs])

        arrays = [_in_form(values.read(atom), atom, form) for atom, form in zip(eqn.invars, operands)]
        return ir.bind_with_bodies(eqn, arrays, list(map(retraced, ir.bodies(eqn))))


def _keeps_last_axis(eqn: ir.Eqn) -> bool:
    _, (result,) = axes.label(eqn)
    is_spanned = eqn.primitive.name not in families.SCATTERS or len(result) - 1 in ir.Indexing.of(eqn).spans()
    return result[-1] is not None and is_spanned


def _keeps_order(eqn: ir.Eqn) -> bool:
    return eqn.primitive.name == "squeeze" or eqn.params["dimensions"] is None


def _shape(atom: ir.Atom, form: tuple[int, int] | None) -> tuple[int, ...]:
    return ir.shape(atom) if form is None else (*ir.shape(atom)[:-1], *form)


def _in_form(value: Any, atom: ir.Atom, form: tuple[int, int] | None) -> Any:
    is_done = not ir.shape(atom) or value.shape == _shape(atom, form)
    return value if is_done else lax.reshape(value, _shape(atom, form))


def _alike(eqn: ir.Eqn, operands: Sequence[Any], form: tuple[int, int]) -> list[Any]:
    """Operands with all of the last axis are split, and those that are stretched along it get one more axis."""
    sizes = [ir.shape(atom)[-1:] for atom in eqn.invars]
    return [_in_form(x, atom, (1, 1) if size == (1,) else form) for x, atom, size in zip(operands, eqn.invars, sizes)]


def _window(eqn: ir.Eqn, operands: Sequence[Any], form: tuple[int, int]) -> list[Any]:
    arrays, extended = _alike(eqn, operands, form), {"start_indices": (0, 0), "strides": (1, 1)}
    extended |= {"limit_indices": form, "slice_sizes": form}
    params = {key: (*eqn.params[key][:-1], *last) for key, last in extended.items() if eqn.params.get(key)}
    if eqn.primitive.name != "slice":
        arrays[-1:] = [jnp.zeros_like(arrays[-1])] * 2
    return ir.bind(eqn, arrays, **params)


def _scatter(eqn: ir.Eqn, operands: Sequence[Any], form: tuple[int, int]) -> list[Any]:
    (buffer, indices, updates), old = operands, ir.Indexing.of(eqn)
    shape, axis = ir.shape(eqn.invars[2]), old.window[-1]
    window = (*old.window, axis + 1)
    arrays = [_in_form(buffer, eqn.invars[0], form), _in_form(indices, eqn.invars[1], None)]
    arrays.append(lax.reshape(updates, (*shape[:axis], *form, *shape[axis + 1 :])))
    return ir.bind(eqn, arrays, dimension_numbers=dataclasses.replace(old, window=window).for_scatter())


_RULES = {
    **dict.fromkeys(families.ELEMENTWISE | {"concatenate"}, lambda eqn, *args: ir.bind(eqn, _alike(eqn, *args))),
    **dict.fromkeys(["dynamic_slice", "dynamic_update_slice", "slice"], _window),
    **dict.fromkeys(families.SCATTERS, _scatter),
}
