"""A report in plain text, and the phrases that the page shares with it."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.context import Remark
from jaxpasses.report.findings import Findings

XLA_CAVEAT = "XLA counts a loop's body once and a cond's costliest branch, so skipped work does not lower its figures."

_FIGURES = [
    ("FLOPs", "flops", ""),
    ("bytes accessed", "bytes_accessed", "B"),
    ("scratch memory", "scratch_bytes", "B"),
    ("total memory", "total_bytes", "B"),
]


def render(found: Findings, width: int) -> str:
    lines = _remarks(applied_first(found.remarks), width)
    if found.after is found.before or not found.remarks:
        lines += textwrap.wrap(verdict(found), width)
    lines += textwrap.wrap(reminder(found), width)
    if found.steps:
        sizes = [(f"after {name}", f"{equation_count(jaxpr):,}") for name, jaxpr in found.steps]
        lines += ["", *_table([("", "equations"), ("as written", f"{equation_count(found.before):,}"), *sizes])]
    if figures := xla_figures(found):
        lines += ["", *_table([("", "jit", "optimize"), *figures]), *textwrap.wrap(XLA_CAVEAT, width)]
    return "\n".join(lines)


def verdict(found: Findings) -> str:
    if found.after is found.before:
        return f"Nothing to gain on {found.platform}: the program compiles as under jax.jit."
    if not found.remarks:
        return "The passes changed the program without a remark."
    return f"Rewrites for {found.platform}: {tally(found.remarks)}."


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


def _remarks(remarks: Sequence[Remark], width: int) -> list[str]:
    """One line each if all fit; otherwise each message goes beneath its heading."""
    rows = [(outcome(remark), remark.pass_name, os.path.basename(remark.source)) for remark in remarks]
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join([*map(str.ljust, row, widths), str(remark.message)]) for row, remark in zip(rows, remarks)]
    if all(len(line) <= width for line in lines):
        return lines
    wrapper = textwrap.TextWrapper(width, initial_indent="    ", subsequent_indent="    ")
    headings = [textwrap.wrap(f"{word:7}  {name}  {place}", width) for word, name, place in rows]
    return [line for heading, remark in zip(headings, remarks) for line in heading + wrapper.wrap(str(remark.message))]


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    first, *others = (max(map(len, column)) for column in zip(*rows))
    return ["  ".join([label.ljust(first), *map(str.rjust, cells, others)]) for label, *cells in rows]
