"""The driver: it descends into every body, has the chooser pick among the offers, and puts in the new code."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis import memo
from jaxpasses.analysis.graph import Graph
from jaxpasses.context import Context
from jaxpasses.rewriting import replacing
from jaxpasses.rewriting.chooser import Chooser
from jaxpasses.rewriting.offers import Note
from jaxpasses.rewriting.rules import Rule, Site
from jaxpasses.targets import Target
from jaxpasses.targets.model import compiling, worst_case

# What each body became, by what was known of its inputs.
_Done = dict[object, dict[object, ir.Jaxpr]]


@dataclasses.dataclass
class Driver:
    """Applies rules to one program.

    Attributes:
        rivals: The rules of other passes that may want the same work.
        notes: The remarks so far. They are written once the result is known to stand.
    """

    program: ir.Jaxpr
    context: Context
    target: Target
    rivals: Sequence[Rule] = ()
    notes: list[Note] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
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

    def trial(self, rule: Rule, jaxpr: ir.Jaxpr, *, nested: bool = False) -> tuple[ir.Jaxpr, list[Note]]:
        driver = Driver(self.program, self.context, self.target)
        graph = Graph(jaxpr, differentiable=self.context.differentiable)
        result = driver._visit(graph, [rule], rule, {}) if nested else driver._apply(rule, graph).jaxpr
        return result, driver.notes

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
            entering = [rule for rule in rules if rule.goes_into(body.parent)]
            reported = len(self.notes)
            result = self._visit(graph.enter(body), entering, name, done) if entering else body.jaxpr
            self.notes[reported:] = [n._replace(at=ir.seen_from(n.at, body.parent)) for n in self.notes[reported:]]
            return result

        return ir.rewrite_nested(graph.jaxpr, visit)

    def _apply(self, rule: Rule, graph: Graph) -> Graph:
        while self._is_shown(rule, graph):
            site = Site(graph, rule, self.context, self.target, self.budget, self.losses, self.trial)
            chooser = Chooser(site, self._rivals_of(rule, graph))
            jaxpr, applied = replacing.replace(graph, chooser.choose())
            self.notes += chooser.misses
            self.notes += [note for offer in applied for note in offer.notes]
            if not applied or not rule.repeats:
                return graph.replaced_by(jaxpr)
            graph = graph.replaced_by(ir.drop_dead_code(jaxpr))
        return graph

    def _is_shown(self, rule: Rule, graph: Graph) -> bool:
        if rule.primitives is not None and ir.nodes_by_primitive(graph.jaxpr.jaxpr).keys().isdisjoint(rule.primitives):
            return False
        return not rule.nests or self.budget.allows_nesting(graph)

    def _rivals_of(self, rule: Rule, graph: Graph) -> list[Rule]:
        if not rule.yields:
            return []
        return [rival for rival in self.rivals if rival.reaches(graph) and self._is_shown(rival, graph)]
