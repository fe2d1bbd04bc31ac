"""Write an operation in another way where XLA runs that faster.

    depthwise_conv(x, w)   ->   sum(shifted(x, tap) * w[tap] for tap in taps)

Each spelling says when it is legal. All legal ones are offered, and the chooser takes the fastest or none.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence

import jax

from jaxpasses import ir
from jaxpasses.analysis import memo
from jaxpasses.analysis.copies import has_plain_arrays
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.spellings.registry import SPELLINGS
from jaxpasses.passes.spellings.spelling import Spelling
from jaxpasses.rewriting import Hazard, Offer, Pass, Rule, Site, alternatives
from jaxpasses.targets import Target
from jaxpasses.targets.gain import MIN_GAIN_OF_AN_ALTERNATIVE


@dataclasses.dataclass(frozen=True)
class Respell(Pass):
    """Replace XLA's slow kernels with plain JAX code that gives the same results.

    Attributes:
        min_gain: How many times as fast as the original a spelling must be. 0 takes the fastest legal one.
        prefer: The names of spellings to take wherever they are legal.
        avoid: The names of spellings never to take.
    """

    min_gain: float = MIN_GAIN_OF_AN_ALTERNATIVE
    prefer: Sequence[str] = ()
    avoid: Sequence[str] = ()
    _runs_last = True

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")
        for option in ("prefer", "avoid"):
            object.__setattr__(self, option, _names(option, getattr(self, option)))

    @functools.cached_property
    def _spellings(self) -> list[Spelling]:
        allowed = [one for one in SPELLINGS if one.name not in self.avoid]
        return sorted(allowed, key=lambda one: one.name not in self.prefer)

    def _rules(self, target: Target) -> Sequence[Rule]:
        primitives = {name for one in self._spellings for name in one.primitives}
        return [Rule.for_each(primitives, self._propose, min_gain=self.min_gain)]

    def _propose(self, eqn: ir.Eqn, site: Site) -> list[Offer]:
        # Only a CPU's slow kernels are known, and tracing takes time.
        may_gain = self.prefer or not self.min_gain or site.target.platform == "cpu"
        return list(self._offers(eqn, site.graph)) if may_gain else []

    def _offers(self, eqn: ir.Eqn, graph: Graph) -> Iterator[Offer]:
        for one in self._spellings:
            if eqn.primitive.name not in one.primitives or not has_plain_arrays(eqn):
                continue
            if (rewrite := one.match(eqn, graph)) is None:
                continue
            code = ir.trace_at(eqn, lambda *args: jax.tree.leaves(rewrite.fun(*args)), rewrite.inputs)
            hazards = Hazard.NO_DERIVATIVE | (Hazard.NONE if one.shields else Hazard.INDEXES)
            remark = f"{rewrite.remark} ({one.name})"
            if one.name in self.prefer:
                yield Offer(code, rewrite.inputs, remark, hazards=hazards)
                return
            yield alternatives.priced(eqn, code, rewrite.inputs, remark, graph, hazards)

    def _repriced(self, target: Target) -> Target:
        return _with_spellings(self, target) if target.platform == "cpu" else target

    def _fastest(self, eqn: ir.Eqn, target: Target) -> ir.Jaxpr | None:
        """The code that will stand for an equation, as far as the equation alone tells."""
        if not any(eqn.primitive.name in one.primitives and not one.shields for one in self._spellings):
            return None
        known = memo.shared(_Fastest)
        key = self, target, ir.operation_key(eqn), *(atom.aval for atom in eqn.invars)
        if key not in known:
            known[key] = None
            graph = Graph(alternatives.alone([eqn]), differentiable=False)
            offers = self._offers(graph.eqns[-1], graph) if has_plain_arrays(eqn) else []
            gains = [(one.price(target), one.fun) for one in offers if one.price and isinstance(one.fun, ir.Jaxpr)]
            paying = [(gain.net, code) for gain, code in gains if gain.pays(self.min_gain)]
            if paying:
                known[key] = ir.flatten(max(paying, key=lambda pair: pair[0])[1], differentiable=False)
        return known[key]


class _Fastest(dict[Hashable, ir.Jaxpr | None]):
    """What `Respell._fastest` has found in one lowering."""


@functools.lru_cache(maxsize=16)
def _with_spellings(respell: Respell, target: Target) -> Target:
    """All variants of the result reckon with the same spellings."""

    def respelled(eqn: ir.Eqn) -> ir.Jaxpr | None:
        return respell._fastest(eqn, repriced)

    repriced = dataclasses.replace(target, respelled=respelled)
    return repriced


def _names(option: str, value: object) -> tuple[str, ...]:
    known = [one.name for one in SPELLINGS]
    listed = list(value) if isinstance(value, list | tuple | set | frozenset) else [value]
    names = [name.strip() if isinstance(name, str) else name for name in listed]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"Respell: {option} names no spelling in {unknown[0]!r}. There are {', '.join(known)}")
    return tuple(name for name in known if name in names)


# Keeps new code from the slow kernels that a rewrite can expose.
SHIELDS = Respell(min_gain=1, avoid=[one.name for one in SPELLINGS if not one.shields])
