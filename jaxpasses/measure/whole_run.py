"""At the end of a script, race the functions that took its time against jit, and say what the run gained."""

from __future__ import annotations

import dataclasses
import shutil
import sys
import textwrap
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxpasses import ir
from jaxpasses.analysis import effects
from jaxpasses.context import Context
from jaxpasses.measure import measuring
from jaxpasses.measure.calls import Calls, Stopwatch
from jaxpasses.report import Measurement, text
from jaxpasses.report.summary import Summary
from jaxpasses.report.tracing import report_on
from jaxpasses.rewriting.wording import named
from jaxpasses.targets import format_seconds

_MOST_FUNCTIONS, _MOST_PATHS = 8, 3
# A function matters if it takes this share of the time of all of them.
_LEAST_SHARE = 0.02


class _Result(NamedTuple):
    calls: Calls
    measured: Measurement | None
    obstacle: str = ""

    @property
    def gain(self) -> float:
        """The seconds by which jit would have taken longer, to compile and to run."""
        if self.measured is None:
            return 0.0
        running = self.calls.seconds * (self.measured.speed_up - 1)
        return running + self.measured.jit_compile_seconds - self.measured.compile_seconds


def measure_run(stopwatch: Stopwatch, summary: Summary) -> str:
    seconds, compiling = time.perf_counter() - stopwatch.start - stopwatch.own_seconds, stopwatch.compiling
    stopwatch.stop()
    everything = sorted(stopwatch.calls, key=_time, reverse=True)
    least = _LEAST_SHARE * sum(map(_time, everything))
    chosen, results = [calls for calls in everything[:_MOST_FUNCTIONS] if _time(calls) >= least], []
    for number, calls in enumerate(chosen, 1):
        _show_progress(f"jaxpasses: measuring {calls.name} ({number} of {len(chosen)})")
        results.append(_measure(calls, summary))
    _show_progress("")

    width = shutil.get_terminal_size((120, 24)).columns
    lines = text.table([_HEADING, *map(_row, results)]) if results else []
    notes = [note for result in results for note in _notes(result)]
    if others := everything[len(chosen) :]:
        notes.append(
            f"{len(others):,} more took {format_seconds(sum(map(_time, others)))} together, and were not raced."
        )
    lines += [part for note in notes for part in textwrap.wrap(note, width, subsequent_indent="    ")]
    return "\n".join([*lines, _verdict(results, seconds, compiling, sum(calls.seconds for calls in everything))])


def _time(calls: Calls) -> float:
    return calls.seconds + calls.compiling


def _measure(calls: Calls, summary: Summary) -> _Result:
    if calls.traced is None:
        return _Result(calls, None, "it runs through pmap")
    try:
        report, compiler = report_on(calls.traced, calls.name, Context().platform, calls.sample)
        if effect := effects.first_visible(report.before):
            return _Result(calls, None, f"that would repeat the effect of {named(effect)}")
        measured = measuring.measure(report, compiler(), calls.sample, jax.tree.structure(calls.traced.out_info))
    except Exception as error:  # The script has ended, and the other functions can still be measured.
        return _Result(calls, None, f"{type(error).__name__}: {error}".splitlines()[0])
    summary._show_measured(dataclasses.replace(report, measured=measured, steps=[]), calls.name, calls.called_at)
    return _Result(calls, measured)


_HEADING = "function", "calls", "running", "compiling", "jit's compiling", "speed-up", "results"


def _row(result: _Result) -> list[str]:
    calls, measured = result.calls, result.measured
    cells = [f"{calls.name} at {ir.shortened(calls.called_at)}", f"{calls.count:,}", format_seconds(calls.seconds)]
    if measured is None:
        return [*cells, format_seconds(calls.compiling), "-", "-", "-"]
    compiling = map(format_seconds, (measured.compile_seconds, measured.jit_compile_seconds))
    return [*cells, *compiling, text.format_ratio(measured.speed_up), "agree" if measured.agrees else "DIFFER"]


def _notes(result: _Result) -> list[str]:
    name, measured = result.calls.name, result.measured
    if measured is None:
        return [f"{name} was not raced: {result.obstacle}."]
    notes = [] if measured.agrees else [f"{name}: {measured.difference}"]
    paths = (f"{name}, {one.pass_name} at {text.place(one)}: {path}." for one, path in measured.paths.items())
    return notes + list(dict.fromkeys(paths))[:_MOST_PATHS]


def _verdict(results: Sequence[_Result], seconds: float, compiling: float, running: float) -> str:
    gain, python = sum(result.gain for result in results), max(seconds - compiling - running, 0.0)
    change = f"{'gained' if gain >= 0 else 'lost'} about {abs(gain):.1f} s against jit"
    speed_up = text.format_ratio(max(seconds + gain, 0.0) / seconds)
    parts = f"{compiling:.1f} s compiling, {running:.1f} s running, {python:.1f} s in Python"
    return f"The run {change} ({speed_up}). It took {seconds:.1f} s: {parts}."


def _show_progress(words: str) -> None:
    if sys.__stderr__ and sys.__stderr__.isatty():
        print(f"\r\033[K{words}", end="", file=sys.__stderr__, flush=True)
