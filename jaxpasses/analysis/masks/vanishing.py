"""What one equation makes of operands that are zero."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.graph import Graph

# The axes of a value along which a mask lies. With none, a scalar flag zeroes all of the value.
Along = tuple[int, ...]

PRODUCTS = frozenset({"mul", "dot_general", "conv_general_dilated"})
# The operands that must all be zero for the result to be.
_LINEAR = {
    **dict.fromkeys(["add", "add_any", "sub", "concatenate", "stack", "pad"], slice(None)),
    **dict.fromkeys(families.REARRANGING | families.IDENTICAL, slice(1)),
    **dict.fromkeys(["dynamic_slice", "rev", "slice", "split", "unstack"], slice(1)),
    **dict.fromkeys(["cumsum", "neg", "reduce_precision", "reshard"], slice(1)),
    **dict.fromkeys(["reduce_sum", "reduce_window_sum", "select_and_scatter_add"], slice(1)),
    "select_n": slice(1, None),
    "dynamic_update_slice": slice(2),
    "scatter-add": slice(0, 3, 2),
}


@dataclasses.dataclass(frozen=True)
class Passage:
    """What one equation does with zeros.

    Attributes:
        labels: The equation's labels for the mask's axes.
        results: Where the mask lies in each result that is zero wherever it is off.
        is_summed: Whether the equation sums over the mask's axes, so that the zeros add nothing.
    """

    labels: tuple[int, ...]
    results: Sequence[Along | None]
    is_summed: bool = False


def pass_through(
    eqn: ir.Eqn, operands: Sequence[Along | None], graph: Graph, *, trusts_divisors: bool = False
) -> Passage | None:
    """Follow the zeros of one mask through an equation.

    Args:
        operands: Where the mask lies in each operand that it makes zero.
        trusts_divisors: Whether the caller tests at run time that no divisor is zero.
    """
    is_zero = [along is not None or graph.constant(atom) == 0 for along, atom in zip(operands, eqn.invars)]
    vanishing = vanishing_results(eqn, is_zero, graph, trusts_divisors)
    if not any(vanishing):
        return None
    if not any(operands):
        return Passage((), [() if vanishes else None for vanishes in vanishing])
    labels = _common_labels(eqn, operands, graph)
    if labels is None:
        return None
    signature = graph.axes[eqn]
    sizes = [signature.blocks[label] for label in labels]
    results: list[Along | None] = []
    for var, names, vanishes in zip(eqn.outvars, signature.results, vanishing):
        along = tuple(names.index(label) for label in labels if label in names)
        is_kept = vanishes and [ir.shape(var)[axis] for axis in along] == sizes
        results.append(along if is_kept else None)
    is_summed = not signature.inner and all(label not in signature.results[0] for label in labels)
    return Passage(labels, results, is_summed)


def _common_labels(eqn: ir.Eqn, operands: Sequence[Along | None], graph: Graph) -> tuple[int, ...] | None:
    """The labels along which the mask lies, if all operands agree on them and their positions stay apart."""
    signature, found = graph.axes[eqn], set()
    for atom, along, names in zip(eqn.invars, operands, signature.operands):
        labels = []
        for axis in along or ():
            label = names[axis]
            if label is None or signature.blocks[label] != ir.shape(atom)[axis]:
                return None
            labels.append(label)
        if labels:
            found.add(tuple(labels))
    return found.pop() if len(found) == 1 else None


def vanishing_results(eqn: ir.Eqn, is_zero: Sequence[bool], graph: Graph, trusts_divisors: bool = False) -> list[bool]:
    """Which results are zero if the operands marked in `is_zero` are."""
    name = eqn.primitive.name
    if name in ("scan", "remat2", "jit"):
        return _vanishing_in_body(eqn, is_zero, graph)
    if any(ir.has_dtype(var, jnp.float8_e8m0fnu) for var in eqn.outvars):  # It holds only powers of two.
        return [False] * len(eqn.outvars)
    if name in PRODUCTS:
        vanishes = any(is_zero)
    elif name == "div":  # 0 / 0 is no product
        vanishes = is_zero[0] and (trusts_divisors or bool(graph.constant(eqn.invars[1])))
    elif name == "convert_element_type":  # A NaN must stay within floats, where `strict` guards it.
        keeps_nan = ir.has_dtype(eqn.outvars[0], jnp.inexact) or ir.has_dtype(eqn.invars[0], jnp.integer)
        vanishes = is_zero[0] and keeps_nan
    else:
        vanishes = name in _LINEAR and all(is_zero[_LINEAR[name]])
    return [vanishes] * len(eqn.outvars)


def _vanishing_in_body(eqn: ir.Eqn, is_zero: Sequence[bool], graph: Graph) -> list[bool]:
    (body,) = ir.bodies(eqn)
    inner = graph.enter(body)

    def through_body(inputs: Sequence[bool]) -> list[bool]:
        zeros = {var for var, vanishes in zip(body.jaxpr.invars, inputs) if vanishes}

        def vanishes(atom: ir.Atom) -> bool:
            return (isinstance(atom, ir.Var) and atom in zeros) or inner.constant(atom) == 0

        for step in inner.eqns:
            results = vanishing_results(step, [vanishes(atom) for atom in step.invars], inner)
            zeros.update(var for var, result in zip(step.outvars, results) if result)
        return [vanishes(atom) for atom in body.jaxpr.outvars]

    loop = ir.Loop.of(eqn)
    return loop.fixed_point(is_zero, through_body, min) if loop else through_body(is_zero)


def multiplies(eqn: ir.Eqn) -> bool:
    inside = (ir.primitives_within(body.jaxpr) for body in ir.bodies(eqn))
    return eqn.primitive.name in PRODUCTS or any(names & PRODUCTS for names in inside)
