"""The arithmetic of one equation, apart from starting its kernel and moving its values."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.targets.model import releases
from jaxpasses.targets.model.rates import Rates

# These are loops of many kernels, which run until the slowest element has converged.
_ITERATIVE = families.ITERATING | families.SAMPLERS
_KERNELS_TO_CONVERGE, _KERNELS_TO_PREPARE = 100, 25
# XLA writes each of these out as a chain of simpler functions.
COMPOUND = frozenset({"erf_inv", "erfc", "expm1", "log1p", "log2"})
_VECTORIZED = ["asin", "atan", "cos", "sin", "sinh"] if releases.vectorizes_trigonometry() else []
# In cheap elementwise operations, for each element.
_WEIGHTS = {
    **dict.fromkeys(families.CHEAP_ELEMENTWISE, 0.25),
    **dict.fromkeys(families.MODERATE_ELEMENTWISE, 6),
    "div": 2,
    **dict.fromkeys(families.DEAR_ELEMENTWISE, 40),
    **dict.fromkeys([*COMPOUND, *_VECTORIZED], 12),
    **dict.fromkeys(_ITERATIVE, 2000),
    **dict.fromkeys(["polygamma", "zeta"], 500),
    **dict.fromkeys(families.RANDOM, 50),
    **dict.fromkeys(families.CUMULATIVE, 50),
    **dict.fromkeys(families.REDUCTIONS, 1),
    **dict.fromkeys(["argmax", "argmin"], 25),
    "top_k": 60,
}
# For each element and each halving of their number.
_SORT, _FFT = 200, 10
# To look up one index, and to move one element that does not follow the last in memory.
INDEX, STRIDED = 20, 20
_LINE = 64  # bytes
# Even a scalar takes a whole vector instruction.
_VECTOR = 8
# Threefry is a loop of this many kernels.
_KERNELS_OF_A_DRAW = 10
# A cubic factorization does this many operations for each entry of a product.
_FLOPS_OF_A_FACTORIZATION = 5


def arithmetic(eqn: ir.Eqn, target: Rates) -> float:
    name = eqn.primitive.name
    if name in families.VIEWS:
        return 0.0
    if name == "div" and isinstance(eqn.invars[1], ir.Literal):
        name = "mul"  # by the reciprocal
    if name in families.ELEMENTWISE or name in _ITERATIVE:
        weight = _WEIGHTS[name] * (len(eqn.invars) if name == "polynomial" else 1)
        work = target.element * weight * _width(eqn.outvars[0]) * max(ir.size(eqn.outvars[0]), _VECTOR)
        return work + (_KERNELS_TO_CONVERGE * target.kernel if name in _ITERATIVE else 0.0)
    produced, operand = sum(map(ir.size, eqn.outvars)), eqn.invars[0] if eqn.invars else None
    if name in families.RANDOM:
        return _KERNELS_OF_A_DRAW * target.kernel + target.element * _WEIGHTS[name] * produced
    if operand is None:
        return 0.0
    if name in _WEIGHTS:
        return target.element * _WEIGHTS[name] * ir.size(operand)
    if name == "gather":
        return target.element * INDEX * ir.size(eqn.invars[1])
    if name in families.SCATTERS:
        return target.element * (INDEX * ir.size(eqn.invars[1]) + 4 * ir.size(eqn.invars[2]))
    if name in ("dot_general", "conv_general_dilated"):
        return 2 * flop_of(eqn, target) * ir.count(extent(eqn))
    if name in families.FACTORIZATIONS:
        flop = target.flop * target.products.at_highest_precision
        return _FLOPS_OF_A_FACTORIZATION * flop * ir.count(extent(eqn))
    if name == "sort":
        return sorting(operand, eqn.params["dimension"], target)
    if name == "fft":
        return _FFT * target.element * _halvings(operand, -1)
    return 0.0


def extent(eqn: ir.Eqn) -> tuple[Any, ...]:
    """The sizes, symbolic or not, to whose product an equation's arithmetic is proportional."""
    name, result = eqn.primitive.name, ir.shape(eqn.outvars[0])
    if name in ("dot_general", "conv_general_dilated"):
        return (*result, *_summed_sizes(eqn))
    if name in families.FACTORIZATIONS:
        return (*ir.shape(eqn.invars[0]), *ir.shape(eqn.invars[0])[-1:])
    return ir.shape(largest_touched(eqn))


