"""A report as HTML. It needs no scripts, and takes its colours from the page around it."""

from __future__ import annotations

import collections
import importlib.resources
import itertools
import os
import pathlib
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.context import Context, Remark
from jaxpasses.passes import Simplify
from jaxpasses.report import costs, largest, profiled, text
from jaxpasses.report.advice import Advice
from jaxpasses.report.diff import Line, diff
from jaxpasses.report.findings import Compiled, Findings, Measurement
from jaxpasses.report.markup import Content, Markup, folded, tag
from jaxpasses.targets import format_seconds

_OPEN_REMARKS = 5
_COST_ROWS = 10
_CONTEXT = 3
_OPEN_CHANGES = 40
_SIGNS = {"same": " ", "added": "+", "removed": "-", "moved": ">"}


class _Room(NamedTuple):
    """The most lines that each kind of listing may hold. A notebook stores all that it shows."""

    jaxpr: int
    step: int
    hlo: int
    advice: str


_IN_NOTEBOOK = _Room(1500, 300, 1000, "report.save(path) has more")
_IN_FILE = _Room(sys.maxsize, 3000, sys.maxsize, "report.steps has the whole jaxprs")


def for_notebook(found: Findings, advice: Sequence[Advice]) -> Markup:
    return styled(sections(found, advice, is_file=False))


def for_file(found: Findings, advice: Sequence[Advice]) -> Markup:
    return styled(sections(found, advice, is_file=True))


def styled(*content: Content) -> Markup:
    style = importlib.resources.files("jaxpasses.report").joinpath("page.css").read_text(encoding="utf-8")
    return tag("div.jaxpasses", tag("style", Markup(style)), content)


def save(path: str | os.PathLike[str], name: str, content: Markup) -> None:
    head = Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    body = tag("body", content, style="max-width: 75rem; margin: 1.5rem auto; padding: 0 1rem")
    title = tag("title", f"jaxpasses: {name}")
    html = "<!doctype html>" + tag("html", tag("head", head, title), body, lang="en", style="color-scheme: light dark")
    pathlib.Path(path).expanduser().write_text(html, encoding="utf-8", errors="backslashreplace")


def sections(found: Findings, advice: Sequence[Advice], *, is_file: bool) -> Content:
    room = _IN_FILE if is_file else _IN_NOTEBOOK
    before, after = _compared(found)
    has_profile = bool(found.measured and found.measured.jit_profile)
    title = "The jaxpr" if before is found.before else "The jaxpr, with both sides simplified"
    return (
        tag("p.headline", tag("b", found.name), " ", text.verdict(found), " ", text.reminder(found)),
        _measured(found.measured) if found.measured else "",
        _remarks(found),
        _advice(advice),
        _profile(found, found.measured, advice) if has_profile and found.measured else _costs(before, after, found),
        _largest(found),
        _changes(title, before, after, room.jaxpr, room.advice),
        _steps(found, room),
        _xla(found, room),
    )


def _compared(found: Findings) -> tuple[ir.Jaxpr, ir.Jaxpr]:
    """XLA does what `Simplify` does, so beside a real rewrite that is only noise."""
    if found.after is found.before or not any(remark.applied for remark in found.remarks):
        return found.before, found.after
    context = Context(found.platform, differentiable=False)
    return Simplify()(found.before, context), Simplify()(found.after, context)


def _measured(measured: Measurement) -> Markup:
    verdict = tag("p" if measured.agrees else "p.removed", text.measured_verdict(measured))
    title = heading("Measured", f"{text.format_ratio(measured.speed_up)} jit's speed")
    return folded(title, _beside_jit(text.measured_figures(measured)), verdict, is_open=True)


def _beside_jit(figures: Sequence[tuple[str, str, str]]) -> Markup:
    rows = [tag("tr", tag("th", label), (tag("td", cell) for cell in cells)) for label, *cells in figures]
    return tag("table", tag("tr", (tag("th", name) for name in ("", "jit", "optimize"))), rows)


def _largest(found: Findings) -> Content:
    rows = [
        tag("tr", tag("th", one.side), tag("td", one.size), tag("td", one.type), tag("td", _place(one.place)))
        for one in largest.values(found)
    ]
    return folded(heading("Memory", largest.HEADING.lower()), tag("table", rows), is_open=True) if rows else ""


