"""Read only the part of a cache that the mask leaves visible.

    softmax(where(mask, q @ k.T, -inf)) @ v   ->   the same on k[a : a + n] and v[a : a + n]

`a` and the choice among a few static lengths `n` come from the mask at run time. Legal when the other
positions weigh exactly zero. That is checked at run time too, on each row's largest score, and otherwise
the original runs. A NaN in the part that is not read no longer spreads, so `strict` turns this off.

Where a branch waits for the host, a decoding loop is split into one loop for each length instead.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Container, Sequence

from jaxpasses import ir
from jaxpasses.analysis import effects, families
from jaxpasses.analysis.demand.restriction import Restriction, restrict
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import ATTENTION_WINDOW, SHORTER_LENGTH, SPLIT_LOOP
from jaxpasses.context import Context
from jaxpasses.passes.attention.decoding import Decoding
from jaxpasses.passes.attention.softmax import Attention, match_attention
from jaxpasses.passes.attention.split_loop import SplitLoop
from jaxpasses.passes.attention.windowed import Windowed
from jaxpasses.rewriting import Hazard, Miss, Note, Offer, Pass, Proposal, Rule, Site
from jaxpasses.rewriting.wording import memory_note, named
from jaxpasses.targets import Target
from jaxpasses.targets.model import hoisting
from jaxpasses.targets.prices import attention as prices


@dataclasses.dataclass(frozen=True)
class WindowAttention(Pass):
    """Switch between a few static lengths of the cache, on a bound computed from the mask.

    Attributes:
        windows: The lengths. By default there are up to five, and a cost model decides where they pay.
    """

    windows: Sequence[int] | None = None
    _runs_per_device = True
    _is_rival = True

    def __post_init__(self) -> None:
        if self.windows is not None:
            object.__setattr__(self, "windows", self._sorted_lengths("windows"))

    def _rules(self, target: Target) -> Sequence[Rule]:
        avoids, is_priced = [ATTENTION_WINDOW, SHORTER_LENGTH, SPLIT_LOOP], self.windows is None
        switch = Rule.for_each({"exp"}, self._switch, min_gain=prices.MIN_GAIN * is_priced, avoids=avoids)
        split = Rule.for_each(ir.LOOPS, self._split, min_gain=prices.MIN_GAIN_TO_SPLIT * is_priced, avoids=avoids)
        return [split, switch] if target.waits_for_host else [switch]

    def _rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> tuple[ir.Jaxpr, list[Note]]:
        # In newer releases of JAX a softmax is a call with a derivative rule, which must be kept if it may be needed.
        keeps_rules = context.differentiable and "custom_jvp_call" in ir.primitives_within(jaxpr)
        if not keeps_rules or not all(map(effects.is_pure, jaxpr.eqns)):
            return super()._rewrite(jaxpr, context)
        flat = ir.flatten(jaxpr, differentiable=False)
        fast, notes = super()._rewrite(flat, dataclasses.replace(context, differentiable=False))
        return jaxpr if fast is flat else ir.differentiated_as(jaxpr, ir.drop_dead_code(fast)), notes

    def _match(self, exp: ir.Eqn, graph: Graph, fixed: set[int]) -> Windowed | None:
        attention = match_attention(exp, graph)
        if attention is None or not fixed.isdisjoint(attention.nodes):
            return None
        windowed = Windowed(attention, _restrict_operands(attention, graph, fixed))
        may_gain = prices.has_few_queries(exp.outvars[0], windowed.eqns) and _masks_vary(attention, graph)
        return windowed if may_gain or self.windows is not None else None

    def _switch(self, exp: ir.Eqn, site: Site) -> Proposal:
        if (windowed := self._match(exp, site.graph, site.fixed)) is None:
            return None
        attention, operands, eqns = windowed.attention, windowed.operands, windowed.eqns
        price = functools.partial(prices.windowing, operands, eqns, windowed.outputs)
        if self.windows is not None:
            windows = [window for window in self.windows if window < attention.length]
        else:
            windows = prices.windows(attention.length, eqns, site.code_allowance(price(site.target).saving))
        if not windows:
            return None
        if obstacle := attention.obstacle:
            reason = f"reads all {attention.length} positions: {named(obstacle.eqn)} {obstacle.reason}"
            return Miss(reason) if site.pays(price(site.target)) else None

        return Offer.replaying(
            functools.partial(windowed.switch, windows),
            windowed.inputs(),
            _describe(attention, operands, windows),
            replaces=attention.nodes,
            outputs=windowed.outputs,
            price=price,
            hazards=Hazard.DROPS_NAN | Hazard.INDEXES | Hazard.BRANCHES,
            growth=len(windows) * len(eqns),
        )

    def _split(self, eqn: ir.Eqn, site: Site) -> Proposal:
        loop = ir.Loop(eqn)
        if "exp" not in ir.nodes_by_primitive(loop.body.jaxpr):
            return None
        body = site.graph.enter(ir.bodies(eqn)[-1])
        exps = [exp for exp in body.eqns if exp.primitive.name == "exp" and not site.rule.leaves_alone(exp)]
        fixed = hoisting.done_once(body)
        matches = [self._match(exp, body, fixed) for exp in exps]
        decoding = Decoding.of(loop, site.graph, body, [one for one in matches if one and not one.attention.obstacle])
        if decoding is None:
            return None
        length = decoding.attentions[0].attention.length
        work = prices.DecodingWork(
            loop,
            length,
            [one.eqns for one in decoding.attentions],
            decoding.to_masks,
            [carry.old for carry in decoding.held_back],
            decoding.follows_counters,
        )
        saving = prices.time_to_read(work, site.target) * loop.estimated_trips
        split = prices.split(work, self.windows, site.code_allowance(saving) / ir.code_size(eqn), site.target)
        if not split.windows:
            return None
        lengths = ", ".join(map(str, split.windows))
        # A while loop may run so long that nothing else counts.
        share = site.share_of_program(saving) if loop.is_scan else saving / site.timing.seconds(eqn)
        return Offer.replaying(
            SplitLoop(decoding, split).build,
            decoding.counted.inputs if decoding.counted else eqn.invars,
            f"reads only {lengths} of {length} positions while the mask allows, in a loop for each, with no branch"
            + memory_note(sum(map(ir.nbytes, work.held_back)), "the carries that a trip may have to keep"),
            price=functools.partial(prices.splitting, work, split),
            hazards=Hazard.DROPS_NAN | Hazard.INDEXES | Hazard.NO_DERIVATIVE,
            growth=0 if share >= prices.LEAST_SHARE_TO_SPLIT else 2 * ir.code_size(eqn),
        )


def _restrict_operands(attention: Attention, graph: Graph, fixed: Container[int]) -> Restriction:
    """Cut the window out as early as possible: before any view, and before work that nothing else uses."""
    inside = set(attention.nodes)
    wanted = []
    for node, label in attention.labels.items():
        for atom, labels in zip(graph.eqns[node].invars, graph.axes[graph.eqns[node]].operands):
            if label in labels and isinstance(atom, ir.Var) and graph.order.node_of.get(atom) not in inside:
                wanted.append((atom, (labels.index(label),)))

    def may_repeat(node: int, is_private: bool) -> bool:
        name = graph.eqns[node].primitive.name
        # Before `pvary` a value is the same on all devices, and a part cut at a per-device position is not.
        if node in inside or not graph.order.pure[node] or name == "pvary":
            return False
        if name in families.VIEWS or name in families.CHEAP_ELEMENTWISE:
            return True
        return is_private and node not in fixed and (name in families.ELEMENTWISE or name == "dot_general")

    return restrict(graph, wanted, [attention.length], readers=inside, may_repeat=may_repeat)


def _masks_vary(attention: Attention, graph: Graph) -> bool:
    """A constant mask hides the same on every call."""
    return any(mask.operand not in graph.constants for mask in attention.hiding.masks)


def _describe(attention: Attention, operands: Restriction, windows: Sequence[int]) -> str:
    lengths = ", ".join(map(str, windows))
    copied = sum(ir.nbytes(var) for var, _ in operands.taken) * max(windows) / attention.length
    memory = memory_note(copied, "a copy of the window")
    return f"reads only {lengths} of {attention.length} positions when the mask allows{memory}"
