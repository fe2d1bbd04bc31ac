"""Bounds on single elements of a value, which tell what a mask surely hides before the program runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.graph import Graph

# For each axis, the positions that are asked about. They broadcast against each other.
Positions = Sequence[Any]

_MOST_STEPS = 200


class Bounds(NamedTuple):
    """They broadcast like the positions, and are one object where the value is known."""

    low: Any
    high: Any


def bounds(atom: ir.Atom, graph: Graph, chosen: dict[int, Any]) -> Bounds:
    """For all positions of a value, or along some axes for the chosen ones. The result has the value's axes."""
    sizes = ir.shape(atom)
    positions = np.ix_(*(chosen.get(axis, np.arange(size)) for axis, size in enumerate(sizes)))
    with np.errstate(all="ignore"):
        found = _Reader().read(atom, graph, [p if size > 1 else 0 for p, size in zip(positions, sizes)])
    return Bounds(*(np.reshape(one, np.shape(one) or (1,) * len(sizes)) for one in found))


class _Reader:
    def __init__(self) -> None:
        self._steps = 0

    def read(self, atom: ir.Atom, graph: Graph, positions: Positions) -> Bounds:
        span, self._steps = graph.range(atom), self._steps + 1
        if span.value is not None:
            return _exactly(span.value)
        found = self._by_origin(atom, graph, positions) if self._steps < _MOST_STEPS else None
        return found or Bounds(np.float64(span.low), np.float64(span.high))

    def _by_origin(self, atom: ir.Atom, graph: Graph, positions: Positions) -> Bounds | None:
        if not ir.has_dtype(atom, jnp.bool_, jnp.integer, jnp.floating) or not ir.has_static_shape(atom):
            return None
        if isinstance(atom, ir.Literal) or atom in graph.jaxpr.constvars:
            value = atom.val if isinstance(atom, ir.Literal) else ir.constants(graph.jaxpr)[atom]
            return None if isinstance(value, jax.core.Tracer) else _typed(_exactly(np.asarray(value)[*positions]), atom)
        if (eqn := graph.producer(atom)) is None:
            outer, body = graph.outer or (None, None)
            graph.has_read_outer_values |= bool(body and atom in body.fixed)
            return self.read(body.fixed[atom], outer, positions) if outer and body and atom in body.fixed else None
        name = eqn.primitive.name
        if name == "iota":
            return _typed(_exactly(positions[eqn.params["dimension"]]), atom)
        if (earlier := _in_operand(eqn, positions)) is not None:
            return self.read(eqn.invars[0], graph, earlier)
        if name not in _RULES or (name in ("and", "or", "not") and not ir.has_dtype(atom, jnp.bool_)):
            return None
        operands = []
        for operand in eqn.invars:
            own = [p if size > 1 else 0 for p, size in zip(positions, ir.shape(operand))]
            operands.append(self.read(operand, graph, own))
        found = _RULES[name](eqn, *operands)
        return found and _typed(found, atom)


def _in_operand(eqn: ir.Eqn, positions: Positions) -> Positions | None:
    """Where the elements lie in the operand of an equation that only moves them."""
    name, params = eqn.primitive.name, eqn.params
    old = ir.shape(eqn.invars[0]) if eqn.invars else ()
    if name in families.IDENTICAL:
        return positions
    if name == "broadcast_in_dim":
        return [positions[axis] if size > 1 else 0 for axis, size in zip(params["broadcast_dimensions"], old)]
    if name == "transpose":
        return [positions[axis] for axis in np.argsort(params["permutation"])]
    if name == "slice":
        steps = params["strides"] or [1] * len(old)
        return [start + step * p for start, step, p in zip(params["start_indices"], steps, positions)]
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        wide = [(size, p) for size, p in zip(ir.shape(eqn.outvars[0]), positions) if size > 1]
        if [size for size, _ in wide] == [size for size in old if size > 1]:
            return [wide.pop(0)[1] if size > 1 else 0 for size in old]
    return None


def _exactly(value: Any) -> Bounds:
    value = np.asarray(value, np.float64)
    return Bounds(value, value)


def _typed(found: Bounds, atom: ir.Atom) -> Bounds | None:
    """Floats round. An integer that may have wrapped around, or a NaN, could be anything."""
    dtype = ir.dtype(atom)
    if np.isnan(found.low).any() or np.isnan(found.high).any():
        return None
    if jnp.issubdtype(dtype, jnp.floating):
        rounded = (np.asarray(one).astype(dtype).astype(np.float64) for one in found)
        return None if dtype.itemsize < 2 else _exactly(next(rounded)) if found.low is found.high else Bounds(*rounded)
    if dtype == jnp.bool_:
        return found
    low, high = max(jnp.iinfo(dtype).min, -(2**53)), min(jnp.iinfo(dtype).max, 2**53)
    return found if low <= np.min(found.low) and np.max(found.high) <= high else None