def _advice(advice: Sequence[Advice]) -> Content:
    rows = [
        tag("div.remark", tag("span.badge.moved", "advice"), tag("div", text.advised(a), _place(a))) for a in advice
    ]
    return folded(heading("Advice", "changes that are yours to make"), rows, is_open=True) if rows else ""


def _remarks(found: Findings) -> Iterator[Markup]:
    groups = collections.defaultdict(list)
    for remark in text.applied_first(found.remarks):
        groups[remark.pass_name].append(remark)
    for name, group in groups.items():
        shown = [_remark(remark, found) for remark in group]
        first, rest = shown[:_OPEN_REMARKS], shown[_OPEN_REMARKS:]
        more = folded(f"{len(rest):,} more", rest, kind="fold") if rest else ""
        yield folded(heading(name, text.tally(group)), first, more, is_open=True)


def _remark(remark: Remark, found: Findings) -> Markup:
    word = text.outcome(remark)
    return tag("div.remark", tag(f"span.badge.{word}", word), tag("div", text.message(remark, found), _place(remark)))


def _place(one: Remark | Advice | ir.Place) -> Markup:
    """A location with its line of source."""
    code, own = text.code_at(one.source), ir.shortened(one.source)
    library = f" ({one.library})" if one.library not in ("", own) else ""
    title = "\n".join(filter(None, (one.source, code, one.library)))
    return tag("div.place", tag("span.dim", own, library), " ", code, title=title)


def heading(title: str, note: str) -> Content:
    return tag("b", title), " ", tag("span.dim", note)


def _profile(found: Findings, measured: Measurement, advice: Sequence[Advice]) -> Content:
    scale = max(measured.jit_seconds, measured.seconds)
    sides = ["jit", "optimize"] if found.after is not found.before and measured.profile else ["jit"]

    def row(words: Content, *seconds: float) -> Markup:
        bars = (_bar(side, costs.TimeRange(own, own), scale) for side, own in zip(sides, seconds))
        return tag("div.cost", tag("div", words), tag("div", bars))

    lines = [row(tag("b", "Whole program"), measured.jit_seconds, measured.seconds)]
    for line, group in profiled.by_line(measured, _COST_ROWS).items():
        notes = (tag("div.obstacle", note) for note in text.about_line(line, group, found, advice))
        where = _place(line) if line != ir.Place() else ""
        lines.append(row((tag("div", ", ".join(group.operations)), where, notes), group.jit_seconds, group.seconds))
    groups = profiled.by_operation(measured, _COST_ROWS)
    operations = [row(name, group.jit_seconds, group.seconds) for name, group in groups.items()]
    key = tag("p.dim", "A kernel that XLA has fused from several lines is shared among them by estimate.")
    return (
        folded(heading("Where the time goes", "measured, by line"), lines, key, is_open=True),
        folded(heading("Where the time goes", "measured, by operation"), operations, is_open=True),
    )


def _costs(before: ir.Jaxpr, after: ir.Jaxpr, found: Findings) -> Markup:
    whole, lines, others = costs.rows(before, after, found.platform, _COST_ROWS)
    obstacles = costs.obstacles(found)

    def label(place: ir.Place) -> Markup:
        return tag("div", _place(place), (tag("div.obstacle", text.obstacle(remark)) for remark in obstacles(place)))

    scale = max(whole.before.most, whole.after.most) or 1.0
    labelled = [(tag("b", "Whole program"), whole), *((label(row.place), row) for row in lines)]
    labelled += [(tag("span.dim", "all other lines"), others)] * bool(others.before.most or others.after.most)
    rows = [
        tag("div.cost", words, tag("div", _bar("jit", row.before, scale), _bar("optimize", row.after, scale)))
        for words, row in labelled
    ]
    key = tag(
        "p.dim",
        "Solid time is always spent, and hatched time only if the data takes that branch. This is the passes' rough"
        " model: it leaves out the copies that XLA adds, and guesses how often a while loop runs.",
        "" if found.measured else f" {text.UNMEASURED}",
    )
    return folded(heading("Where the time goes", f"estimated for {found.platform}"), rows, key, is_open=True)


