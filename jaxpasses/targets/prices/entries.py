"""The price of keeping each position of a short axis in an array of its own."""

from __future__ import annotations

from jaxpasses import ir
from jaxpasses.targets.gain import Gain
from jaxpasses.targets.model.target import Target

LONGEST_SHORT_AXIS = 4
# Of one array.
MOST_ENTRIES = 32
# The long axes must hold at least so many.
LEAST_ELEMENTS = 1000
# How many operations XLA may fuse into one entry.
MOST_FUSED = 128
# A region that takes less of the program's time gets no missed remark.
NOTABLE_SHARE = 0.1
# In cheap elementwise operations, for each element.
_TO_INTERLEAVE = 8


def splitting(original: ir.Jaxpr, code: ir.Jaxpr, target: Target) -> Gain:
    before, after = (target.at_worst.timing(one).of_body + _repeating(one, target) for one in (original, code))
    scratch = target.timing(code).scratch - target.timing(original).scratch
    joined = [eqn.outvars[0] for eqn in code.eqns if eqn.primitive.name == "stack" and eqn.params["axis"]]
    return Gain(
        before, after + target.allocating(scratch) + _TO_INTERLEAVE * target.element * sum(map(ir.size, joined))
    )


def _repeating(jaxpr: ir.Jaxpr, target: Target) -> float:
    """The time of fused work, for each kernel after the first that computes it."""
    timing, seconds = target.timing(jaxpr), 0.0
    readers: dict[ir.Var, set[ir.Eqn]] = {}
    for eqn in reversed(jaxpr.eqns):
        own = {eqn}
        if not any(map(timing.is_stored, eqn.outvars)):
            own = set().union(*(readers.get(var, ()) for var in eqn.outvars))
            seconds += max(len(own) - 1, 0) * timing.seconds(eqn)
        for var in ir.variables(eqn.invars):
            readers.setdefault(var, set()).update(own)
    return seconds
