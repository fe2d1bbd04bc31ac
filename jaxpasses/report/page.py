"""A report as HTML. It needs no scripts, and takes its colours from the page around it."""

from __future__ import annotations

import collections
import importlib.resources
import itertools
import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.context import Context, Remark
from jaxpasses.passes import Simplify
from jaxpasses.report import costs, text
from jaxpasses.report.diff import Line, diff
from jaxpasses.report.findings import Compiled, Findings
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


def for_notebook(found: Findings) -> str:
    return _report(found, _IN_NOTEBOOK)


def for_file(found: Findings) -> str:
    head = Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    body = tag("body", _report(found, _IN_FILE), style="max-width: 75rem; margin: 1.5rem auto; padding: 0 1rem")
    title = tag("title", f"jaxpasses: {found.name}")
    return "<!doctype html>" + tag("html", tag("head", head, title), body, lang="en", style="color-scheme: light dark")


def _report(found: Findings, room: _Room) -> Markup:
    style = importlib.resources.files("jaxpasses.report").joinpath("page.css").read_text(encoding="utf-8")
    before, after = _compared(found)
    title = "The jaxpr" if before is found.before else "The jaxpr, with both sides simplified"
    return tag(
        "div.jaxpasses",
        tag("style", Markup(style)),
        tag("p.headline", tag("b", found.name), " ", text.verdict(found), " ", text.reminder(found)),
        _remarks(found.remarks),
        _costs(before, after, found.platform),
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


def _remarks(remarks: Sequence[Remark]) -> Iterator[Markup]:
    groups = collections.defaultdict(list)
    for remark in text.applied_first(remarks):
        groups[remark.pass_name].append(remark)
    for name, group in groups.items():
        first, rest = map(_remark, group[:_OPEN_REMARKS]), list(map(_remark, group[_OPEN_REMARKS:]))
        more = folded(f"{len(rest):,} more", rest, kind="fold") if rest else ""
        yield folded(_heading(name, text.tally(group)), first, more, is_open=True)


def _remark(remark: Remark) -> Markup:
    word = text.outcome(remark)
    return tag("div.remark", tag(f"span.badge.{word}", word), tag("div", str(remark.message), _place(remark.source)))


def _place(source: str) -> Markup:
    """A location with its line of source."""
    file, _, number = source.rpartition(":")
    code = linecache.getline(file, int(number)).strip() if number.isdecimal() else ""
    return tag("div.place", tag("span.dim", os.path.basename(source)), " ", code, title=f"{source}\n{code}")


def _heading(title: str, note: str) -> Content:
    return tag("b", title), " ", tag("span.dim", note)


def _costs(before: ir.Jaxpr, after: ir.Jaxpr, platform: str) -> Markup:
    whole, lines, others = costs.rows(before, after, platform, _COST_ROWS)
    scale = max(whole.before.most, whole.after.most) or 1.0
    labelled = [(tag("b", "Whole program"), whole), *((_place(row.label), row) for row in lines)]
    labelled += [(tag("span.dim", "all other lines"), others)] * bool(others.before.most or others.after.most)
    rows = [
        tag("div.cost", label, tag("div", _bar("jit", row.before, scale), _bar("optimize", row.after, scale)))
        for label, row in labelled
    ]
    key = tag(
        "p.dim",
        "Solid time is always spent, and hatched time only if the data takes that branch. This is the passes' rough"
        " model: it leaves out the copies that XLA adds, and guesses how often a while loop runs.",
    )
    return folded(_heading("Where the time goes", f"estimated for {platform}"), rows, key, is_open=True)


def _bar(side: str, span: costs.Span, scale: float) -> Markup:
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
    return folded(_heading(title, _tally(lines)), [key] * is_changed, listing, is_open=is_changed)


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
    source = tag("span.dim", os.path.basename(line.source)) if line.source not in ("", "unknown") else ""
    code = tag("span", line.text, style=f"margin-left: {min(2 * line.depth, 40)}ch")
    return tag(f"div.line.{line.kind}", tag("span.dim", _SIGNS[line.kind]), code, source)


def _steps(found: Findings, room: _Room) -> Content:
    programs = [found.before, *(step.jaxpr for step in found.steps)]
    steps = [
        _changes(step.pass_name, previous, step.jaxpr, room.step, room.advice)
        for previous, step in zip(programs, found.steps)
    ]
    return folded(_heading("After each pass", f"{len(steps)} changed the program"), steps) if steps else ""


def _xla(found: Findings, room: _Room) -> Content:
    if not (found.compiled_before and found.compiled_after):
        return tag("p.dim", "explain(f, details=True) adds the jaxpr after each pass, the HLO, and XLA's own figures.")
    if figures := text.xla_figures(found):
        rows = [tag("tr", tag("th", label), (tag("td", cell) for cell in cells)) for label, *cells in figures]
        summary: Content = tag("table", tag("tr", (tag("th", name) for name in ("", "jit", "optimize"))), rows)
        summary = summary, tag("p.dim", text.XLA_CAVEAT)
    else:
        summary = tag("p.dim", f"There is no {found.platform} here to compile for, so there is only StableHLO.")
    sides = {"jit": found.compiled_before, "optimize": found.compiled_after}
    return folded(_heading("What XLA sees", ""), summary, _modules(sides, room), is_open=True)


def _modules(sides: dict[str, Compiled], room: _Room) -> Iterator[Markup]:
    for (title, field), (side, compiled) in itertools.product(
        [("StableHLO", "stablehlo"), ("Compiled HLO", "hlo")], sides.items()
    ):
        if lines := (getattr(compiled, field) or "").splitlines():
            # A constant is printed whole, on one line.
            code = "\n".join(line if len(line) < 1000 else f"{line[:1000]}…" for line in lines[: room.hlo])
            gap = tag("div.gap", f"the rest is left out; {room.advice}") if len(lines) > room.hlo else ""
            yield folded(
                _heading(title, f"under {side}, {len(lines):,} lines"), tag("div.listing", tag("pre", code), gap)
            )