def _bar(side: str, span: costs.TimeRange, scale: float) -> Markup:
    least, most = (format_seconds(seconds) if seconds else "0" for seconds in span)
    parts = [("always", span.least), ("sometimes", span.most - span.least)]
    track = tag("span.track", (tag(f"i.{kind}", style=f"width: {seconds / scale:.2%}") for kind, seconds in parts))
    return tag(
        f"div.bar.{side}", tag("span.dim", side), track, tag("span", most if least == most else f"{least} to {most}")
    )


def _changes(title: str, before: ir.Jaxpr, after: ir.Jaxpr, most_lines: int, advice: str) -> Markup:
    lines = diff(before, after)
    key = tag("p", (tag(f"span.key.{kind}", f"{_SIGNS[kind]} {kind}") for kind in ("removed", "added", "moved")))
    listing = tag("div.listing", _runs(lines, most_lines, advice))
    is_changed = any(line.kind != "same" for line in lines)
    return folded(heading(title, _tally(lines)), [key] if is_changed else [], listing, is_open=is_changed)


def _tally(lines: Sequence[Line]) -> str:
    counts = collections.Counter[str](line.kind for line in lines if line.is_equation)
    words = {"removed": "removed", "added": "added", "moved": "moved", "same": "unchanged"}
    return (
        ", ".join(f"{counts[kind]:,} {word}" for kind, word in words.items() if counts[kind]) or f"{len(lines)} lines"
    )


def _runs(lines: Sequence[Line], most_lines: int, advice: str) -> Iterator[Content]:
    """Long runs show their ends, and fold their middle. The folds are left empty if the listing would not fit."""
    fits, shown = len(lines) <= most_lines, 0
    for is_same, group in itertools.groupby(lines, lambda line: line.kind == "same"):
        if shown > most_lines:
            yield tag("div.gap", f"the rest is left out; {advice}")
            return
        run, end = list(group), _CONTEXT if is_same else _OPEN_CHANGES // 2
        middle = run[end:-end] if len(run) > 3 * end else []
        shown += len(run) - len(middle)
        if not middle:
            yield map(_line, run)
            continue
        note = _tally(middle)
        gap = folded(note, map(_line, middle), kind="fold") if fits else tag("div.gap", f"{note}; {advice}")
        yield map(_line, run[:end]), gap, map(_line, run[-end:])


def _line(line: Line) -> Markup:
    source = tag("span.dim", ir.shortened(line.source)) if line.source not in ("", "unknown") else ""
    code = tag("span", line.text, style=f"margin-left: {min(2 * line.depth, 40)}ch")
    return tag(f"div.line.{line.kind}", tag("span.dim", _SIGNS[line.kind]), code, source)


def _steps(found: Findings, room: _Room) -> Content:
    programs = [found.before, *(step.jaxpr for step in found.steps)]
    steps = [
        _changes(step.pass_name, previous, step.jaxpr, room.step, room.advice)
        for previous, step in zip(programs, found.steps)
    ]
    return folded(heading("After each pass", f"{len(steps)} changed the program"), steps) if steps else ""


def _xla(found: Findings, room: _Room) -> Content:
    if not (found.compiled_before and found.compiled_after):
        return tag("p.dim", "explain(f, details=True) adds the jaxpr after each pass, the HLO, and XLA's own figures.")
    if figures := text.xla_figures(found):
        summary: Content = _beside_jit(figures), tag("p.dim", text.XLA_CAVEAT)
    else:
        summary = tag("p.dim", f"There is no {found.platform} here to compile for, so there is only StableHLO.")
    sides = {"jit": found.compiled_before, "optimize": found.compiled_after}
    return folded(heading("What XLA sees", ""), summary, _modules(sides, room), is_open=True)


def _modules(sides: dict[str, Compiled], room: _Room) -> Iterator[Markup]:
    for (title, field), (side, compiled) in itertools.product(
        [("StableHLO", "stablehlo"), ("Compiled HLO", "hlo")], sides.items()
    ):
        if lines := (getattr(compiled, field) or "").splitlines():
            # A constant is printed whole, on one line.
            code = "\n".join(line if len(line) < 1000 else f"{line[:1000]}…" for line in lines[: room.hlo])
            gap = tag("div.gap", f"the rest is left out; {room.advice}") if len(lines) > room.hlo else ""
            yield folded(
                heading(title, f"under {side}, {len(lines):,} lines"), tag("div.listing", tag("pre", code), gap)
            )
