"""Give each predicate one cond, holding the work that only its branches use.

    y = f(x); a = cond(p, lambda: y, g); b = cond(~p, h, lambda: k(a + 1))
        ->   a, b = cond(p, lambda: (y := f(x), k(y + 1)), lambda: (a := g(), h()))

Legal when whatever lies between two conds, by data or by the order of effects, is pure and may be
repeated in each branch. Results that every branch computes alike are lifted out, and a cond on a
predicate that a loop does not change moves out of the loop.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from jaxpasses import ir
from jaxpasses.analysis.choices import Choice, choices_by_predicate
from jaxpasses.analysis.demand.regions import BranchPlan, Region, plan_regions
from jaxpasses.analysis.marks import ATTENTION_WINDOW
from jaxpasses.passes.branches.lift_results import lift_common_results
from jaxpasses.passes.branches.regions import into_branches
from jaxpasses.passes.branches.unswitch import unswitch
from jaxpasses.rewriting import Hazard, Miss, Offer, Pass, Rule, Site
from jaxpasses.rewriting.wording import named, plural
from jaxpasses.targets import Target
from jaxpasses.targets.prices import branches


@dataclasses.dataclass(frozen=True)
class MergeConds(Pass):
    """Merge conds on one predicate, sink work into them, and lift out what their branches share.

    Attributes:
        max_copies: How many equations one merge, or one cond moved out of a loop, may repeat.
    """

    max_copies: int = 64

    def __post_init__(self) -> None:
        self._require_at_least(0, "max_copies", whole=True)

    def _rules(self, target: Target) -> Sequence[Rule]:
        return [
            Rule.for_each(ir.LOOPS, functools.partial(unswitch, max_copies=self.max_copies)),
            Rule({"cond"}, self._merge),
            Rule.for_each({"cond"}, lift_common_results),
        ]

    def _merge(self, site: Site) -> Iterator[Offer | Miss]:
        plan_for = functools.partial(plan_regions, site.graph, fixed=site.fixed, max_copies=self.max_copies)
        for group in choices_by_predicate(site.graph, site.keeps_nans):
            choices = [choice for choice in group if choice.node not in site.fixed]
            if not _conds(choices) or _is_settled(choices, site):
                continue
            # A select on the predicate joins if there is work behind it, which it may share with a cond.
            plans = plan_for(choices)
            members = [choice for plan in plans for choice in branches.productive_choices(plan, site.target)]
            if len(members) < len(choices):
                plans = plan_for(members)
                for cond in _conds(choices):
                    if cond not in members:
                        yield Miss("not merged, since XLA would then copy a buffer of this cond", at=cond.eqn)
            regions = [region for plan in plans for region in plan.regions if _conds(region.choices)]
            if len(regions) > 1 and (refusal := _why_apart(regions[1], regions[0], site.target)):
                yield refusal
            for plan in plans:
                if _conds(plan.choices) and site.pays(branches.one_branch(plan, site.target)):
                    yield _merged(plan, site)


def _conds(choices: Sequence[Choice]) -> list[Choice]:
    return [choice for choice in choices if choice.kind == "cond"]


def _is_settled(choices: Sequence[Choice], site: Site) -> bool:
    """A quick test for a lone cond whose branches all read what it is given, so that there is nothing to sink."""
    if len(choices) > 1:
        return False
    computed = [var for var in ir.variables(choices[0].eqn.invars[1:]) if site.graph.producer(var)]
    return all(var in needs for needs in choices[0].needs for var in computed)


def _merged(plan: BranchPlan, site: Site) -> Offer:
    rewrite = into_branches(plan, site.target, _describe(plan, site), _conds(plan.choices)[0].eqn)
    sinks_a_cond = any(ir.is_branch(site.graph.eqns[node]) for node in plan.skippable)
    return rewrite if sinks_a_cond else dataclasses.replace(rewrite, hazards=rewrite.hazards & ~Hazard.NESTS)


def _why_apart(earlier: Region, later: Region, target: Target) -> Miss | None:
    graph, cond = later.graph, _conds(later.choices)[0].eqn
    between = graph.order.between(choice.node for choice in (*earlier.choices, *later.choices))
    obstacles = sorted(between.difference(earlier.nodes, later.nodes))
    if not obstacles or ATTENTION_WINDOW.is_on(cond):
        return None
    if effects := [node for node in obstacles if not graph.order.pure[node]]:
        reason = f"{named(graph.eqns[effects[0]])} must keep its place between them"
    else:
        longest = max((graph.eqns[node] for node in obstacles), key=target.timing(graph.jaxpr).seconds)
        reason = f"{named(longest)} lies between them, in too much work to repeat"
    return Miss(f"not merged with an earlier cond: {reason}", at=cond)


def _describe(plan: BranchPlan, site: Site) -> str:
    parts = []
    if len(plan.choices) > len(plan.regions):
        conds = len(_conds(plan.choices))
        selects = len(plan.choices) - conds
        merged = plural(conds, "cond") + (f" and {plural(selects, 'select')}" if selects else "")
        parts.append(f"{merged} on one predicate became {len(plan.regions)}")
    if plan.skippable:
        moved = plural(len(plan.skippable), "equation")
        share = site.in_words(max(branches.savings(plan, site.target)))
        parts.append(f"moved {moved} into the branch that uses them, so the other branch saves {share}")
    return "; ".join(parts)
