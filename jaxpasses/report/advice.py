"""Changes that would make a program faster, and that only its author may make."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator

from jaxpasses import ir, targets
from jaxpasses.analysis import memo
from jaxpasses.analysis.graph import Graph
from jaxpasses.report import algebra, costs
from jaxpasses.report.findings import Findings

_LEAST_GAIN = 1.05

_WORDS = {
    "chain": "this product makes a matrix that is only multiplied again{where}. Bracket the other way, as in"
    " A @ (B @ v), or let jnp.linalg.multi_dot choose",
    "sum": "this product is added to a matrix that is only multiplied{where}. Multiply by each part, as in"
    " x @ W + (x @ A) @ B",
    "inverse": "this inverse is only multiplied{where}. jnp.linalg.solve(A, b) is faster and more accurate",
}


@dataclasses.dataclass(frozen=True)
class Advice:
    """A change for the user to make. `speed_up` is an estimate for the whole function; the rest is as in `Remark`."""

    message: str
    speed_up: float
    source: str
    library: str = ""


def for_findings(found: Findings) -> list[Advice]:
    """The largest gain comes first."""
    with ir.standard_settings(found.after), memo.remembering():
        advice = [*_on_placement(found), *_on_algebra(ir.flatten(found.after, differentiable=False), found.platform)]
    return sorted(advice, key=lambda one: -one.speed_up)


def _on_placement(found: Findings) -> Iterator[Advice]:
    if found.is_optimized or found.after is found.before or found._inside_derivative is None:
        return
    whole, _, _ = costs.rows(found.before, found.after, found.platform, 0)
    message = (
        "this line is in an optimized function that a transformation has opened, so nothing there is rewritten. Put"
        " optimize outside, as in optimize(jax.grad(f))"
    )
    place = ir.place(found._inside_derivative)
    yield Advice(message, whole.before.most / (whole.after.least or whole.before.most), place.source, place.library)


def _on_algebra(program: ir.Jaxpr, platform: str) -> Iterator[Advice]:
    target = targets.for_platform(platform)
    # One line serves many layers, and a derivative has the same two lines in the other order.
    groups: dict[frozenset[ir.Place], list[algebra.Chance]] = collections.defaultdict(list)
    for chance in _chances(Graph(program, differentiable=False), target):
        groups[frozenset(map(ir.place, (chance.at, chance.reader)))].append(chance)
    whole = target.timing(program).of_body
    for chances in groups.values():
        # The estimate of the whole takes a cond's fastest branch, so a saving in another can exceed it.
        saving = sum(chance.saving for chance in chances)
        speed_up = whole / (whole - saving) if saving < whole else 1.0
        first = min(chances, key=lambda chance: ir.is_backward(chance.at))
        if speed_up >= _LEAST_GAIN:
            place = ir.place(first.at)
            is_elsewhere = ir.source(first.reader) != place.source
            message = _WORDS[first.kind].format(where=f", at {ir.short_source(first.reader)}" * is_elsewhere)
            yield Advice(message, speed_up, place.source, place.library)


def _chances(graph: Graph, target: targets.Target) -> Iterator[algebra.Chance]:
    """With their savings for one run of `graph`, and places as it sees them."""
    yield from algebra.Finder(graph, target).chances()
    for eqn in graph.eqns:
        for body in ir.bodies(eqn):
            for kind, at, reader, saving in _chances(graph.enter(body), target):
                yield algebra.Chance(
                    kind, ir.seen_from(at, eqn), ir.seen_from(reader, eqn), saving * ir.trip_count(eqn)
                )