def _rising(fun: Callable[..., Any]) -> Callable[..., Bounds]:
    def rule(eqn: ir.Eqn, *operands: Bounds) -> Bounds:
        low = fun(*(x.low for x in operands))
        return Bounds(low, low if all(x.low is x.high for x in operands) else fun(*(x.high for x in operands)))

    return rule


def _if_known(fun: Callable[..., Any]) -> Callable[..., Bounds | None]:
    def rule(eqn: ir.Eqn, *operands: Bounds) -> Bounds | None:
        is_known = ir.has_dtype(eqn.outvars[0], jnp.integer) and all(x.low is x.high for x in operands)
        return _exactly(fun(*(x.low for x in operands))) if is_known else None

    return rule


def _negative(x: Bounds) -> Bounds:
    return _exactly(-x.low) if x.low is x.high else Bounds(-x.high, -x.low)


def _not(x: Bounds) -> Bounds:
    return _exactly(np.logical_not(x.low)) if x.low is x.high else Bounds(1.0 - x.high, 1.0 - x.low)


def _less(a: Bounds, b: Bounds) -> Bounds:
    if a.low is a.high and b.low is b.high:
        return _exactly(a.low < b.low)
    # A value of which nothing is known may be NaN, which compares as no number does.
    is_open = np.isinf(a.low) & np.isinf(a.high) & (a.low < a.high) | np.isinf(b.low) & np.isinf(b.high) & (
        b.low < b.high
    )
    return Bounds(1.0 * (a.high < b.low), 1.0 * ((a.low < b.high) | is_open))


def _differs(a: Bounds, b: Bounds) -> Bounds:
    return _rising(np.maximum)(None, _less(a, b), _less(b, a))


def _product(eqn: ir.Eqn, a: Bounds, b: Bounds) -> Bounds:
    """An unknown number times zero counts as zero, as the contract allows."""
    if a.low is a.high and b.low is b.high:
        return _exactly(a.low * b.low)
    corners = [np.where((x == 0) | (y == 0), 0, x * y) for x in a for y in b]
    return Bounds(functools.reduce(np.minimum, corners), functools.reduce(np.maximum, corners))


def _select(eqn: ir.Eqn, which: Bounds, *cases: Bounds) -> Bounds | None:
    if len(cases) != 2 or not ir.has_dtype(eqn.invars[0], jnp.bool_):
        return None
    if all(x.low is x.high for x in (which, *cases)):
        return _exactly(np.where(which.low, cases[1].low, cases[0].low))
    lows, highs = ([np.where(case, cases[1][side], cases[0][side]) for case in which] for side in (0, 1))
    return Bounds(np.minimum(*lows), np.maximum(*highs))


def _convert(eqn: ir.Eqn, x: Bounds) -> Bounds | None:
    if ir.has_dtype(eqn.outvars[0], jnp.bool_):
        return _differs(x, _exactly(0))
    if not ir.has_dtype(eqn.invars[0], jnp.bool_, jnp.integer, jnp.floating):
        return None
    return _rising(np.trunc)(eqn, x) if ir.has_dtype(eqn.outvars[0], jnp.integer) else x


_RULES: dict[str, Callable[..., Bounds | None]] = {
    "and": _rising(np.minimum),
    "or": _rising(np.maximum),
    "min": _rising(np.minimum),
    "max": _rising(np.maximum),
    "add": _rising(np.add),
    "sub": lambda eqn, a, b: _rising(np.add)(eqn, a, _negative(b)),
    "neg": lambda eqn, x: _negative(x),
    "not": lambda eqn, x: _not(x),
    "mul": _product,
    "lt": lambda eqn, a, b: _less(a, b),
    "gt": lambda eqn, a, b: _less(b, a),
    "le": lambda eqn, a, b: _not(_less(b, a)),
    "ge": lambda eqn, a, b: _not(_less(a, b)),
    "ne": lambda eqn, a, b: _differs(a, b),
    "eq": lambda eqn, a, b: _not(_differs(a, b)),
    "abs": _if_known(np.abs),
    "sign": _if_known(np.sign),
    "div": _if_known(lambda a, b: np.trunc(a / b)),
    "rem": _if_known(np.fmod),
    "select_n": _select,
    "convert_element_type": _convert,
}
