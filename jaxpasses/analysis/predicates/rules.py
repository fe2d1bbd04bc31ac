"""What each primitive does to terms and ranges."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.predicates import ranges
from jaxpasses.analysis.predicates.ranges import EQUAL, GREATER, LESS, UNORDERED, Range
from jaxpasses.analysis.predicates.terms import Algebra, Term

_COMPARISONS = {
    "lt": {LESS},
    "le": {LESS, EQUAL},
    "eq": {EQUAL},
    "ne": {LESS, GREATER, UNORDERED},
    "ge": {GREATER, EQUAL},
    "gt": {GREATER},
}

# These give some of the elements of their first operand, or of all their operands.
_PICKING = frozenset({"dynamic_slice", "rev", "slice", "split", "tile", "unstack"})
_JOINING = frozenset({"concatenate", "stack"})


def term_of(algebra: Algebra, eqn: ir.Eqn, args: Sequence[Term]) -> Term | None:
    """The result of `eqn` as an expression of its operands, if it is one."""
    rule = _RULES.get(eqn.primitive.name)
    if rule and all(map(is_real, eqn.invars)) and is_real(eqn.outvars[0]):
        return rule(algebra, eqn, *args)
    return None


def range_of(eqn: ir.Eqn, args: Sequence[Term]) -> Range | None:
    """The range of the results of an equation that only counts, or moves elements."""
    name = eqn.primitive.name
    if name in _PICKING or (name == "gather" and eqn.params["mode"] == lax.GatherScatterMode.CLIP):
        return args[0].range
    if name in _JOINING:
        return functools.reduce(operator.or_, (arg.range for arg in args))
    if name == "iota" and ir.has_static_shape(eqn.outvars[0]) and is_real(eqn.outvars[0]):
        last = ir.shape(eqn.outvars[0])[eqn.params["dimension"]] - 1
        return Range.integers(0, last) if 0 <= last <= _largest_exact(ir.dtype(eqn.outvars[0])) else None
    return None


def may_bound(eqn: ir.Eqn) -> bool:
    """Whether the range of a result can be narrower than that of its type."""
    name = eqn.primitive.name
    return name in _RULES or name in _PICKING or name in _JOINING or name in ("gather", "iota")


def listed_terms(eqn: ir.Eqn, args: Sequence[Term]) -> tuple[Term, ...] | None:
    """The elements of a vector that is put together from scalars."""
    if eqn.primitive.name in _JOINING and ir.shape(eqn.outvars[0]) == (len(args),):
        return tuple(args) if all(arg.uniform for arg in args) else None
    return None


def range_of_type(atom: ir.Atom) -> Range:
    return ranges.range_of_dtype(ir.dtype(atom)) if is_real(atom) else Range()


def is_real(atom: ir.Atom) -> bool:
    return ir.is_array(atom) and _is_real_dtype(ir.dtype(atom))


@functools.cache
def _is_real_dtype(dtype: Any) -> bool:
    return any(jax.dtypes.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating))


def is_single(atom: ir.Atom) -> bool:
    return all(size == 1 for size in ir.shape(atom))


def _largest_exact(dtype: Any) -> float:
    """Up to this, a dtype holds every whole number."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return ranges.range_of_dtype(dtype).high
    return 2 ** (jnp.finfo(dtype).nmant + 1) if dtype.itemsize >= 2 else -1


def _same(algebra: Algebra, eqn: ir.Eqn, x: Term) -> Term:
    return x


def _rearranged(algebra: Algebra, eqn: ir.Eqn, x: Term, *sizes: Term) -> Term | None:
    if x.uniform:
        return x
    if sizes:
        return None
    # Rearrange below a negation, so that `~mask[:, None]` and `(~mask)[:, None]` are one term.
    root, negated = x.polarity()
    key = ir.operation_key(eqn), root, ir.shape(eqn.invars[0])
    moved = algebra.opaque(key, root.range, is_single(eqn.outvars[0]))
    return algebra.negate(moved) if negated else moved


