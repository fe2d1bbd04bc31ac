"""What every built-in pass does before and after its own rewrite."""

from __future__ import annotations

import abc
import dataclasses
import numbers
from typing import ClassVar

from jaxpasses import ir
from jaxpasses.analysis import effects
from jaxpasses.context import Context
from jaxpasses.passes._resolve import callback_at_risk


class Pass(abc.ABC):
    """A built-in pass. `rewrite` sees a program with no plain calls and no dead code."""

    # Whether it deletes branches that can never run, and with them their callbacks.
    _prunes: ClassVar[bool] = False

    def __call__(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        with ir.standard_settings(jaxpr):
            return self._run(jaxpr, context)

    def _run(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        context, reported = dataclasses.replace(context, pass_name=type(self).__name__), len(context.remarks)
        flat = ir.flatten(jaxpr, differentiable=context.differentiable)
        if (rewritten := self.rewrite(flat, context)) is flat:
            return jaxpr
        live = ir.drop_dead_code(rewritten)
        lost = None if self._prunes else effects.first_lost(flat, live)
        if (lost := lost or callback_at_risk(live)) is None:
            return live
        del context.remarks[reported:]
        context.missed(lost, f"after the rewrite nothing would read this {lost.primitive.name}, so it would not run")
        return jaxpr

    @abc.abstractmethod
    def rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr: ...

    def _require_at_least(self, least: float, *options: str, whole: bool = False) -> None:
        for option in options:
            value = getattr(self, option)
            kind, noun = (numbers.Integral, "a whole number") if whole else (numbers.Real, "a number")
            if isinstance(value, bool) or not isinstance(value, kind) or not value >= least:  # type: ignore[operator]
                raise ValueError(f"{type(self).__name__}: {option} must be {noun}, {least} or more, not {value!r}")


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def memory_note(extra_bytes: float) -> str:
    """For the end of a remark."""
    return f"; needs about {extra_bytes / 2**20:.1f} MB more memory" if extra_bytes >= 2**17 else ""
