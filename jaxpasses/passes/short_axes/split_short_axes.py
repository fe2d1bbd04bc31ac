"""Keep each coordinate in an array of its own, through a whole region of work.

    ((a - b) ** 2).sum(-1)   ->   (a[..., 0] - b[..., 0]) ** 2 + (a[..., 1] - b[..., 1]) ** 2

XLA is slow to reduce or multiply beside a last axis of two to four. Without that axis, the work fuses and is
vectorized. The same operations run on the same elements, and only sums change their order.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import is_doubt, is_fallback
from jaxpasses.emit import doubts
from jaxpasses.passes.short_axes import rules
from jaxpasses.passes.short_axes.entries import Entries, grid_shape, long_shape
from jaxpasses.rewriting import Hazard, Miss, Offer, Pass, Proposal, Rule, Site
from jaxpasses.targets import Target
from jaxpasses.targets.gain import MIN_GAIN_OF_AN_ALTERNATIVE
from jaxpasses.targets.model.compiling import size_of
from jaxpasses.targets.prices import entries as prices

_SLOW = families.REDUCTIONS | {"dot_general", "optimization_barrier"}


@dataclasses.dataclass(frozen=True)
class SplitShortAxes(Pass):
    """Run the work on points and on small matrices one coordinate at a time.

    Attributes:
        min_gain: How many times as fast as the original a region must become. 0 takes every legal chance.
    """

    min_gain: float = MIN_GAIN_OF_AN_ALTERNATIVE
    _runs_last = True

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")

    def _rules(self, target: Target) -> Sequence[Rule]:
        return [Rule(_SLOW, _propose, self.min_gain)] if target.platform == "cpu" or not self.min_gain else []


def _propose(site: Site) -> Iterator[Proposal]:
    least = prices.LEAST_ELEMENTS if site.rule.min_gain else 1
    slow = {site.graph.order.node(eqn) for eqn in site.matches if _has_short_axis(eqn, least) and rules.has_rule(eqn)}
    for nodes in _regions(site.graph, slow, least) if slow else ():
        eqns = [site.graph.eqns[node] for node in nodes]
        at = max((site.graph.eqns[node] for node in slow.intersection(nodes)), key=site.timing.seconds)
        growth = sum(_entries_of(eqn) for eqn in eqns if eqn.primitive.name not in families.VIEWS)
        if site.rule.min_gain and growth > site.code_allowance(seconds := site.timing.total(eqns)):
            is_notable = site.share_of_program(seconds) > prices.NOTABLE_SHARE
            yield Miss("its short axes would take too much code to split", at=at) if is_notable else None
        else:
            yield _offer(nodes, at, site.graph)


def _has_short_axis(eqn: ir.Eqn, least: int) -> bool:
    shapes = map(ir.shape, filter(ir.has_static_shape, filter(ir.is_array, (*eqn.invars, *eqn.outvars))))
    return any(math.prod(grid_shape(shape)) > 1 and math.prod(long_shape(shape)) >= least for shape in shapes)


def _entries_of(eqn: ir.Eqn) -> int:
    count = max(math.prod(grid_shape(ir.shape(atom))) for atom in (*eqn.invars, *eqn.outvars))
    return count * (2 * prices.LONGEST_SHORT_AXIS if eqn.primitive.name == "dot_general" else 1)


def _regions(graph: Graph, slow: set[int], least: int) -> Iterator[list[int]]:
    """The connected work around the slow equations. No path between two of its nodes leaves it."""
    order, members, depths = graph.order, set(), list[int]()
    # A node's depth is the most equations that cannot be in a region, on any path to it.
    for node, eqn in enumerate(graph.eqns):
        depth = max((depths[earlier] for earlier in order.before[node]), default=0)
        is_member = is_doubt(eqn) or (order.pure[node] and not is_fallback(eqn) and rules.has_rule(eqn))
        is_passable = is_member or (order.pure[node] and eqn.primitive.name in families.FUSIBLE)
        depths.append(depth + (not is_passable))
        if is_member:
            members.add(node)

    left = slow & members
    while left:
        linked, pending = {min(left)}, [min(left)]
        while pending:
            node = pending.pop()
            neighbours = ((order.before[node] | order.after[node]) & members) - linked
            found = [other for other in neighbours if depths[other] == depths[node]]
            linked.update(found)
            pending += found
        left -= linked
        core = {node for node in linked if is_doubt(graph.eqns[node]) or _has_short_axis(graph.eqns[node], least)}
        yield sorted(core | order.between(core))


def _offer(nodes: Sequence[int], at: ir.Eqn, graph: Graph) -> Offer:
    eqns, outputs = [graph.eqns[node] for node in nodes], graph.order.escaping(nodes)
    inputs = ir.free_variables(eqns)

    def as_written(*args: Any) -> list[Any]:
        values = ir.Values(zip(inputs, args))
        values.replay(eqns)
        return values.read_all(outputs)

    def split(*args: Any) -> list[Any]:
        run = _Run(ir.Values(zip(inputs, args)))
        for eqn in eqns:
            with ir.located_at(eqn):
                run.step(eqn)
        results = [ir.with_weak_type(run.whole(var), ir.aval(var).weak_type) for var in outputs]
        if not run.tests:
            return results
        return doubts.unless_doubted((functools.reduce(jnp.logical_and, run.tests), results), lambda: as_written(*args))

    original, code = (ir.flatten(ir.trace_at(at, fun, inputs), differentiable=False) for fun in (as_written, split))
    return Offer(
        code,
        inputs,
        "this work, and what is around it, keeps each position of its short axes in an array of its own",
        at=at,
        replaces=nodes,
        outputs=outputs,
        price=functools.partial(prices.splitting, original, code),
        hazards=Hazard.NO_DERIVATIVE | Hazard.INDEXES,
        growth=max(size_of(code) - size_of(original), 0),
    )


class _Run:
    """The values of a region. Each is split or joined when it is first read in that form."""

    def __init__(self, whole: ir.Values) -> None:
        self._whole, self._split = whole, dict[ir.Var, Entries]()
        self.tests: list[Any] = []

    def step(self, eqn: ir.Eqn) -> None:
        if is_doubt(eqn):
            self.tests.append(self.whole(eqn.invars[0]) != 0)
            self._split.update(zip(eqn.outvars, map(self._entries, doubts.trusted_results(eqn))))
        elif rules.has_rule(eqn):
            self._split.update(zip(eqn.outvars, rules.apply(eqn, list(map(self._entries, eqn.invars)))))
        else:
            self._whole.update(zip(eqn.outvars, ir.bind(eqn, list(map(self.whole, eqn.invars)))))

    def whole(self, atom: ir.Atom) -> Any:
        if isinstance(atom, ir.Var) and atom not in self._whole:
            self._whole[atom] = self._split[atom].joined()
        return self._whole.read(atom)

    def _entries(self, atom: ir.Atom) -> Entries:
        if not isinstance(atom, ir.Var):
            return Entries.of(atom.val)
        if atom not in self._split:
            self._split[atom] = Entries.of(self._whole[atom])
        return self._split[atom]
