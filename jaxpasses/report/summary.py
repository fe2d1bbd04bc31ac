"""A report on all the functions that a script compiles."""

from __future__ import annotations

import collections
import os
import shutil
import textwrap
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.context import Context, Remark, without_repeats
from jaxpasses.pipeline import Pipeline
from jaxpasses.report import costs, page, text
from jaxpasses.report.markup import Content, Markup, folded, tag
from jaxpasses.report.views import Report

_MOST_ROWS = 15
_MOST_UNCHANGED = 5


class _Function(NamedTuple):
    name: str
    called_at: str
    is_rewritten: bool
    applied: list[Remark]
    report: Report | None


class Summary:
    """Prints as a table of the rewritten functions, shows as a page in a notebook, and saves as one.

    Args:
        keeps_programs: Whether to keep the jaxprs, which the page shows. They hold the arrays that they close over.
    """

    def __init__(self, *, keeps_programs: bool = True) -> None:
        self._keeps_programs = keeps_programs
        self._functions: dict[tuple[str, str, str], _Function] = {}

    def _record(self, pipeline: Pipeline, before: ir.Jaxpr, after: ir.Jaxpr, context: Context) -> None:
        """A function that is compiled again has its last program that was rewritten."""
        # Where a library calls jit, every function is defined at one line of that library.
        called_at = ir.running_line() or pipeline.origin
        key = pipeline.name, pipeline.origin, called_at
        if after is before and key in self._functions and self._functions[key].is_rewritten:
            return
        remarks = [_with_users_line(remark, called_at) for remark in without_repeats(context.remarks)]
        held_up = {_with_users_line(remark, called_at): eqns for remark, eqns in context._held_up.items()}
        report = Report(remarks, before, after, context.platform, name=pipeline.name, _held_up=held_up)
        applied = [remark for remark in remarks if remark.applied]
        kept = report if self._keeps_programs else None
        self._functions[key] = _Function(pipeline.name, called_at, after is not before, applied, kept)

    @property
    def reports(self) -> list[Report]:
        """One for each function that was compiled, as `explain` would give it."""
        return [function.report for function in list(self._functions.values()) if function.report]

    def __repr__(self) -> str:
        width = shutil.get_terminal_size((120, 24)).columns
        rows = [row for function in self._rewritten() for row in _rows(function)]
        lines = [*textwrap.wrap(self._headline(), width), *text.with_messages(rows[:_MOST_ROWS], width)]
        return "\n".join(lines + [f"and {len(rows) - _MOST_ROWS:,} more"] * (len(rows) > _MOST_ROWS))

    def _repr_html_(self) -> str:
        return self._page(is_file=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as one HTML file, which has no scripts and loads nothing."""
        page.save(path, "all functions", self._page(is_file=True))

    def _rewritten(self) -> list[_Function]:
        return [function for function in list(self._functions.values()) if function.is_rewritten]

    def _headline(self) -> str:
        if not self._functions:
            return "jaxpasses: no function was compiled through jax.jit."
        compiled = f"{len(self._functions):,} compiled function{'s' * (len(self._functions) > 1)}"
        return f"jaxpasses rewrote {len(self._rewritten()):,} of {compiled}."

    def _page(self, is_file: bool) -> Markup:
        """The functions that were left alone are often many and small, so only the slowest are shown."""
        unchanged = [function for function in list(self._functions.values()) if not function.is_rewritten]
        shown = self._rewritten() + sorted(unchanged, key=_seconds, reverse=True)[:_MOST_UNCHANGED]
        sections = [_section(function, is_file, is_open=function is shown[0]) for function in shown]
        left_out = len(self._functions) - len(shown)
        rest = tag("p.dim", f"Left out: {left_out:,} more that took less time and had no rewrite.") if left_out else ""
        return page.styled(tag("p.headline", self._headline()), sections, rest)


def _with_users_line(remark: Remark, called_at: str) -> Remark:
    """An operation's traceback ends at the jit, which may be deep inside a library."""
    if ir.shortened(remark.source) != remark.library:
        return remark
    return Remark(remark.pass_name, remark.applied, remark.message, called_at, remark.library)


def _rows(function: _Function) -> list[tuple[str, str, str, str]]:
    """One for each pass: the function, the pass, and the place and the message of its first remark."""
    by_pass = collections.defaultdict(list)
    for remark in function.applied:
        by_pass[remark.pass_name].append(remark)
    rows = []
    for name, (first, *others) in by_pass.items():
        more = f" (and {len(others):,} more)" if others else ""
        rows.append((function.name, name, text.place(first), f"{first.message}{more}"))
    return rows or [(function.name, "", ir.shortened(function.called_at), "rewritten by a pass that makes no remarks")]


def _seconds(function: _Function) -> float:
    report = function.report
    return costs.rows(report.before, report.before, report.platform, 0)[0].before.most if report else 0.0


def _section(function: _Function, is_file: bool, is_open: bool) -> Content:
    report = function.report
    if report is None:
        return ""
    how = ", ".join(dict.fromkeys(remark.pass_name for remark in function.applied)) or "rewritten"
    note = f"called at {ir.shortened(function.called_at)}: {how if function.is_rewritten else 'no rewrite'}"
    content = page.sections(report, report.advice, is_file=is_file)
    return folded(page.heading(function.name, note), content, is_open=is_open)