def largest_touched(eqn: ir.Eqn) -> ir.Atom:
    read = eqn.invars[1:] if eqn.primitive.name == "gather" else eqn.invars
    return max((*read, *eqn.outvars), key=ir.size)


def iterating_in_a_branch(eqns: Iterable[ir.Eqn], target: Rates) -> float:
    """Such a function calls `lgamma` first. Kept inside a branch, that call splits a loop into many kernels."""
    count = sum(eqn.primitive.name in _ITERATIVE for eqn in eqns) if releases.compiles_loops_whole(target) else 0
    return count * _KERNELS_TO_PREPARE * target.kernel


def sorting(keys: ir.Atom, axis: int, target: Rates) -> float:
    return _SORT * target.element * _halvings(keys, axis)


def _halvings(operand: ir.Atom, axis: int) -> float:
    return ir.size(operand) * math.log2(ir.count([ir.shape(operand)[axis]]) + 1)


def seconds_to_jump(runs: float, target: Rates) -> float:
    """Each run of neighbouring elements costs a jump, and at least one line of memory."""
    return runs * (STRIDED * target.element + _LINE * target.byte)


def reordering(eqn: ir.Eqn, target: Rates) -> float:
    """A transpose that moves the last axis takes each element from another line of memory."""
    if eqn.primitive.name != "transpose":
        return 0.0
    wide = [axis for axis in eqn.params["permutation"] if ir.shape(eqn.invars[0])[axis] != 1]
    return STRIDED * target.element * ir.size(eqn.outvars[0]) if wide and wide[-1] != max(wide) else 0.0


def is_widened(atom: ir.Atom, target: Rates) -> bool:
    """Whether XLA converts a value to float32 to compute with it."""
    return target.platform == "cpu" and ir.has_dtype(atom, jnp.floating) and ir.nbytes(atom) < 4 * ir.size(atom)


def is_never_in_place(buffer: ir.Atom, target: Rates) -> bool:
    """A CPU writes to a buffer of bfloat16 by converting all of it and back."""
    return target.platform == "cpu" and ir.has_dtype(buffer, jnp.bfloat16)


def depth(product: ir.Eqn) -> float:
    """How many terms each result sums."""
    return ir.count(_summed_sizes(product))


def _summed_sizes(product: ir.Eqn) -> list[Any]:
    (left, right), numbers = product.invars, product.params["dimension_numbers"]
    if product.primitive.name == "dot_general":
        (summed, _), _ = numbers
        return [ir.shape(left)[axis] for axis in summed]
    return [ir.shape(right)[axis] for axis in numbers.rhs_spec[1:]]


def flop_of(product: ir.Eqn, target: Rates) -> float:
    operand, rates = product.invars[0], target.products
    size = ir.dtype(operand).itemsize
    is_highest = "HIGHEST" in str(product.params["precision"])
    narrow = {1: rates.of_8_bits, 2: rates.of_16_bits, 4: rates.at_highest_precision if is_highest else 1.0}
    multiple = narrow.get(size, rates.of_64_bits * size / 8)
    # An accelerator's matrix units take integers of 8 bits, and no others.
    is_slow = not ir.has_dtype(operand, jnp.inexact) and (size > 1 or target.platform == "cpu")
    return target.flop * multiple * (rates.of_integers if is_slow else 1)


def _width(atom: ir.Atom) -> float:
    """Narrower numbers are computed as 32 bits, and wider ones take longer."""
    return max(getattr(ir.dtype(atom), "itemsize", 4) / 4, 1)
