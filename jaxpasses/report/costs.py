"""Where a program's estimated time goes, by line of the user's source."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxpasses import ir, targets
from jaxpasses.analysis.marks import FLAGGED_LANES
from jaxpasses.context import Remark
from jaxpasses.report.findings import Findings

_NOWHERE = ir.Place()


class TimeRange(NamedTuple):
    """Seconds for each call: if every cond takes its fastest branch, and if it takes its slowest."""

    least: float = 0.0
    most: float = 0.0


class Row(NamedTuple):
    place: ir.Place
    before: TimeRange = TimeRange()
    after: TimeRange = TimeRange()


def rows(before: ir.Jaxpr, after: ir.Jaxpr, platform: str, most_lines: int) -> tuple[Row, list[Row], Row]:
    """The whole program, its slowest source lines, and all its other lines together."""
    sides = [ir.flatten(jaxpr, differentiable=False) for jaxpr in (before, after)]
    place_of = {eqn: ir.place(eqn) for side in sides for eqn in ir.walk(side)}

    def grouped(group_of: Callable[[ir.Place], ir.Place]) -> dict[ir.Place, Row]:
        old, new = (_Tally(targets.for_platform(platform), place_of, group_of).spans(side) for side in sides)
        return {place: Row(place, old.get(place, TimeRange()), new.get(place, TimeRange())) for place in old | new}

    def longest(row: Row) -> float:
        return max(row.before.most, row.after.most)

    whole = grouped(lambda _: _NOWHERE).get(_NOWHERE, Row(_NOWHERE))
    lines = sorted(grouped(lambda place: place).values(), key=longest, reverse=True)[:most_lines]
    shown = {row.place: row for row in lines if row.place != _NOWHERE and longest(row) > longest(whole) / 200}
    others = grouped(lambda place: place if place in shown else _NOWHERE).get(_NOWHERE, Row(_NOWHERE))
    return whole, list(shown.values()), others


def obstacles(found: Findings) -> Callable[[ir.Place], list[Remark]]:
    """For a line, the missed rewrites that would have saved some of its work."""
    places = {remark: _places_within(found._held_up.get(remark, ())) for remark in found.remarks}

    def at(line: ir.Place) -> list[Remark]:
        forms = {line, ir.Place("", line.innermost)}
        return [remark for remark, held in places.items() if not forms.isdisjoint(held)]

    return at


def _places_within(eqns: Sequence[ir.Eqn]) -> set[ir.Place]:
    inner = (one for eqn in eqns for body in ir.bodies(eqn) for one in ir.walk(body.jaxpr))
    return set(map(ir.place, (*eqns, *inner)))


class _Tally(NamedTuple):
    target: targets.Target
    place_of: dict[ir.Eqn, ir.Place]
    group_of: Callable[[ir.Place], ir.Place]

    def spans(self, jaxpr: ir.Jaxpr, caller: ir.Place = _NOWHERE, is_chunk: bool = False) -> dict[ir.Place, TimeRange]:
        spans: dict[ir.Place, TimeRange] = collections.defaultdict(TimeRange)

        def add(group: ir.Place, least: float, most: float) -> None:
            spans[group] = TimeRange(spans[group].least + least, spans[group].most + most)

        for eqn in jaxpr.eqns:
            place = self.place_of.get(eqn, _NOWHERE).called_from(caller)
            in_chunk = is_chunk or FLAGGED_LANES.is_on(eqn)
            inner = [self.spans(body.jaxpr, place, in_chunk) for body in ir.bodies(eqn)]
            seconds = self.target.overhead(eqn) if inner else self.target.timing(jaxpr).seconds(eqn)
            # A loop over flagged lanes may find none, and is not taken where running all lanes would be faster.
            fewest, trips = (0, 1) if in_chunk and eqn.primitive.name == "while" else [ir.trip_count(eqn)] * 2
            add(self.group_of(place), seconds * fewest, seconds * trips)
            for group in dict.fromkeys(group for body in inner for group in body):
                least, most = zip(*(body.get(group, TimeRange()) for body in inner))
                if eqn.primitive.name == "cond":
                    add(group, min(least), max(most))
                else:
                    add(group, sum(least) * fewest, sum(most) * trips)
        return spans
