"""Where a program's estimated time goes, by line of the user's source."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import NamedTuple

from jaxpasses import ir, targets
from jaxpasses.analysis.marks import FLAGGED_LANES


class Span(NamedTuple):
    """Seconds for each call: if every cond takes its cheapest branch, and if it takes its dearest."""

    least: float = 0.0
    most: float = 0.0


class Row(NamedTuple):
    label: str
    before: Span
    after: Span


def rows(before: ir.Jaxpr, after: ir.Jaxpr, platform: str, most_lines: int) -> tuple[Row, list[Row], Row]:
    """The whole program, its dearest source lines, and all its other lines together."""
    sides = [ir.flatten(jaxpr, differentiable=False) for jaxpr in (before, after)]

    def grouped(group_of: Callable[[str], str]) -> dict[str, Row]:
        old, new = (_spans(side, targets.for_platform(platform), group_of, "unknown", False) for side in sides)
        return {label: Row(label, old.get(label, Span()), new.get(label, Span())) for label in old | new}

    def dearest(row: Row) -> float:
        return max(row.before.most, row.after.most)

    whole = grouped(lambda _: "").get("", Row("", Span(), Span()))
    lines = sorted(grouped(str).values(), key=dearest, reverse=True)[:most_lines]
    shown = {row.label: row for row in lines if dearest(row) > dearest(whole) / 200}
    others = grouped(lambda source: source if source in shown else "").get("", Row("", Span(), Span()))
    return whole, list(shown.values()), others


def _spans(
    jaxpr: ir.Jaxpr, target: targets.Target, group_of: Callable[[str], str], caller: str, is_chunk: bool
) -> dict[str, Span]:
    spans: dict[str, Span] = collections.defaultdict(Span)

    def add(group: str, least: float, most: float) -> None:
        spans[group] = Span(spans[group].least + least, spans[group].most + most)

    for eqn in jaxpr.eqns:
        source = caller if (own := ir.source(eqn)) == "unknown" else own
        in_chunk = is_chunk or FLAGGED_LANES.is_on(eqn)
        inner = [_spans(body.jaxpr, target, group_of, source, in_chunk) for body in ir.bodies(eqn)]
        seconds = target.overhead(eqn) if inner else target.timing(jaxpr).seconds(eqn)
        # A loop over flagged lanes may find none, and is not taken where running all lanes would be faster.
        fewest, trips = (0, 1) if in_chunk and eqn.primitive.name == "while" else [ir.trip_count(eqn)] * 2
        add(group_of(source), seconds * fewest, seconds * trips)
        for group in dict.fromkeys(group for body in inner for group in body):
            least, most = zip(*(body.get(group, Span()) for body in inner))
            if eqn.primitive.name == "cond":
                add(group, min(least), max(most))
            else:
                add(group, sum(least) * fewest, sum(most) * trips)
    return spans
