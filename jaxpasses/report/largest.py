"""The largest values that a program stores."""

from __future__ import annotations

from typing import NamedTuple

from jaxpasses import ir, targets
from jaxpasses.report.findings import Findings
from jaxpasses.rewriting.wording import megabytes
from jaxpasses.targets.model import memory

HEADING = "The largest values in scratch memory, as estimated"
_MOST_VALUES, _LEAST_BYTES = 3, 2**24


class Value(NamedTuple):
    side: str
    size: str
    type: str
    place: ir.Place


def values(found: Findings) -> list[Value]:
    """Those that are held when memory is fullest, under jit and under `optimize`. Empty if jit's are all small."""
    rows: list[Value] = []
    for side, jaxpr in [("jit", found.before), ("optimize", found.after)][: 1 + (found.after is not found.before)]:
        held = memory.held_at_peak(ir.flatten(jaxpr, differentiable=False), targets.for_platform(found.platform))
        if not rows and (not held or ir.nbytes(held[0][0]) < _LEAST_BYTES):
            return []
        for var, eqn in held[:_MOST_VALUES]:
            rows.append(Value(side, megabytes(ir.nbytes(var)), ir.aval(var).str_short(), ir.place(eqn)))
    return rows
