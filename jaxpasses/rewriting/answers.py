"""What a rule of the user's answers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxpasses import ir


@dataclasses.dataclass(frozen=True)
class Rewrite:
    """Plain JAX code to stand in the place of an equation.

    Attributes:
        fun: Takes the values of `inputs`, and returns the equation's result, or a sequence of its results.
        inputs: Variables and literals that are at hand where the equation stands.
        remark: What was done, for the report.
    """

    fun: Callable[..., Any]
    inputs: Sequence[ir.Atom]
    remark: str = ""


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Why a rule left an equation alone. The reason becomes a missed remark."""

    reason: str
