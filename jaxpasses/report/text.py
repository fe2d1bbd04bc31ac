"""A report in plain text, and the phrases that the page shares with it."""

from __future__ import annotations

import linecache
import textwrap
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.context import Remark
from jaxpasses.report import costs, largest, profiled
from jaxpasses.report.advice import Advice
from jaxpasses.report.findings import Findings, Measurement
from jaxpasses.targets import format_seconds

XLA_CAVEAT = "XLA counts a loop's body once and a cond's costliest branch, so skipped work does not lower its figures."
UNMEASURED = "Nothing was timed. explain(f, measure=True) gives the real speed-up on these arguments."

_SLOWEST_LINES, _MEASURED_LINES = 5, 8
_LEAST_SHARE = 0.03
_FIGURES = [
    ("FLOPs", "flops", ""),
    ("bytes accessed", "bytes_accessed", "B"),
    ("scratch memory", "scratch_bytes", "B"),
    ("total memory", "total_bytes", "B"),
]


def render(found: Findings, advice: Sequence[Advice], width: int) -> str:
    rows = [(outcome(one), one.pass_name, place(one), message(one, found)) for one in applied_first(found.remarks)]
    lines = with_messages(rows, width)
    if found.after is found.before or not found.remarks:
        lines += textwrap.wrap(verdict(found), width)
    lines += textwrap.wrap(reminder(found), width)
    has_profile = bool(found.measured and found.measured.jit_profile)
    if found.after is found.before and not has_profile:
        lines += _slowest_lines(found, width)
    elif not found.measured:
        lines += textwrap.wrap(UNMEASURED, width)
    if values := largest.values(found):
        lines += ["", *textwrap.wrap(f"{largest.HEADING}:", width)]
        lines += [_cut(f"{one.side:8} {one.size:>12}  {one.type}  {place(one.place)}", width) for one in values]
    for one in advice:
        lines += ["", *textwrap.wrap(f"advice   {place(one)}", width), *_indented(advised(one), width)]
    if found.measured:
        lines += _profile(found, found.measured, advice, width) if has_profile else []
        lines += ["", *table([("", "jit", "optimize"), *measured_figures(found.measured)])]
        lines += textwrap.wrap(measured_verdict(found.measured), width)
    if found.steps:
        sizes = [(f"after {name}", f"{equation_count(jaxpr):,}") for name, jaxpr in found.steps]
        lines += ["", *table([("", "equations"), ("as written", f"{equation_count(found.before):,}"), *sizes])]
    if figures := xla_figures(found):
        lines += ["", *table([("", "jit", "optimize"), *figures]), *textwrap.wrap(XLA_CAVEAT, width)]
    return "\n".join(lines)


def message(remark: Remark, found: Findings) -> str:
    path = found.measured.paths.get(remark) if found.measured else None
    return f"{remark.message}. Measured: {path}." if path else str(remark.message)


def about_line(line: ir.Place, group: profiled.Group, found: Findings, advice: Sequence[Advice]) -> list[str]:
    """Whether a measured line is slow, and what is known of the reason."""
    notes = (
        [f"takes about {format_ratio(group.slowness)} as long as the machine needs for so much work"]
        if group.slowness
        else []
    )
    notes += [obstacle(remark) for remark in costs.obstacles(found)(line)]
    return notes + [f"advice: {one.message}" for one in advice if one.source == line.source]


def line_name(line: ir.Place) -> str:
    return place(line) if line != ir.Place() else "no line"


def _profile(found: Findings, measured: Measurement, advice: Sequence[Advice], width: int) -> list[str]:
    sides = [("jit", measured.jit_seconds)]
    if found.after is not found.before and measured.profile:
        sides.append(("optimize", measured.seconds))

    def times(group: profiled.Group) -> str:
        pairs = zip((group.jit_seconds, group.seconds), (whole for _, whole in sides))
        return "  ".join(f"{format_seconds(own) if own else '-':>9} {own / whole:4.0%}" for own, whole in pairs)

    heading = "  ".join(f"{name:>14}" for name, _ in sides)
    lines = ["", *textwrap.wrap("Where the time goes, as JAX's profiler measured it:", width), f"{heading}  line"]
    for line, group in profiled.by_line(measured, _MEASURED_LINES).items():
        words = f"{line_name(line)}  {', '.join(group.operations)}  {code_at(line.source)}"
        lines.append(_cut(f"{times(group)}  {words}".rstrip(), width))
        lines += [part for note in about_line(line, group, found, advice) for part in _indented(note, width, 6)]
    lines += ["", f"{heading}  operation"]
    return lines + [
        f"{times(group)}  {name}" for name, group in profiled.by_operation(measured, _SLOWEST_LINES).items()
    ]


def _cut(line: str, width: int) -> str:
    return line if len(line) <= width else f"{line[: width - 3]}..."