def _convert(algebra: Algebra, eqn: ir.Eqn, x: Term) -> Term | None:
    old, new = ir.dtype(eqn.invars[0]), ir.dtype(eqn.outvars[0])
    if new == jnp.bool_:
        return algebra.compare(x, _COMPARISONS["ne"], algebra.constant(0))
    is_integer = x.range.integral and not x.range.nan
    if jnp.issubdtype(new, jnp.integer):
        limits = ranges.range_of_dtype(new)
        return x if is_integer and x.range.within(limits.low, limits.high) else None
    if old == new or (old, new) == (jnp.float32, jnp.float64):
        return x
    if not is_integer or new.itemsize < 2:
        return None
    exact = _largest_exact(new)
    return x if x.range.within(-exact, exact) else algebra.make("rounded", x, detail=exact)


def _logic(algebra: Algebra, eqn: ir.Eqn, *args: Term) -> Term | None:
    name = eqn.primitive.name
    if not all(arg.range.is_flag for arg in args):
        return None
    if name == "not":
        return algebra.negate(args[0]) if ir.dtype(eqn.outvars[0]) == jnp.bool_ else None
    if name == "xor":
        return algebra.compare(args[0], _COMPARISONS["ne"], args[1])
    return algebra.both(*args) if name == "and" else algebra.either(*args)


def _arithmetic(algebra: Algebra, eqn: ir.Eqn, a: Term, b: Term) -> Term | None:
    name, span = eqn.primitive.name, range_of_type(eqn.outvars[0])
    if name == "sub" and a.range.value == 1 and b.range.is_flag:
        return algebra.negate(b)
    if name == "mul" and all(x.range.is_flag and x.range.value != 0 for x in (a, b)):
        return algebra.both(a, b)
    if not span.integral:
        return algebra.make("float_" + name, a, b, detail=ir.dtype(eqn.outvars[0]))  # stays uniform
    if name in ("min", "max"):
        return algebra.bound(name, a, b)
    return algebra.make(name, a, b, detail=span)


def _clamp(algebra: Algebra, eqn: ir.Eqn, low: Term, x: Term, high: Term) -> Term | None:
    if not range_of_type(eqn.outvars[0]).integral:
        return None
    return algebra.bound("min", algebra.bound("max", x, low), high)


def _compare(algebra: Algebra, eqn: ir.Eqn, a: Term, b: Term) -> Term:
    return algebra.compare(a, _COMPARISONS[eqn.primitive.name], b)


def _select(algebra: Algebra, eqn: ir.Eqn, which: Term, *cases: Term) -> Term:
    return algebra.select(which, cases, range_of_type(eqn.outvars[0]))


def _first_true(algebra: Algebra, eqn: ir.Eqn, stack: Term) -> Term | None:
    """`jnp.select` takes the argmax of its stacked conditions."""
    flags = stack.detail if stack.op == "opaque" else None
    if not isinstance(flags, tuple) or not all(flag.range.is_flag for flag in flags):
        return None
    index = algebra.constant(0)
    for k, flag in reversed(list(enumerate(flags))):
        index = algebra.select(flag, [index, algebra.constant(k)], range_of_type(eqn.outvars[0]))
    return index


_RULES: dict[str, Callable[..., Term | None]] = {
    **dict.fromkeys([*families.IDENTICAL, "reshard"], _same),
    **dict.fromkeys(families.REARRANGING, _rearranged),
    **dict.fromkeys(["not", "and", "or", "xor"], _logic),
    **dict.fromkeys(["add", "sub", "mul", "min", "max"], _arithmetic),
    **dict.fromkeys(_COMPARISONS, _compare),
    "convert_element_type": _convert,
    "clamp": _clamp,
    "select_n": _select,
    "argmax": _first_true,
}
