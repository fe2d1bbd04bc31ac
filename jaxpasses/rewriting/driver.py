"""The driver: it descends into every body, decides on each proposed rewrite, and puts in the new code."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jaxpasses import ir, targets
from jaxpasses.analysis import memo
from jaxpasses.analysis.graph import Graph
from jaxpasses.context import Context
from jaxpasses.rewriting import guards, replacing
from jaxpasses.rewriting.offers import Hazard, Miss, Note, Offer
from jaxpasses.rewriting.rules import Rule, Site
from jaxpasses.targets import Gain
from jaxpasses.targets.model import compiling, worst_case

# What each body became, by what was known of its inputs.
_Done = dict[object, dict[object, ir.Jaxpr]]


@dataclasses.dataclass
class Driver:
    """Applies rules to one program.

    Attributes:
        notes: The remarks so far. They are written once the result is known to stand.
    """

    program: ir.Jaxpr
    context: Context
    notes: list[Note] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.target = targets.for_platform(self.context.platform)
        self.budget = compiling.Budget(self.program, self.target)
        self.losses = memo.shared(worst_case.Losses)

    def run(self, rules: Sequence[Rule], name: object) -> ir.Jaxpr:
        """Apply each rule to the program, then to the bodies of what results, and so on down.

        Args:
            name: The same for two runs only if their rules are. A body that they left alone is not shown again.
        """
        context = self.context
        graph = Graph(self.program, differentiable=context.differentiable, in_callers_loop=context._in_callers_loop)
        return self._visit(graph, rules, name, {})

    def trial(self, rule: Rule, jaxpr: ir.Jaxpr) -> tuple[ir.Jaxpr, list[Note]]:
        driver = Driver(self.program, self.context)
        graph = driver._apply(rule, Graph(jaxpr, differentiable=self.context.differentiable))
        return graph.jaxpr, driver.notes

    def _visit(self, graph: Graph, rules: Sequence[Rule], name: object, done: _Done) -> ir.Jaxpr:
        """A body with several callers is rewritten once and stays shared, unless they know different things of it."""
        jaxpr, within = graph.jaxpr, ir.primitives_within(graph.jaxpr)
        if not any(rule.primitives is None or not within.isdisjoint(rule.primitives) for rule in rules):
            return jaxpr
        # What was known of its inputs whenever it was left alone, or None if nothing was asked.
        idle = memo.recall(jaxpr, (Driver, name, graph.scope), list[object])
        if idle and (None in idle or graph.known_inputs in idle):
            return jaxpr
        earlier = done.setdefault((jaxpr.jaxpr, *map(id, jaxpr.consts), graph.scope), {})
        if earlier and (found := earlier.get(None) or earlier.get(graph.known_inputs)):
            return found

        graphs = [graph]
        is_inside_first = any(rule.inside_first for rule in rules)
        if is_inside_first:
            graphs.append(graph.replaced_by(self._descend(graph, rules, name, done)))
        for rule in rules:
            graphs.append(self._apply(rule, graphs[-1]))
        result = graphs[-1].jaxpr if is_inside_first else self._descend(graphs[-1], rules, name, done)

        if any(one.has_read_outer_values for one in graphs):
            return result
        known = graph.known_inputs if any(one.has_looked_outside for one in graphs) else None
        if result is jaxpr:
            idle.append(known)
        else:
            earlier[known] = result
        return result

    def _descend(self, graph: Graph, rules: Sequence[Rule], name: object, done: _Done) -> ir.Jaxpr:
        def visit(body: ir.Body) -> ir.Jaxpr:
            entering = [rule for rule in rules if _enters(rule, body.parent)]
            reported = len(self.notes)
            result = self._visit(graph.enter(body), entering, name, done) if entering else body.jaxpr
            self.notes[reported:] = [n._replace(at=ir.seen_from(n.at, body.parent)) for n in self.notes[reported:]]
            return result

        return ir.rewrite_nested(graph.jaxpr, visit)

    def _apply(self, rule: Rule, graph: Graph) -> Graph:
        while self._is_shown(rule, graph):
            site = Site(graph, rule, self.context, self.target, self.budget, self.losses, self.trial)
            jaxpr, applied = replacing.replace(graph, self._choose(site))
            for rewrite in applied:
                self.notes += [Note(_at(rewrite), rewrite.remark)] if rewrite.remark else []
                self.notes += rewrite.notes
            if not applied or not rule.repeats:
                return graph.replaced_by(jaxpr)
            graph = graph.replaced_by(ir.drop_dead_code(jaxpr))
        return graph

    def _is_shown(self, rule: Rule, graph: Graph) -> bool:
        if rule.primitives is not None and ir.nodes_by_primitive(graph.jaxpr.jaxpr).keys().isdisjoint(rule.primitives):
            return False
        return not rule.nests or self.budget.allows_nesting(graph)

    def _choose(self, site: Site) -> list[Offer]:
        """The proposals that overlap no earlier one, pay, and keep the contract."""
        chosen = []
        for proposal in site.rule.propose(site) if site.matches else ():
            if isinstance(proposal, Offer):
                nodes = replacing.all_nodes(proposal, site.graph)
                if not site.claimed.isdisjoint(nodes):
                    continue
                if Hazard.NESTS in proposal.hazards and not self.budget.allows_nesting(site.graph):
                    continue
                gain = proposal.price(self.target) if proposal.price else None
                refusal = self._refusal(proposal, gain, site)
                if refusal is None:
                    site.claim(nodes)
                    self.losses.share += site.share_lost(gain) if gain and site.rule.min_gain else 0.0
                    chosen.append(proposal)
                    continue
                proposal = dataclasses.replace(refusal, holds_up=[site.graph.eqns[node] for node in nodes])
            if proposal is not None and proposal.reason:
                self.notes.append(Note(_at(proposal), proposal.reason, applied=False, holds_up=proposal.holds_up))
        return chosen

    def _refusal(self, rewrite: Offer, gain: Gain | None, site: Site) -> Miss | None:
        """Why not to apply a rewrite. The reason is empty if it is too small a matter for a remark."""
        if rewrite.price and gain and not gain.pays(site.rule.min_gain):
            is_notable = gain.is_notable or rewrite.price(targets.for_platform("cpu")).is_notable
            return Miss(gain.shortfall() if is_notable else "", at=rewrite.at)
        if reason := site.need_for_nans(rewrite):
            return Miss(reason, at=rewrite.at)
        if reason := guards.objection(rewrite.hazards, _at(rewrite), self.context):
            return Miss(reason, at=rewrite.at)
        if gain and not site.pays(gain):
            share = self.losses.share + site.share_lost(gain)
            reason = f"with this rewrite the program would take {share:.1%} longer on data that lets it skip nothing"
            return Miss(reason, at=rewrite.at)
        if gain and rewrite.growth and site.rule.min_gain and rewrite.growth > site.code_allowance(gain.saving):
            return Miss("too small a share of the program's time to repay compiling it again", at=rewrite.at)
        return None


def _at(proposal: Offer | Miss) -> ir.Eqn:
    assert proposal.at is not None, "a rule that sees a whole body must say where"
    return proposal.at


def _enters(rule: Rule, eqn: ir.Eqn) -> bool:
    return rule.enters(eqn) and not rule.leaves_alone(eqn)
