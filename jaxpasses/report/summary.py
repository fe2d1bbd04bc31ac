"""A report on all the functions that a script compiles."""

from __future__ import annotations

import collections
import os
import shutil
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.context import Context, Remark, without_repeats
from jaxpasses.pipeline import Pipeline
from jaxpasses.report import costs, page, text
from jaxpasses.report.markup import Content, Markup, folded, tag
from jaxpasses.report.views import Report

_MOST_ROWS = 15
_MOST_UNCHANGED = 5
# Rewrites that together save less than this share of a function's time only tidy it.
_LEAST_SAVING = 0.05
# What these do without a price seldom gains. Any other pass without one is taken at its word.
_TIDYING = {"MergeConds", "PruneSwitches", "Repairs", "ShareOperands", "Simplify"}


class _Function(NamedTuple):
    name: str
    called_at: str
    is_rewritten: bool
    # The applied remarks, the largest gain first, and the estimated share of the time that all save at best.
    applied: list[Remark]
    saving: float
    report: Report | None


class Summary:
    """Prints as a table of the functions that should gain, shows as a page in a notebook, and saves as one.

    Args:
        keeps_programs: Whether to keep the jaxprs, which the page shows. They hold the arrays that they close over.
    """

    def __init__(self, *, keeps_programs: bool = True) -> None:
        self._keeps_programs = keeps_programs
        self._functions: dict[tuple[str, str, str], _Function] = {}
        self._missed: dict[str, None] = {}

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
        savings = {_with_users_line(remark, called_at): share for remark, share in context._savings.items()}
        shares = {
            one: savings.get(one, 0.0 if one.pass_name in _TIDYING else _LEAST_SAVING) for one in remarks if one.applied
        }
        saving = max(sum(shares.values()), _saving_by_estimate(report)) if after is not before else 0.0
        if after is not before and pipeline.required:  # The user's own pass may make no remark.
            saving = max(saving, _LEAST_SAVING)
        applied = sorted(shares, key=lambda remark: -shares[remark])
        kept = report if self._keeps_programs else None
        self._functions[key] = _Function(pipeline.name, called_at, after is not before, applied, saving, kept)

    def _show_measured(self, report: Report, name: str, called_at: str) -> None:
        """Let the page have a measured report in the place of an estimated one."""
        for key, function in list(self._functions.items()):
            if (function.name, function.called_at) == (name, called_at) and function.report:
                self._functions[key] = function._replace(report=report)

    @property
    def reports(self) -> list[Report]:
        """One for each function that was compiled, as `explain` would give it."""
        return [function.report for function in list(self._functions.values()) if function.report]

    def __repr__(self) -> str:
        width = shutil.get_terminal_size((120, 24)).columns
        rows = [row for function in self._gaining() for row in _rows(function)]
        lines = [*textwrap.wrap(self._headline(), width), *text.with_messages(rows[:_MOST_ROWS], width)]
        if len(rows) > _MOST_ROWS:
            lines.append(f"and {len(rows) - _MOST_ROWS:,} more")
        return "\n".join(lines + [part for note in self._notes() for part in textwrap.wrap(note, width)])

    def _repr_html_(self) -> str:
        return self._page(is_file=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page as one HTML file, which has no scripts and loads nothing."""
        page.save(path, "all functions", self._page(is_file=True))

    def _gaining(self) -> list[_Function]:
        gaining = [function for function in list(self._functions.values()) if function.saving >= _LEAST_SAVING]
        return sorted(gaining, key=lambda function: -function.saving)

    def _notes(self) -> list[str]:
        notes = []
        if tidied := [
            one.name for one in list(self._functions.values()) if one.is_rewritten and one.saving < _LEAST_SAVING
        ]:
            notes.append(f"Only tidied, with no gain to expect: {_some(tidied)}.")
        if self._missed:
            places = _some([ir.shortened(place) for place in self._missed])
            notes.append(f"Not reached: loops that ran outside any jit, at {places}. Put jax.jit around them.")
        return notes

    def _record_missed(self, event: str, duration_secs: float, **about: object) -> None:
        """A bare `lax.scan` or `while_loop` is compiled by JAX's own jit."""
        is_loop = about.get("fun_name") in ("jit(scan)", "jit(while)") and event.endswith("backend_compile_duration")
        if is_loop and (line := ir.running_line()):
            self._missed[line] = None

    def _headline(self) -> str:
        if not self._functions:
            return "jaxpasses: no function was compiled through jax.jit."
        compiled = f"{len(self._functions):,} compiled function{'s' * (len(self._functions) > 1)}"
        return f"jaxpasses expects a gain in {len(self._gaining()):,} of {compiled}."

    def _page(self, is_file: bool) -> Markup:
        """The functions that gain nothing are often many and small, so only the slowest are shown."""
        others = [function for function in list(self._functions.values()) if function.saving < _LEAST_SAVING]
        shown = self._gaining() + sorted(others, key=_seconds, reverse=True)[:_MOST_UNCHANGED]
        sections = [_section(function, is_file, is_open=function is shown[0]) for function in shown]
        left_out = len(self._functions) - len(shown)
        rest = tag("p.dim", f"Left out: {left_out:,} more that take less time and gain nothing.") if left_out else ""
        return page.styled(
            tag("p.headline", self._headline()), [tag("p", note) for note in self._notes()], sections, rest
        )


def _saving_by_estimate(report: Report) -> float:
    whole = costs.rows(report.before, report.after, report.platform, 0)[0]
    return 1 - whole.after.most / whole.before.most if whole.before.most else 0.0


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_UNCHANGED:,} more" if len(names) > _MOST_UNCHANGED else ""
    return ", ".join(names[:_MOST_UNCHANGED]) + more


def _with_users_line(remark: Remark, called_at: str) -> Remark:
    """An operation's traceback ends at the jit, which may be deep inside a library."""
    if remark.source != "unknown" and ir.shortened(remark.source) != remark.library:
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
