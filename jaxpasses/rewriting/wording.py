"""Phrases that remarks share."""

from __future__ import annotations

from jaxpasses import ir

_LEAST_MEMORY_WORTH_SAYING = 2**17


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def named(eqn: ir.Eqn) -> str:
    return f"{eqn.primitive.name} at {ir.short_source(eqn)}"


def megabytes(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.1f} MB"


def memory_note(extra_bytes: float, purpose: str) -> str:
    """For the end of a remark."""
    if extra_bytes < _LEAST_MEMORY_WORTH_SAYING:
        return ""
    return f"; needs about {megabytes(extra_bytes)} more memory, for {purpose}"
