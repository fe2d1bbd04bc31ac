"""Find the values that are zero whenever some scalar flag is off.

`flag * x` is one. So is the whole backward pass of `where(flag, f(x), y)`, which is linear in a
cotangent that `where` has zeroed.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.terms import Term, Terms

_PRODUCTS = frozenset({"mul", "dot_general", "conv_general_dilated"})
# The operands that must all be zero for the result to be.
_LINEAR = {
    **dict.fromkeys(["add", "add_any", "sub", "concatenate", "stack", "pad"], slice(None)),
    **dict.fromkeys(families.REARRANGING, slice(1)),
    **dict.fromkeys("copy dynamic_slice pvary rev slice split unstack".split(), slice(1)),
    **dict.fromkeys(
        "cumsum neg reduce_precision reduce_sum reduce_window_sum select_and_scatter_add".split(), slice(1)
    ),
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    "scatter-add": slice(0, 3, 2),
}


@dataclasses.dataclass(frozen=True)
class Gate:
    """Why a value is zero: `flag` is off. `operand` holds the flag or its negation."""

    flag: Term
    operand: ir.Atom
    # Until a zero has been through a product, its sign is exact and there is no work to skip.
    multiplied: bool = False


def find_gates(graph: DependenceGraph, terms: Terms) -> dict[int, Gate]:
    """The last nodes of each chain of gated values: those whose results are used by anything else."""
    gated: dict[ir.Var, Gate] = {}
    nodes: dict[int, Gate] = {}
    for node, eqn in enumerate(graph.eqns):
        if graph.pure[node] and (gate := _gate_of(eqn, gated, terms)):
            gated.update(dict.fromkeys(eqn.outvars, gate))
            nodes[node] = gate

    def ends_chain(node: int, flag: Term) -> bool:
        return any(
            var in graph.results or any(user not in nodes or nodes[user].flag is not flag for user in graph.users[var])
            for var in graph.eqns[node].outvars
        )

    return {node: gate for node, gate in nodes.items() if gate.multiplied and ends_chain(node, gate.flag)}


def _gate_of(eqn: ir.Eqn, gated: dict[ir.Var, Gate], terms: Terms) -> Gate | None:
    name = eqn.primitive.name
    candidates = [gated[var] for var in ir.variables(eqn.invars) if var in gated]
    if name == "mul":
        candidates += [Gate(terms[atom], atom) for atom in eqn.invars if _is_scalar_flag(terms[atom])]
    for gate in candidates:
        own = [gated.get(atom) if isinstance(atom, ir.Var) else None for atom in eqn.invars]
        own = [other if other and other.flag is gate.flag else None for other in own]
        zero = [
            bool(other) or terms[atom] is gate.flag or terms[atom].range.value == 0
            for other, atom in zip(own, eqn.invars)
        ]
        if all(_zero_results(eqn, zero, terms)) and eqn.outvars:
            multiplied = _multiplies(eqn) or any(other and other.multiplied for other in own)
            return dataclasses.replace(gate, multiplied=multiplied)
    if name == "select_n" and len(eqn.invars) == 3 and _is_scalar_flag(which := terms[eqn.invars[0]]):
        for case, flag in zip(eqn.invars[1:], (which, terms.negate(which))):
            if terms[case].range.value == 0:
                return Gate(flag, eqn.invars[0])
    return None


def _multiplies(eqn: ir.Eqn) -> bool:
    inner = (step for body in ir.bodies(eqn) for step in ir.walk(body.jaxpr))
    return eqn.primitive.name in _PRODUCTS or any(step.primitive.name in _PRODUCTS for step in inner)


def _is_scalar_flag(term: Term) -> bool:
    return term.uniform and term.range.is_flag and term.range.value is None


def _zero_results(eqn: ir.Eqn, zero: Sequence[bool], terms: Terms) -> list[bool]:
    """Which results are zero if the operands marked in `zero` are."""
    name = eqn.primitive.name
    if name in ("scan", "remat2", "jit"):
        return _zero_results_of_body(eqn, list(zero), terms)
    if name in _PRODUCTS:
        result = any(zero)
    elif name == "div":  # 0 / 0 is no product
        result = zero[0] and bool(terms[eqn.invars[1]].range.value)
    elif name == "convert_element_type":  # a NaN must stay within floats, where `strict` guards it
        result = zero[0] and (ir.has_dtype(eqn.outvars[0], jnp.inexact) or ir.has_dtype(eqn.invars[0], jnp.integer))
    else:
        result = name in _LINEAR and all(zero[_LINEAR[name]])
    return [result] * len(eqn.outvars)


def _zero_results_of_body(eqn: ir.Eqn, zero: list[bool], terms: Terms) -> list[bool]:
    (body,) = ir.bodies(eqn)
    inner = terms.enter(body)
    consts, carries = ir.scan_counts(eqn) if eqn.primitive.name == "scan" else (0, 0)
    while True:
        zeros = {var for var, is_zero in zip(body.jaxpr.invars, zero) if is_zero}

        def is_zero(atom: ir.Atom, zeros: set[ir.Var] = zeros) -> bool:
            return (isinstance(atom, ir.Var) and atom in zeros) or inner[atom].range.value == 0

        for step in body.jaxpr.eqns:
            results = _zero_results(step, [is_zero(atom) for atom in step.invars], inner)
            zeros.update(var for var, result in zip(step.outvars, results) if result)
        results = [is_zero(atom) for atom in body.jaxpr.outvars]
        stays = [a and b for a, b in zip(zero[consts : consts + carries], results)]
        if stays == zero[consts : consts + carries]:
            return stays + results[carries:]
        zero[consts : consts + carries] = stays
