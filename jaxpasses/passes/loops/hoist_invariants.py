"""Take out of a loop the repeated work that XLA leaves in it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.passes.loops.draws_ahead import draw_ahead
from jaxpasses.passes.loops.repeated_rows import read_once, write_once
from jaxpasses.passes.loops.summed_cotangents import sum_first
from jaxpasses.rewriting import Miss, Note, Offer, Pass, Proposal, Rule, Site
from jaxpasses.rewriting.wording import memory_note, named
from jaxpasses.targets import Gain, Target
from jaxpasses.targets.prices import loops


@dataclasses.dataclass(frozen=True)
class HoistInvariants(Pass):
    """Do once the invariant work of an inner scan over stacked layers, that of a backward pass, and small draws.

    Attributes:
        min_gain: The repeated work must take this many times what keeping its results does.
    """

    min_gain: float = 2.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")

    def _rules(self, target: Target) -> Sequence[Rule]:
        return [
            Rule.for_each({"scan"}, write_once, min_gain=self.min_gain),
            Rule.for_each({"scan"}, read_once, min_gain=self.min_gain),
            Rule.for_each(ir.LOOPS, _out_of_inner_scans, min_gain=self.min_gain),
            Rule.for_each({"scan"}, sum_first, min_gain=self.min_gain),
            Rule.for_each({"scan"}, draw_ahead, min_gain=self.min_gain),
        ]


class _Layers(NamedTuple):
    """The work in an inner scan that is the same on every trip of the outer loop, and the values that it gives."""

    scan: ir.Loop
    eqns: list[ir.Eqn]
    values: list[ir.Var]

    def price(self, outer: ir.Loop, target: Target) -> Gain:
        return loops.hoisting(target.timing(self.scan.body).total(self.eqns), self.values, outer, self.scan, target)


def _out_of_inner_scans(eqn: ir.Eqn, site: Site) -> Proposal:
    loop, outer = ir.Loop(eqn), ir.bodies(eqn)[-1]
    if "scan" not in ir.nodes_by_primitive(loop.body.jaxpr) or loop.lanes or loop.estimated_trips < 2:
        return None
    body = site.graph.enter(outer)
    before = [body.eqns[node] for node in sorted(body.order.loop_invariant([*outer.fixed, *loop.body.constvars]))]
    fixed = {*outer.fixed, *loop.body.constvars, *(var for one in before for var in one.outvars)}
    scans = [one for one in body.eqns if one.primitive.name == "scan" and fixed.isdisjoint(one.outvars)]
    found = [layers for scan in scans if (layers := _invariant_layers(ir.Loop(scan), fixed, body))]
    chosen = [layers for layers in found if site.pays(layers.price(loop, site.target))]
    if not chosen:
        gain = found[0].price(loop, site.target) if found else None
        return Miss(gain.shortfall(), at=found[0].eqns[-1]) if gain and gain.is_notable else None
    notes = []
    for layers in chosen:
        slowest = max(layers.eqns, key=site.target.timing(layers.scan.body).seconds)
        memory = memory_note(layers.scan.length * sum(map(ir.nbytes, layers.values)), "the results of all layers")
        notes.append(Note(slowest, f"{named(slowest)} runs once for each layer, before the outer loop{memory}"))
    return Offer(functools.partial(_hoisted, loop, before, chosen), eqn.invars, notes=notes)


def _invariant_layers(scan: ir.Loop, fixed: set[ir.Var], around: Graph) -> _Layers | None:
    (body,) = ir.bodies(scan.eqn)
    if not isinstance(scan.length, int) or not all(map(ir.is_unsharded, (*scan.eqn.invars, *scan.eqn.outvars))):
        return None
    graph, operands = around.enter(body), scan.eqn.invars
    same = [var for i, var in body.readers.items() if isinstance(operands[i], ir.Literal) or operands[i] in fixed]
    nodes = graph.order.loop_invariant([*same, *scan.body.constvars])
    layered = graph.order.descendants(node for var in scan.slices for node in graph.order.readers[var])
    nodes = graph.order.ancestors(node for node in nodes & layered if loops.is_worth_hoisting(graph.eqns[node]))
    values = graph.order.escaping(nodes & layered)
    return _Layers(scan, [graph.eqns[node] for node in sorted(nodes)], values) if values else None


def _hoisted(loop: ir.Loop, before: Sequence[ir.Eqn], chosen: Sequence[_Layers], *operands: Any) -> list[Any]:
    test_constants, constants, start, stacked = loop.split(operands)
    fixed = ir.Values({**ir.constants(loop.body), **dict(zip(loop.body.invars, constants))})
    fixed.replay(before)
    stacks = {layers.scan.eqn: (layers, _for_each_layer(layers, fixed)) for layers in chosen}

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        def with_stacks(eqn: ir.Eqn) -> list[Any] | None:
            return _reading_stacks(*stacks[eqn], values.read_all(eqn.invars)) if eqn in stacks else None

        values = ir.Values.entering(loop.body, [*constants, *carry, *slices])
        values.replay(loop.body.eqns, with_stacks)
        return values.read_all(one.new for one in loop.carries), values.read_all(loop.rows)

    def test(carry: list[Any]) -> Any:
        assert loop.test is not None
        return ir.evaluate(loop.test, [*test_constants, *carry])[0]

    carry, rows = loop.rebuild(step, start, stacked, test)
    return [*carry, *rows]


def _for_each_layer(layers: _Layers, fixed: ir.Values) -> list[Any]:
    scan, needed = layers.scan, set(ir.free_variables(layers.eqns))
    given = {var: fixed.read(atom) for var, atom in zip(scan.body.invars, scan.eqn.invars) if var in needed}
    sliced = [var for var in scan.slices if var in given]

    def one_layer(slices: list[Any]) -> list[Any]:
        values = ir.Values({**ir.constants(scan.body), **given, **dict(zip(sliced, slices))})
        values.replay(layers.eqns)
        return values.read_all(layers.values)

    return list(lax.map(one_layer, [given[var] for var in sliced]))


def _reading_stacks(layers: _Layers, stacks: list[Any], operands: Sequence[Any]) -> list[Any]:
    scan = layers.scan
    _, constants, start, stacked = scan.split(operands)

    def step(carry: list[Any], slices: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        values, ready = (
            ir.Values.entering(scan.body, [*constants, *carry, *slices[0]]),
            dict(zip(layers.values, slices[1])),
        )
        for eqn in scan.body.eqns:
            values.replay([eqn])
            values.update({var: ready[var] for var in eqn.outvars if var in ready})
        return values.read_all(one.new for one in scan.carries), values.read_all(scan.rows)

    carry, rows = scan.rebuild(step, start, (stacked, stacks))
    return [*carry, *rows]