def verdict(found: Findings) -> str:
    if found.after is found.before:
        return f"No rewrite applies on {found.platform}: the program compiles as under jax.jit."
    if not found.remarks:
        return f"Rewritten for {found.platform} by {', '.join(found._changed_by) or 'a pass without remarks'}."
    return f"Rewrites for {found.platform}: {tally(found.remarks)}."


def measured_verdict(measured: Measurement) -> str:
    speed = f"Measured on these arguments: {format_ratio(measured.speed_up)} jit's speed."
    return f"{speed} The results agree." if measured.agrees else f"{speed} THE RESULTS DIFFER: {measured.difference}"


def measured_figures(measured: Measurement) -> list[tuple[str, str, str]]:
    return [
        ("time", format_seconds(measured.jit_seconds), format_seconds(measured.seconds)),
        ("compiling", format_seconds(measured.jit_compile_seconds), format_seconds(measured.compile_seconds)),
        ("memory", _scaled(measured.jit_bytes, "B"), _scaled(measured.bytes, "B")),
    ]


def format_ratio(ratio: float) -> str:
    return f"{ratio:,.0f}x" if ratio >= 20 else f"{ratio:.2f}x" if ratio < 2 else f"{ratio:.1f}x"


def advised(one: Advice) -> str:
    return f"{one.message}. Estimated gain: up to {format_ratio(one.speed_up)}."


def place(one: Remark | Advice | ir.Place) -> str:
    """The user's line, and beside it the library's."""
    own = ir.shortened(one.source)
    return own if one.library in ("", own) else f"{own} ({one.library})"


def code_at(source: str) -> str:
    file, _, number = source.rpartition(":")
    return linecache.getline(file, int(number)).strip() if number.isdecimal() else ""


def obstacle(remark: Remark) -> str:
    return f"obstacle at {ir.shortened(remark.source)}: {remark.message}"


def reminder(found: Findings) -> str:
    if found.is_optimized or found.after is found.before:
        return ""
    return "This is what optimize would do. The function itself is not optimized."


def tally(remarks: Sequence[Remark]) -> str:
    outcomes = list(map(outcome, remarks))
    return ", ".join(f"{outcomes.count(word):,} {word}" for word in sorted(set(outcomes)))


def applied_first(remarks: Sequence[Remark]) -> list[Remark]:
    return sorted(remarks, key=lambda remark: not remark.applied)


def outcome(remark: Remark) -> str:
    return "applied" if remark.applied else "missed"


def equation_count(jaxpr: ir.Jaxpr) -> int:
    return sum(map(ir.code_size, ir.flatten(jaxpr, differentiable=False).eqns))


def xla_figures(found: Findings) -> list[tuple[str, str, str]]:
    """Rows of a label, jit's figure and ours, for the figures that XLA gave."""
    rows = []
    for label, field, unit in _FIGURES:
        plain, ours = (getattr(side, field, None) for side in (found.compiled_before, found.compiled_after))
        if plain is not None and ours is not None:
            rows.append((label, _scaled(plain, unit), _scaled(ours, unit)))
    return rows


def _scaled(value: float, unit: str) -> str:
    prefixes = ["", "k", "M", "G", "T", "P"]
    while value >= 999.5 and len(prefixes) > 1:
        value, prefixes = value / 1000, prefixes[1:]
    return f"{value:.3g} {prefixes[0]}{unit}".strip()


def with_messages(rows: Sequence[Sequence[str]], width: int) -> list[str]:
    """A table whose last column holds messages. Unless all rows fit, each message goes beneath its row."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if all(len(line) <= width for line in lines):
        return lines
    lines = []
    for *cells, message in rows:
        lines += textwrap.wrap("  ".join(map(str.ljust, cells, widths)), width) + _indented(message, width)
    return lines


def _slowest_lines(found: Findings, width: int) -> list[str]:
    whole, rows, _ = costs.rows(found.before, found.before, found.platform, _SLOWEST_LINES)
    obstacles, lines = costs.obstacles(found), []
    for row in rows:
        if (share := row.before.most / whole.before.most) >= _LEAST_SHARE:
            line = f"{share:4.0%}  {place(row.place)}  {code_at(row.place.source)}".rstrip()
            lines.append(_cut(line, width))
            lines += [part for remark in obstacles(row.place) for part in _indented(obstacle(remark), width, 6)]
    heading = f"Where the time goes, of an estimated {format_seconds(whole.before.most)}:"
    return ["", *textwrap.wrap(heading, width), *lines] if lines else []


def _indented(words: str, width: int, indent: int = 4) -> list[str]:
    return textwrap.wrap(words, width, initial_indent=" " * indent, subsequent_indent=" " * indent)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows))
    return ["  ".join([label.ljust(first), *map(str.rjust, cells, others)]) for label, *cells in rows]
