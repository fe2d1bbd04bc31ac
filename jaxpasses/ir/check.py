"""Check what a pass returned."""

from __future__ import annotations

from jax.extend import core

from jaxpasses.ir import read
from jaxpasses.ir.read import Jaxpr
from jaxpasses.ir.settings import standard_settings


def check_same_type(before: Jaxpr, after: object) -> None:
    if not isinstance(after, core.ClosedJaxpr):
        raise TypeError(f"a pass must return a closed jaxpr, but this one returned {type(after).__name__}")
    for side, old, new in [
        ("inputs", before.in_avals, after.in_avals),
        ("results", before.out_avals, after.out_avals),
    ]:
        if len(old) != len(new) or not all(map(read.same_type, old, new)):
            raise TypeError(f"a pass must keep the program's type, but its {side} went from {old} to {new}")


def check_well_formed(jaxpr: Jaxpr) -> None:
    with standard_settings(jaxpr):
        core.check_jaxpr(jaxpr.jaxpr)
