"""Which equations can be observed other than through their results."""

from __future__ import annotations

from typing import Any

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.marks import STORED

# These declare no effect, yet a user can tell whether and when they ran.
_OBSERVABLE = frozenset(
    {
        "pure_callback",
        "ppermute",
        "pbroadcast",
        "psend",
        "precv",
        "call_hi_primitive",
        "call_hi_primitive_linearized",
    }
)
_HIDDEN = _OBSERVABLE | {"rng_uniform"}

# Casts between per-device types do nothing at run time, but their derivatives are collectives.
_DEVICE_CASTS = frozenset({"pvary", "preduced", "reduced_vary_cast", "vary_unreduced_cast"})

# Most equations are these, and need no closer look.
_PLAIN = (families.FUSIBLE | families.REDUCTIONS | {"dot_general"}) - _DEVICE_CASTS

_ORDERED, _CAST, _UNDECLARED, _BARRIER, _ENDLESS = 1, 2, 4, 8, 16


def is_ordered(eqn: ir.Eqn, *, differentiable: bool = True) -> bool:
    """Whether `eqn` holds a callback, print, check, collective or barrier. Ref accesses do not count."""
    return bool(_traits(eqn) & (_ORDERED | _BARRIER | (_CAST if differentiable else 0)))


def is_pure(eqn: ir.Eqn, *, differentiable: bool = True) -> bool:
    """Whether `eqn` may be moved, repeated or skipped."""
    if eqn.primitive.name in _PLAIN:
        return True
    return not is_ordered(eqn, differentiable=differentiable) and not _touches_refs(eqn)


def may_run_on_fewer_lanes(eqn: ir.Eqn) -> bool:
    """Whether it is pure but for barriers, which stay where they are and only hold XLA back."""
    return not _traits(eqn) & _ORDERED and not _touches_refs(eqn)


def may_hang(eqn: ir.Eqn) -> bool:
    """Whether it holds a while loop, which might never end on values that the program would not have given it."""
    return bool(_traits(eqn) & _ENDLESS)


def has_undeclared_effect(eqn: ir.Eqn) -> bool:
    """Whether `eqn` has an effect that XLA drops once nothing reads its results."""
    return bool(_traits(eqn) & _UNDECLARED)


def holds_undeclared_effect(jaxpr: ir.Jaxpr) -> bool:
    return bool(_traits_within(jaxpr.jaxpr) & _UNDECLARED)


def first_lost(before: ir.Jaxpr, after: ir.Jaxpr) -> ir.Eqn | None:
    """An equation with such an effect that `before` has and `after` lacks."""

    def undeclared(jaxpr: ir.Jaxpr) -> list[ir.Eqn]:
        return [eqn for eqn in ir.walk(jaxpr) if eqn.primitive.name in _OBSERVABLE]

    if not holds_undeclared_effect(before):
        return None
    old, new = undeclared(before), undeclared(after)
    kept = set(map(ir.source, new))
    return min(old, key=lambda eqn: ir.source(eqn) in kept) if len(new) < len(old) else None


def overwritten(jaxpr: ir.Jaxpr) -> set[ir.Eqn]:
    """The writes to a ref that a later write replaces in full before anything reads them."""
    read, writes = set(ir.variables(jaxpr.outvars)), set()
    replaced: set[ir.Atom] = set()
    for eqn in reversed(jaxpr.eqns):
        if eqn.primitive.name not in ("swap", "addupdate") or not read.isdisjoint(eqn.outvars):
            replaced.difference_update(ir.variables(eqn.invars))
        elif eqn.invars[0] in replaced:
            writes.add(eqn)
            continue
        elif eqn.primitive.name == "swap" and ir.shape(eqn.invars[0]) == ir.shape(eqn.invars[1]):
            replaced.add(eqn.invars[0])
        read.update(ir.variables(eqn.invars))
    return writes


def first_visible(jaxpr: ir.Jaxpr) -> ir.Eqn | None:
    """An equation that shows outside the program how often it ran: a print, an I/O callback, a write to a ref."""
    outside = {var for var in (*jaxpr.invars, *jaxpr.constvars) if ir.is_ref(var)}
    for eqn in jaxpr.eqns:
        if any(not only_reads(eqn, ref) for ref in outside.intersection(ir.variables(eqn.invars))):
            return eqn
    for eqn in ir.walk(jaxpr):
        others = [one for one in eqn.effects if not _concerns_refs(one) and type(one).__name__ != "NamedAxisEffect"]
        if others and not any(inner.effects for inner in ir.nested_jaxprs(eqn)):
            return eqn
    return None


def only_reads(eqn: ir.Eqn, ref: ir.Var) -> bool:
    kinds = {type(effect).__name__ for effect in eqn.effects if getattr(effect, "input", None) is ref}
    return kinds == {"ReadEffect"} or (not kinds and bool(ir.bodies(eqn)))


def _touches_refs(eqn: ir.Eqn) -> bool:
    return any(map(ir.is_ref, (*eqn.invars, *eqn.outvars)))


def _traits(eqn: ir.Eqn) -> int:
    name = eqn.primitive.name
    if name in _PLAIN:
        return 0
    if name in _DEVICE_CASTS:
        return _CAST
    traits = _UNDECLARED if name in _OBSERVABLE else 0
    if name == "while":
        traits |= _ENDLESS
    if name == "optimization_barrier" and not STORED.is_on(eqn):
        traits |= _BARRIER
    if name in _HIDDEN or "axis_name" in eqn.params or not all(map(_concerns_refs, eqn.effects)):
        traits |= _ORDERED
    if not all(ir.is_array(var) or ir.is_ref(var) for var in eqn.outvars):
        traits |= _ORDERED  # tokens
    if eqn.params:
        for inner in ir.nested_jaxprs(eqn):
            traits |= _traits_within(inner)
    return traits


@ir.per_jaxpr
def _traits_within(jaxpr: Any) -> int:
    traits = 0
    for eqn in jaxpr.eqns:
        traits |= _traits(eqn)
    return traits


def _concerns_refs(effect: Any) -> bool:
    return type(effect).__name__ in ("ReadEffect", "WriteEffect", "AccumEffect", "InternalMutableArrayEffect")
