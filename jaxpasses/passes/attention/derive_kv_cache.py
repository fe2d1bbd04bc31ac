"""Give a cache to a loop that runs a causal model on its whole buffer for every token.

    loop(tokens: tokens.at[i].set(sample(model(tokens)[i - 1])))   ->   loop(tokens, caches: model on position i - 1)

Legal if each trip changes the buffer only past what earlier trips have read, reads the model's result at the next
position only, and all work along that axis is position-wise or causal with operands that no trip changes. Earlier
positions then keep their values. So what a causal operation reads becomes a carry, which one full pass fills.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis import effects
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import DERIVED_CACHE
from jaxpasses.passes.attention import indices
from jaxpasses.passes.attention.cached_loop import CachedLoop
from jaxpasses.passes.attention.causality import Causality, Fact, Obstacle
from jaxpasses.passes.attention.indices import Access
from jaxpasses.passes.attention.stepping import Stepping
from jaxpasses.rewriting import Hazard, Miss, Offer, Pass, Proposal, Rule, Site
from jaxpasses.rewriting.wording import memory_note, named, plural
from jaxpasses.targets import Target
from jaxpasses.targets.prices import positions as prices


@dataclasses.dataclass(frozen=True)
class DeriveKVCache(Pass):
    """Turn sampling without a cache into cached decoding.

    Attributes:
        min_gain: The work that is skipped must take this many times what filling the caches does.
    """

    min_gain: float = 2.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")

    def _rules(self, target: Target) -> Sequence[Rule]:
        options = {"min_gain": self.min_gain, "avoids": [DERIVED_CACHE], "weighs_own_growth": True}
        return [Rule.for_each(ir.LOOPS, _propose, **options)]


def _propose(eqn: ir.Eqn, site: Site) -> Proposal:
    loop = ir.Loop(eqn)
    if (
        loop.lanes
        or loop.length == 0
        or ir.primitives_within(loop.body).isdisjoint({"dot_general", "conv_general_dilated"})
    ):
        return None
    graph = site.graph.enter(ir.bodies(eqn)[-1])
    if not all(ir.has_static_shape(atom) and ir.is_unsharded(atom) for atom in eqn.invars if ir.is_array(atom)):
        return None

    def is_counted(access: Access) -> bool:
        return indices.step_of(access.position, loop, graph, site.graph) not in (None, 0)

    writes = {
        carry: own[0] for carry in loop.carries if (own := list(filter(is_counted, indices.write_of(carry, graph))))
    }
    if not writes:
        return None
    # Any other carry that is written, such as a list of scores, only changes on every trip.
    length = max(ir.shape(carry.old)[write.axis] for carry, write in writes.items())
    writes = {carry: write for carry, write in writes.items() if ir.shape(carry.old)[write.axis] == length}
    reads = [
        read
        for step in graph.eqns
        if step.primitive.name in ("dynamic_slice", "gather")
        for read in indices.single_positions(step, graph)
        if is_counted(read) and ir.shape(step.invars[0])[read.axis] == length
    ]
    if not reads:
        return None
    facts = Causality(graph, length, _given(loop, writes, reads, graph))
    reads = [read for read in reads if facts[read.eqn.invars[0]].is_dear]
    if not reads:
        return None

    dear = [step for step in graph.eqns if any(facts[var].is_dear for var in step.outvars)]
    price = functools.partial(prices.caching, loop, dear, length)
    found = _cached_loop(loop, facts, writes, reads, site)
    if isinstance(found, Obstacle):
        reason = f"each trip computes all {length} positions and reads one, but {named(found.eqn)} {found.reason}"
        return Miss(reason, at=found.eqn) if price(site.target).pays(site.rule.min_gain) else None
    cached = found.plan.all_cached()
    remark = f"each trip computes one of {length} positions, from {plural(len(cached), 'new cache')}"
    hazards = Hazard.DROPS_NAN | Hazard.INDEXES | Hazard.BRANCHES
    remark += memory_note(sum(map(ir.nbytes, cached)), "the caches")
    # The model is compiled twice more: to fill the caches, and for one position.
    return Offer(found.build, eqn.invars, remark, price=price, hazards=hazards, growth=2 * sum(map(ir.code_size, dear)))


def _given(loop: ir.Loop, writes: dict[ir.Carry, Access], reads: Sequence[Access], graph: Graph) -> dict[ir.Var, Fact]:
    """The buffers count before and after their writes. Whatever else a trip is given or reads out may change."""
    changing, fixed = Fact(unsteady=Obstacle(loop.eqn, "changes what the model reads")), indices.invariants(loop, graph)
    given = {var: changing for var in (*loop.body.invars, *(read.eqn.outvars[0] for read in reads)) if var not in fixed}
    for carry, write in writes.items():
        given |= dict.fromkeys(ir.variables([carry.old, carry.new, write.eqn.outvars[0]]), Fact({write.axis: 0}))
    return given


def _cached_loop(
    loop: ir.Loop, facts: Causality, writes: dict[ir.Carry, Access], reads: Sequence[Access], site: Site
) -> CachedLoop | Obstacle:
    graph, order = facts.graph, facts.graph.order
    for read in reads:
        (result, *_), fact = read.eqn.invars, facts[read.eqn.invars[0]]
        if fact.broken or facts.aligned_axis(result) != read.axis:
            return fact.broken or Obstacle(read.eqn, "reads a value that looks ahead")
        if indices.step_of(read.position, loop, graph, site.graph) != 1 or indices.distance(
            read.position, reads[0].position
        ):
            return Obstacle(read.eqn, "does not read the next position on each trip")
    if not site.graph.order.pure[site.graph.order.node(loop.eqn)]:
        effect = next((step for node, step in enumerate(graph.eqns) if not order.pure[node]), loop.eqn)
        return Obstacle(effect, "has an effect")

    # A trip that fails its tests still runs to its end, on values that the original would not have had.
    dear = order.descendants(
        node for node, step in enumerate(graph.eqns) if any(facts[x].is_dear for x in step.outvars)
    )
    if inner := next((graph.eqns[node] for node in sorted(dear) if effects.may_hang(graph.eqns[node])), None):
        return Obstacle(inner, "might never end on a stale cache")
    readers = {order.node(read.eqn) for read in reads}
    before = order.ancestors(order.producers(atom for read in reads for atom in read.eqn.invars))
    if again := readers & before:
        return Obstacle(graph.eqns[min(again)], "feeds a second pass of the model")
    used = {var for node in before for var in ir.variables(graph.eqns[node].invars)}
    buffers = []
    for carry, write in writes.items():
        for var in used.intersection(ir.variables([carry.old, carry.new, write.eqn.outvars[0]])):
            ahead = indices.distance(write.position, reads[0].position)
            is_source = var is not carry.old or any(user is not write.eqn for user in graph.users(var))
            is_early = ahead is not None and ahead < (var is carry.old)
            if is_source and (is_early or indices.step_of(write.position, loop, graph, site.graph) != 1):
                return Obstacle(write.eqn, "writes to a position that was read before")
            if is_source:
                buffers.append((var, write.axis))
    if whole := _read_whole(facts, readers):
        return Obstacle(whole, "needs all of them")
    plan = Stepping(facts, [(var, read.axis) for read in reads for var in ir.variables(read.eqn.invars[:1])])
    return plan.obstacle or CachedLoop(
        loop, plan, sorted(buffers, key=lambda pair: order.node_of.get(pair[0], -1)), reads
    )


def _read_whole(facts: Causality, readers: set[int]) -> ir.Eqn | None:
    """The last equation that gives dear work to something other than the reads."""
    graph = facts.graph
    needed = set(ir.variables(graph.jaxpr.outvars))
    for node, eqn in reversed(list(enumerate(graph.eqns))):
        if not needed.isdisjoint(eqn.outvars):
            reads = eqn.invars[1:] if node in readers else eqn.invars
            if any(facts[atom].is_dear for atom in (*reads, *needed.intersection(eqn.outvars))):
                return eqn
            needed.update(ir.variables(reads))
    return None
