"""How long each equation of a body takes, given what XLA fuses, stores and moves out of loops."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.marks import FALLBACK
from jaxpasses.targets import fusion, kernels

if TYPE_CHECKING:
    from jaxpasses.targets.target import Target


class Timing:
    """Seconds for one run of a body. They are rough, and err on the short side."""

    def __init__(self, jaxpr: Any, target: Target) -> None:
        self._target, self._fusion = target, fusion.fusion_of(jaxpr)
        self._whole = {eqn: self._time_in_full(eqn) for eqn in jaxpr.eqns}
        self.of_body = self.total(jaxpr.eqns)

    def seconds(self, eqn: ir.Eqn) -> float:
        return self._whole[eqn] * self._fusion.share.get(eqn, 1.0)

    def total(self, eqns: Iterable[ir.Eqn]) -> float:
        return sum(map(self.seconds, eqns))

    def in_full(self, eqns: Iterable[ir.Eqn]) -> float:
        """The total if all of their results were read."""
        return sum(self._whole[eqn] for eqn in eqns)

    def is_stored(self, var: ir.Var) -> bool:
        return var not in self._fusion.fused

    def to_store(self, variables: Iterable[ir.Var]) -> float:
        """The time that it adds to put values into memory which XLA would have fused into their readers."""
        target, time, pending = self._target, 0.0, []
        for var in dict.fromkeys(map(self._fusion.in_memory_as, variables)):
            if not self.is_stored(var):
                pending.append(self._fusion.producer[var])
                time += target.kernel + target.storing([var]) + kernels.reordering(pending[-1], target)
        # What was computed only as far as it was read is now computed in full.
        seen = set()
        while pending:
            if (eqn := pending.pop()) in self._fusion.share and eqn not in seen:
                seen.add(eqn)
                time += self._whole[eqn] - self.seconds(eqn)
                pending += [self._fusion.producer[var] for var in ir.variables(eqn.invars) if not self.is_stored(var)]
        return time

    def _time_in_full(self, eqn: ir.Eqn) -> float:
        target, name = self._target, eqn.primitive.name
        if name not in families.FUSIBLE and (inner := _time_of_bodies(eqn, target)) is not None:
            return inner
        if fusion.is_same_memory(eqn):
            return 0.0
        read = sum(
            ir.nbytes(atom) * fusion.part_read(eqn, position)
            for position, atom in enumerate(eqn.invars)
            if isinstance(atom, ir.Var) and self.is_stored(self._fusion.in_memory_as(atom))
        )
        memory, arithmetic = target.byte * read, kernels.arithmetic(eqn, target)
        if eqn.outvars and not self.is_stored(eqn.outvars[0]):
            return max(memory, arithmetic)
        written = [ir.slices_of(eqn)] if name in families.WRITES else eqn.outvars
        memory += target.traffic(written) + kernels.reordering(eqn, target)
        return target.kernel + max(memory, arithmetic)


def _time_of_bodies(eqn: ir.Eqn, target: Target) -> float | None:
    name = eqn.primitive.name
    if name in ir.LOOPS and FALLBACK.is_on(eqn):
        return 0.0
    if name in ir.LOOPS:
        bodies = ir.bodies(eqn)
        once = sum(hoisted_time(body.jaxpr, body.fixed, target) for body in bodies)
        each = sum(target.timing(body.jaxpr).of_body for body in bodies) - once
        return once + ir.trip_count(eqn) * (target.overhead(eqn) + each)
    if name in families.SCATTERS or name.startswith("reduce") or name == "dot_general":
        return None
    inner = [target.timing(jaxpr).of_body for jaxpr in ir.nested_jaxprs(eqn)]
    if name == "cond":
        return target.overhead(eqn) + target.of_branches(inner)
    return sum(inner) if inner else None


def hoisted_time(jaxpr: ir.Jaxpr, invariant: Iterable[ir.Var], target: Target) -> float:
    """The part of a loop body's time that XLA spends only once, before the loop."""
    fixed, timing, time = {*invariant, *jaxpr.constvars}, target.timing(jaxpr), 0.0
    for eqn in jaxpr.eqns:
        if not eqn.effects and fixed.issuperset(ir.variables(eqn.invars)):
            fixed.update(eqn.outvars)
            time += timing.seconds(eqn)
    return time
