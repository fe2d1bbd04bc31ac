"""Let a loop of small operations run as one kernel.

    scan(lambda state, y: ... solve(a, b) ...)   ->   scan(lambda state, y: ... elimination written out ...)

Such a loop spends its time on starting kernels. XLA compiles it whole unless it holds a call to LAPACK, a scatter,
a sort or a product for a library, so those are spelled away. Before 0.12.2 XLA must also be asked. That hides the loop
from all passes, so it is only marked here, and `workarounds/small_calls.py` asks at the very end.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.copies import has_plain_arrays
from jaxpasses.analysis.marks import ONE_KERNEL, is_doubt
from jaxpasses.emit import doubts
from jaxpasses.passes.spellings.registry import SPELLINGS
from jaxpasses.passes.spellings.tracing import legal_spellings
from jaxpasses.rewriting import Hazard, Miss, Offer, Pass, Proposal, Rule, Site, alternatives
from jaxpasses.rewriting.wording import named
from jaxpasses.targets import Target
from jaxpasses.targets.model import one_kernel, releases
from jaxpasses.targets.model.compiling import size_of
from jaxpasses.targets.prices import loops as prices


@dataclasses.dataclass(frozen=True)
class FuseSmallLoops(Pass):
    """Have XLA compile a loop of small operations as one kernel.

    Attributes:
        min_gain: Starting its kernels must take this many times as long as their work. 0 takes every legal chance.
    """

    min_gain: float = 1.0
    _runs_last = True

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")

    def _rules(self, target: Target) -> Sequence[Rule]:
        rule = Rule.for_each(ir.LOOPS, _propose, min_gain=self.min_gain, avoids=[ONE_KERNEL])
        return [rule] if target.platform == "cpu" else []


def _propose(loop: ir.Eqn, site: Site) -> Proposal:
    target, original = site.target, alternatives.alone([loop])
    eqns = list(_usually_run(original))
    if not has_plain_arrays(loop) or not all(map(one_kernel.is_small, eqns)):
        return None
    if site.rule.min_gain and site.share_of_program(site.timing.seconds(loop)) < prices.LEAST_SHARE_TO_FUSE:
        return None
    obstacles = [eqn for eqn in eqns if not one_kernel.fits(eqn, target)]
    if releases.compiles_loops_whole(target) and not obstacles and not doubts.has_doubts(original):
        return None

    spelled = original
    if all(eqn.primitive.name in _SPELLED for eqn in obstacles):
        spelled, _ = site.trial(Rule.for_each(_SPELLED, _spell_away, min_gain=0), original, nested=True)
        spelled = ir.flatten(spelled, differentiable=False)
        obstacles = [eqn for eqn in _usually_run(spelled) if not one_kernel.fits(eqn, target)]
    if obstacles:
        worst = min(obstacles, key=lambda eqn: eqn.primitive.name in _SPELLED | families.FUSIBLE)
        return Miss(f"this small loop cannot run as one kernel, because of {named(worst)}", holds_up=[loop])
    if not doubts.can_be_trusting(spelled):
        return Miss("this small loop cannot run as one kernel, because its own test factorizes a matrix")

    def fused(*args: Any) -> list[Any]:
        with ONE_KERNEL.scope():
            outcome = doubts.trusting(spelled, args)
        return (
            doubts.unless_doubted(outcome, lambda: ir.evaluate(original, args))
            if doubts.has_doubts(spelled)
            else outcome[1]
        )

    inputs = ir.free_variables([loop])
    code = ir.flatten(ir.trace_at(loop, fused, inputs), differentiable=False)
    return Offer(
        code,
        inputs,
        "this loop of small operations runs as one kernel",
        price=functools.partial(prices.fusing, original, code),
        hazards=Hazard.NO_DERIVATIVE | Hazard.INDEXES | Hazard.BRANCHES,
        growth=max(size_of(code) - size_of(original), 0),
    )


_SPELLED = frozenset(name for one in SPELLINGS for name in one.primitives)


def _usually_run(jaxpr: ir.Jaxpr) -> Iterator[ir.Eqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for body in () if is_doubt(eqn) else ir.bodies(eqn):
            yield from _usually_run(body.jaxpr)


def _spell_away(eqn: ir.Eqn, site: Site) -> Offer | None:
    """The spelling with the least work, of those that can be part of one kernel."""
    target = site.target
    if one_kernel.fits(eqn, target):
        return None
    offers = {
        target.work(code, code.eqns): offer
        for _, offer, code in legal_spellings(SPELLINGS, eqn, site.graph)
        if all(one_kernel.fits(inner, target) for inner in _usually_run(code))
    }
    return dataclasses.replace(offers[min(offers)], price=None, growth=0) if offers else None
