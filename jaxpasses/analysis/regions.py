"""Plan one branch for several choices: which equations go inside it, and for which cases."""

from __future__ import annotations

import collections
import dataclasses
import functools
import heapq
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.choices import Choice
from jaxpasses.analysis.cost import Machine
from jaxpasses.analysis.dependence import DependenceGraph

_CHEAP = families.FUSIBLE | families.REDUCTIONS | {"dynamic_update_slice"}


@dataclasses.dataclass(frozen=True)
class Region:
    """Choices on one predicate, with the work that only they use and the work between them.

    Attributes:
        cases: For each node inside, the values of the predicate for which it runs.
        held_back: Nodes that only some cases read, but that have effects or other users.
    """

    graph: DependenceGraph
    choices: Sequence[Choice]
    cases: dict[int, frozenset[int]]
    held_back: Sequence[int]

    @property
    def case_count(self) -> int:
        return len(self.choices[0].arms)

    @functools.cached_property
    def nodes(self) -> list[int]:
        return sorted(self.cases)

    @functools.cached_property
    def skippable(self) -> list[int]:
        """The nodes that some case does not run."""
        return [node for node in self.nodes if len(self.cases[node]) < self.case_count]

    @functools.cached_property
    def shared(self) -> list[int]:
        """The nodes that every case runs and that are not choices."""
        own = {choice.node for choice in self.choices}.union(self.skippable)
        return [node for node in self.nodes if node not in own]

    def eqns(self, case: int | None = None) -> list[ir.Eqn]:
        return [self.graph.eqns[node] for node in self.nodes if case is None or case in self.cases[node]]

    def savings(self, machine: Machine) -> list[float]:
        """For each case, the time of the work that it skips."""
        runs = [(self.cases[node], node) for node in self.skippable]
        runs += [(frozenset({c.arms.index(1)}), c.node) for c in self.choices if c.kind == "gate"]
        times = [(cases, machine.seconds(self.graph.eqns[node])) for cases, node in runs]
        return [sum(time for cases, time in times if k not in cases) for k in range(self.case_count)]

    @functools.cached_property
    def residuals(self) -> list[ir.Var]:
        """Skippable values that a later region reads, in just the cases that compute them."""
        skippable = set(self.skippable)
        return [var for var in self.graph.escaping(self.nodes) if self.graph.producer[var] in skippable]

    def unfused_inputs(self) -> list[ir.Var]:
        """The inputs that XLA would have fused into their users, and that a branch forces into memory."""
        inputs = ir.free_variables(self.eqns())
        return [var for var in inputs if _is_fused(var, self.graph) and not expansion(var, self.graph)]


@dataclasses.dataclass(frozen=True)
class Plan:
    """Regions that stand or fall together, latest first, because some read the residuals of others."""

    regions: Sequence[Region]

    @property
    def choices(self) -> list[Choice]:
        return [choice for region in reversed(self.regions) for choice in region.choices]

    @property
    def nodes(self) -> list[int]:
        return [node for region in self.regions for node in region.nodes]

    @property
    def skippable(self) -> list[int]:
        return sorted(node for region in self.regions for node in region.skippable)

    def savings(self, machine: Machine) -> list[float]:
        return [sum(times) for times in zip(*(region.savings(machine) for region in self.regions))]

    def productive_choices(self, machine: Machine) -> list[Choice]:
        """The choices whose arms hold more work than it takes to write their results."""
        graph = self.regions[0].graph
        path: dict[int, float] = {}

        def time_to(node: int) -> float:
            upstream = max((path.get(other, 0.0) for other in graph.before[node]), default=0.0)
            return upstream + machine.seconds(graph.eqns[node])

        for node in self.skippable:
            path[node] = time_to(node)
        return [c for c in self.choices if c.kind == "cond" or time_to(c.node) > 2 * machine.traffic(c.eqn.outvars)]


def plan_regions(graph: DependenceGraph, choices: Sequence[Choice], fixed: set[int], max_copies: int) -> list[Plan]:
    """Cover `choices` with as few regions as their dependences allow, latest first.

    Args:
        fixed: Nodes that must stay where they are.
        max_copies: How many equations a region may repeat in its further branches.
    """
    if not choices:
        return []
    planner = _Planner(graph, fixed, max_copies)
    whole = planner.whole(sorted(choices, key=lambda choice: choice.node))
    regions = planner.split(whole)
    if any(region.residuals for region in regions):
        return [Plan(regions)]
    return [Plan([region]) for region in regions]


def independent_regions(graph: DependenceGraph, choices: Sequence[Choice], fixed: set[int]) -> list[Region]:
    """Cover `choices` with regions in which none depends on another and no work is repeated, latest first."""
    if not choices:
        return []
    members = {choice.node: choice for choice in choices}
    depth: dict[int, int] = {}
    stages: dict[int, list[Choice]] = collections.defaultdict(list)
    for node in sorted(graph.between(members).union(members)):
        depth[node] = max((depth.get(other, 0) for other in graph.before[node]), default=0) + (node in members)
        if node in members:
            stages[depth[node]].append(members[node])
    return [_Planner(graph, fixed, 0).whole(stage) for _, stage in sorted(stages.items(), reverse=True)]


