"""A rule, and the place that it is shown."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import Mark, is_fallback
from jaxpasses.context import Context
from jaxpasses.rewriting import guards, replacing
from jaxpasses.rewriting.offers import Hazard, Note, Offer, Proposal
from jaxpasses.targets import Gain, Target, format_seconds
from jaxpasses.targets.model import hoisting, worst_case
from jaxpasses.targets.model.compiling import Budget
from jaxpasses.targets.model.target import Timing


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """Makes offers for one body. Several may be for the same work.

    Attributes:
        primitives: A body that has none of these is not shown to it. None stands for all.
        min_gain: How many times its cost a rewrite must save. 0 takes every legal chance.
        repeats: Whether its own rewrites can give it more to do.
        nests: Whether all its rewrites put code one branch deeper.
        inside_first: Whether to rewrite bodies before what holds them, and so never to see its own new code.
        enters: Whether to go into the bodies of an equation.
        avoids: Equations with these marks neither match nor are entered.
        yields: Whether it leaves work to another pass that would win more, since none can improve its code.
        is_asked_for: Whether the user has set options of its pass, which then wins over one at its defaults.
        weighs_own_growth: Whether it decides by itself what share of the time repays its code.
    """

    primitives: Collection[str] | None
    propose: Callable[[Site], Iterable[Proposal]]
    min_gain: float = 1.0
    repeats: bool = False
    nests: bool = False
    inside_first: bool = False
    enters: Callable[[ir.Eqn], bool] = lambda eqn: True
    avoids: Collection[Mark] = ()
    yields: bool = False
    is_asked_for: bool = False
    weighs_own_growth: bool = False

    def goes_into(self, eqn: ir.Eqn) -> bool:
        return self.enters(eqn) and not self.leaves_alone(eqn)

    def reaches(self, graph: Graph) -> bool:
        return graph.outer is None or (self.goes_into(graph.outer[1].parent) and self.reaches(graph.outer[0]))

    def leaves_alone(self, eqn: ir.Eqn) -> bool:
        return is_fallback(eqn) or any(mark.is_on(eqn) for mark in self.avoids)

    @staticmethod
    def for_each(
        primitives: Collection[str], propose: Callable[[ir.Eqn, Site], Proposal | list[Offer]], **options: Any
    ) -> Rule:
        """A rule that looks at one equation at a time."""

        def propose_for_each(site: Site) -> Iterator[Proposal]:
            for eqn in site.matches:
                answer = propose(eqn, site)
                for proposal in answer if isinstance(answer, list) else [answer]:
                    if proposal is not None:
                        yield proposal if proposal.at else dataclasses.replace(proposal, at=eqn)

        return Rule(primitives, propose_for_each, **options)


@dataclasses.dataclass(eq=False)
class Site:
    """One body, while one rule proposes rewrites of it.

    Attributes:
        trial: Gives what a rule makes of a body that is not yet in the program, and its remarks. With
            `nested`, the rule goes into its bodies too.
        claimed: The nodes that the offers accepted so far replace.
    """

    graph: Graph
    rule: Rule
    context: Context
    target: Target
    budget: Budget
    losses: worst_case.Losses
    trial: Callable[..., tuple[ir.Jaxpr, list[Note]]]
    claimed: set[int] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def matches(self) -> list[ir.Eqn]:
        """The equations of the rule's primitives, in source order."""
        if self.rule.primitives is None:
            return list(self.graph.eqns)
        nodes = ir.nodes_by_primitive(self.graph.jaxpr.jaxpr)
        matching = sorted(node for name in self.rule.primitives for node in nodes.get(name, ()))
        eqns = [self.graph.eqns[node] for node in matching]
        return [eqn for eqn in eqns if not self.rule.leaves_alone(eqn)]

    @functools.cached_property
    def fixed(self) -> set[int]:
        """The nodes that no further branch may take in: the claimed ones, and those that XLA does only once."""
        return self.claimed | hoisting.done_once(self.graph)

    @functools.cached_property
    def timing(self) -> Timing:
        return self.target.timing(self.graph.jaxpr)

    @functools.cached_property
    def _least_time(self) -> float:
        return worst_case.least_time(self.graph, self.target)

    def for_trying(self, rule: Rule) -> Site:
        """The same body for another rule, whose offers are charged to nobody."""
        budget, losses = copy.copy(self.budget), copy.copy(self.losses)
        return dataclasses.replace(self, rule=rule, budget=budget, losses=losses, claimed=set())

    def claim(self, nodes: Collection[int]) -> None:
        self.claimed.update(nodes)
        if "fixed" in vars(self):
            self.fixed.update(nodes)

    def keeps_nans(self, eqn: ir.Eqn) -> bool:
        """Whether a NaN that this equation multiplies by zero must reach its results."""
        return guards.need_for_nans([eqn], self.graph, self.context) is not None

    def need_for_nans(self, rewrite: Offer) -> str | None:
        """Why a rewrite may not hide the NaNs that it would."""
        if Hazard.DROPS_NAN not in rewrite.hazards:
            return None
        eqns = rewrite.erasing
        if eqns is None:
            eqns = [self.graph.eqns[node] for node in replacing.all_nodes(rewrite, self.graph)]
        return guards.need_for_nans(eqns, self.graph, self.context)

    def pays(self, gain: Gain) -> bool:
        """Whether it wins enough on the data that it hopes for, and loses little enough on the worst."""
        if not gain.pays(self.rule.min_gain):
            return False
        return not self.rule.min_gain or self.losses.allow(self.share_lost(gain))

    def share_lost(self, gain: Gain) -> float:
        return gain.loss / self._least_time if gain.loss > 0 else 0.0

    def in_words(self, seconds: float) -> str:
        """For a remark: what it amounts to, to spend `seconds` on each run of this body."""
        share = min(self.share_of_program(seconds), 1.0)
        return f"an estimated {share:.0%} of the time" if share >= 0.01 else f"an estimated {format_seconds(seconds)}"

    def share_of_program(self, seconds: float) -> float:
        """How much of the whole program's time it is to spend `seconds` on each run of this body."""
        return self.budget.share(seconds * self.graph.scope.runs)

    def code_allowance(self, saving: float) -> float:
        """How many equations a rewrite may add that saves so many seconds on each run of this body."""
        return self.budget.allowance(saving * self.graph.scope.runs)
