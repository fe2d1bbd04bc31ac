"""What a program on symbolic sizes costs, and how much padding is worth a compilation."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.targets.model import kernels
from jaxpasses.targets.model.target import Target

# Run times are predicted on the short side, by about this factor. A compilation is priced alike, to compare with them.
_UNDERESTIMATE = 3
_TO_START_COMPILING, _TO_COMPILE_AN_EQUATION = 0.06, 1.2e-3
# A bucket is split if its largest size takes this many times as long as its smallest.
_UNEVEN = 1.5
# A first split must repay its compilation within the first number of calls, and a further one within the second.
_CALLS_FOR_A_SPLIT, _CALLS_FOR_FURTHER_SPLITS = 200, 8
# A bucket that can be this many times as large as its input always counts as unsplit.
_MOSTLY_PADDING = 2.5
# A size runs in a larger bucket that is compiled, if its padding takes at most this share of the usual call.
_BORROWED = 1 / 3
# To pad a call's arguments and trim its results, in starts of a program.
_TO_RESIZE = 8
# Masks add this share to a padded program's time, however little of it is padding.
_TO_MASK = 0.2

# Seconds for each element of a box with these symbolic sides.
Terms = dict[tuple[Any, ...], float]


def terms(jaxpr: ir.Jaxpr, target: Target) -> Terms:
    found: Terms = collections.defaultdict(float)
    found[()] = target.call
    for seconds, sides in _terms(jaxpr, target):
        symbolic = tuple(filter(jax.export.is_symbolic_dim, sides))
        found[symbolic] += seconds * ir.count(side for side in sides if not jax.export.is_symbolic_dim(side))
    return dict(found)


def _terms(jaxpr: Any, target: Target) -> Iterator[tuple[float, tuple[Any, ...]]]:
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name
        if ir.bodies(eqn) or name == "custom_linear_solve":
            bodies = [ir.plain_body(eqn)] if name == "custom_linear_solve" else [body.jaxpr for body in ir.bodies(eqn)]
            inner = (term for body in bodies if body for term in _terms(body, target))
            yield from ((seconds * ir.trip_count(eqn), sides) for seconds, sides in inner)
        elif name not in families.VIEWS and eqn.outvars:
            yield target.kernel, ()
            yield from _of_equation(eqn, target)


def _of_equation(eqn: ir.Eqn, target: Target) -> Iterator[tuple[float, tuple[Any, ...]]]:
    extent, largest = kernels.extent(eqn), kernels.largest_touched(eqn)
    yield kernels.arithmetic(eqn, target) / max(ir.count(extent), 1), extent
    if eqn.primitive.name not in families.CHEAP_ELEMENTWISE:
        yield target.traffic([largest]) / max(ir.size(largest), 1), ir.shape(largest)


def compiling(jaxpr: ir.Jaxpr) -> float:
    return (_TO_START_COMPILING + _TO_COMPILE_AN_EQUATION * sum(map(ir.code_size, jaxpr.eqns))) / _UNDERESTIMATE


def padded_call(seconds: float, nbytes: float, target: Target) -> float:
    """For a program that would take `seconds` at its bucket's size, on dynamic arguments of `nbytes`."""
    return (1 + _TO_MASK) * seconds + _TO_RESIZE * target.call + 2 * target.byte * nbytes


def is_worth_splitting(least: float, most: float, compiling: float, *, is_first: bool, growth: float) -> bool:
    """For a bucket whose sizes take from `least` to `most` seconds, and differ by the factor `growth`."""
    calls = _CALLS_FOR_A_SPLIT if is_first or growth > _MOSTLY_PADDING else _CALLS_FOR_FURTHER_SPLITS
    return most > _UNEVEN * least and (most - least) * calls > compiling


def is_worth_borrowing(padding: float, usual: float) -> bool:
    return padding <= _BORROWED * usual