@dataclasses.dataclass
class _Planner:
    graph: DependenceGraph
    fixed: set[int]
    max_copies: int

    def _is_copyable(self, node: int) -> bool:
        return self.graph.pure[node] and node not in self.fixed and self.graph.eqns[node].primitive.name in _CHEAP

    def split(self, whole: Region) -> list[Region]:
        """Start a new stage wherever something between the choices cannot go inside a branch."""
        graph, shared = self.graph, set(whole.shared)
        budget = self.max_copies // (whole.case_count - 1)
        copies: collections.Counter[int] = collections.Counter()
        stage: dict[int, int] = {}
        for node in whole.nodes:
            stage[node] = max((stage.get(other, 0) for other in graph.before[node]), default=0)
            if node in shared:
                copies[stage[node]] += 1
                stage[node] += not self._is_copyable(node) or copies[stage[node]] > budget
        for node in reversed(whole.skippable):
            stage[node] = min(stage[user] for user in graph.after[node])

        stages: dict[int, set[int]] = collections.defaultdict(set)
        for node in stage.keys() - shared:
            stages[stage[node]].add(node)
        choices: dict[int, list[Choice]] = collections.defaultdict(list)
        for choice in whole.choices:
            choices[stage[choice.node]].append(choice)
        regions, held = [], set(whole.held_back)
        for k, nodes in sorted(stages.items(), reverse=True):
            inside = nodes | graph.between(choice.node for choice in choices[k])
            held_back = sorted({other for node in inside for other in graph.before[node]} & held, reverse=True)
            regions.append(Region(graph, choices[k], {node: whole.cases[node] for node in inside}, held_back))
        return regions

    def whole(self, choices: Sequence[Choice]) -> Region:
        """Walk back from the choices for as long as every user of a node is inside, and some case is not."""
        graph = self.graph
        members = {choice.node: choice for choice in choices}
        inside = graph.between(members).union(members)
        everywhere = frozenset(range(len(choices[0].arms)))
        wanted: dict[int, frozenset[int]] = collections.defaultdict(frozenset)
        readers: collections.Counter[ir.Var] = collections.Counter()
        cases: dict[int, frozenset[int]] = {}
        held_back = []
        budget = self.max_copies

        for source in graph.producers(choice.selector for choice in choices):
            wanted[source] = everywhere  # it is read before any case is chosen
        queued = set(inside)
        queue = sorted(-node for node in inside)
        while queue:
            node = -heapq.heappop(queue)
            eqn, mine = graph.eqns[node], wanted[node]
            private = all(var not in graph.results and readers[var] == len(graph.users[var]) for var in eqn.outvars)
            copies = (len(mine) - 1) * ir.code_size(eqn) if len(mine) > 1 else 0
            if node in members or not mine or mine == everywhere or node in self.fixed or copies > budget:
                mine = everywhere
            elif not (private and graph.pure[node]):
                held_back.append(node)
                mine = everywhere
            else:
                budget -= copies
            if mine == everywhere and node not in inside:
                continue
            cases[node] = mine
            for var, reading in _reads(eqn, members.get(node), mine).items():
                readers[var] += 1
                for source in graph.producers([var]):
                    wanted[source] |= reading
                    if source not in queued:
                        queued.add(source)
                        heapq.heappush(queue, -source)
        return Region(graph, choices, cases, held_back)


def _reads(eqn: ir.Eqn, choice: Choice | None, cases: frozenset[int]) -> dict[ir.Var, frozenset[int]]:
    """The cases in which an equation reads each of its operands."""
    reads = dict.fromkeys(ir.variables(eqn.invars), cases)
    if choice is None:
        return reads
    needed: dict[ir.Var, frozenset[int]] = collections.defaultdict(frozenset)
    for case, atoms in enumerate(choice.needs):
        for var in ir.variables(atoms):
            needed[var] |= {case}
    return reads | needed


def _is_fused(var: ir.Var, graph: DependenceGraph) -> bool:
    eqn = graph.definition(var)
    # XLA drops a `copy`, which is how a NumPy constant enters a trace.
    return eqn is not None and eqn.primitive.name in families.FUSIBLE - {"copy"} and var not in graph.results


def expansion(var: ir.Var, graph: DependenceGraph, depth: int = 4) -> list[int]:
    """The few cheap nodes that make `var` out of constants or much smaller values, if there are such.

    A branch repeats them, since passing `var` in would write it to memory.
    """
    eqn = graph.definition(var)
    if eqn is None or not depth or not graph.pure[graph.producer[var]]:
        return []
    name = eqn.primitive.name
    if name not in families.CHEAP_ELEMENTWISE and name not in families.VIEWS:
        return []
    nodes = [graph.producer[var]]
    for operand in eqn.invars:
        earlier = expansion(operand, graph, depth - 1) if isinstance(operand, ir.Var) else []
        is_number = isinstance(operand, ir.Literal) and not ir.shape(operand)
        if not earlier and not is_number and 2 * ir.size(operand) > ir.size(var):
            return []
        nodes += earlier
    return nodes
