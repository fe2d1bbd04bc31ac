"""Recognize a scan that is a binary search, as in `searchsorted` and `interp`."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph


class Bisection(NamedTuple):
    """The loop halves `(low, high]` towards the first place whose value is not below the query, or is above it.

    Attributes:
        table, queries: The positions of these among its operands. The last two are the starts of `low` and `high`.
        puts_nans_last: Otherwise one with a sign comes first.
    """

    table: int
    queries: int
    puts_nans_last: bool


def bisection(eqn: ir.Eqn) -> Bisection | None:
    loop, (body,) = ir.Loop(eqn), ir.bodies(eqn)
    if len(loop.carries) != 2 or loop.slices or loop.rows or eqn.effects:
        return None
    graph, (low, high) = Graph(body.jaxpr), loop.carries
    lower, upper = _operands(low.new, "select_n", graph), _operands(high.new, "select_n", graph)
    if len(lower) != 3 or upper != [lower[0], high.old, lower[1]] or lower[2] is not low.old:
        return None
    goes_left, middle, _ = lower
    compared = _operands(goes_left, "le_to", graph) or _operands(goes_left, "lt_to", graph)
    if not compared and (plain := _operands(goes_left, "le", graph) or _operands(goes_left, "lt", graph)):
        compared = plain if ir.has_dtype(plain[0], jnp.integer) else []
    if not compared or not _is_middle(middle, low.old, high.old, graph):
        return None
    queries, looked_up = (_before_canonical(atom, graph) for atom in compared)
    table = _table(looked_up, middle, graph)
    places = {var: position for position, var in body.readers.items()}
    if not isinstance(queries, ir.Var) or table not in places or queries not in places:
        return None
    return (
        Bisection(places[table], places[queries], queries is not compared[0])
        if ir.shape(queries) == ir.shape(middle)
        else None
    )


def _operands(atom: ir.Atom, name: str, graph: Graph) -> list[ir.Atom]:
    eqn = graph.producer(atom)
    return list(eqn.invars) if eqn and eqn.primitive.name == name else []


def _is_middle(middle: ir.Atom, low: ir.Var, high: ir.Var, graph: Graph) -> bool:
    terms = _operands(middle, "add", graph)
    half = _operands(terms[1], "div", graph) if terms and terms[0] is low else []
    return bool(half) and graph.constant(half[1]) == 2 and _operands(half[0], "sub", graph) == [high, low]


def _before_canonical(atom: ir.Atom, graph: Graph) -> ir.Atom:
    """JAX first makes all zeros alike, and all NaNs."""
    outer = _operands(atom, "select_n", graph)
    inner = _operands(outer[1], "select_n", graph) if len(outer) == 3 else []
    if len(inner) != 3 or _operands(outer[0], "ne", graph) != [inner[1], inner[1]]:
        return atom
    tested, nan = _operands(inner[0], "eq", graph), outer[2]
    while stretched := _operands(nan, "broadcast_in_dim", graph):
        (nan,) = stretched
    is_zero = bool(tested) and tested[0] is inner[1] and graph.constant(tested[1]) == graph.constant(inner[2]) == 0
    is_nan = isinstance(nan, ir.Literal) and bool(np.all(np.isnan(nan.val) & ~np.signbit(nan.val)))
    return inner[1] if is_zero and is_nan else atom


def _table(looked_up: ir.Atom, middle: ir.Atom, graph: Graph) -> ir.Var | None:
    """The vector of which each element of `looked_up` is the one at `middle`."""
    gather = graph.producer(_unshaped(looked_up, graph))
    if gather is None or gather.primitive.name != "gather" or len(ir.shape(gather.invars[0])) != 1:
        return None
    table, indices = gather.invars
    is_plain = ir.size(gather.outvars[0]) == ir.size(middle) and ir.shape(looked_up) == ir.shape(middle)
    return table if is_plain and _unshaped(indices, graph) is middle and isinstance(table, ir.Var) else None


def _unshaped(atom: ir.Atom, graph: Graph) -> ir.Atom:
    while (eqn := graph.producer(atom)) and eqn.primitive.name in ("broadcast_in_dim", "reshape", "squeeze"):
        is_transposing = eqn.primitive.name == "reshape" and eqn.params["dimensions"] is not None
        if is_transposing or ir.size(eqn.invars[0]) != ir.size(atom):
            break
        atom = eqn.invars[0]
    return atom
