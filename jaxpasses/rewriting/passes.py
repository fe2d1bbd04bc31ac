"""What every pass that is made of rules does before and after them."""

from __future__ import annotations

import dataclasses
import functools
import numbers
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from jaxpasses import ir
from jaxpasses.analysis import memo
from jaxpasses.context import Context
from jaxpasses.rewriting import guards
from jaxpasses.rewriting.driver import Driver
from jaxpasses.rewriting.offers import Note
from jaxpasses.rewriting.per_device import per_device
from jaxpasses.rewriting.rules import Rule
from jaxpasses.targets import Target, for_platform


class Pass:
    """A callable `(jaxpr, context) -> jaxpr`. Its rules see a program with no plain calls and no dead code."""

    # Whether it deletes branches that can never run, and with them their callbacks.
    _prunes: ClassVar[bool] = False
    # Whether to return the flat form of a program that it has otherwise left alone.
    _keeps_flat_form: ClassVar[bool] = False
    # Whether, under explicit sharding, it is tried on each device's shards.
    _runs_per_device: ClassVar[bool] = False
    # Whether its offers are weighed against those of a rule that yields.
    _is_rival: ClassVar[bool] = False
    # Whether it runs only before the other default passes, or only after they have stopped repeating.
    _runs_first: ClassVar[bool] = False
    _runs_last: ClassVar[bool] = False

    def __call__(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        context, reported = dataclasses.replace(context, pass_name=self._name), len(context.remarks)
        with ir.standard_settings(jaxpr), memo.remembering():
            flat = _flat(jaxpr, context.differentiable)
            rewritten = self.rewrite(flat, context)
            if rewritten is flat:
                return flat if self._keeps_flat_form else jaxpr
            live = ir.drop_dead_code(rewritten)
            lost = self._lost_callback(flat, live)
        if lost is None:
            return live
        del context.remarks[reported:]
        context.missed(lost.at, lost.message)
        return jaxpr

    def rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        """Rewrite a program that has no plain calls and no dead code."""
        rewritten, notes = self._rewrite(jaxpr, context)
        for note in notes:
            context._add(note.at, note.message, note.applied, note.holds_up, note.saving)
        return rewritten

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _rules(self, target: Target) -> Sequence[Rule]:
        """The rules, in the order in which they see each body."""
        raise NotImplementedError

    def _rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> tuple[ir.Jaxpr, list[Note]]:
        """A pass that needs the whole program at once overrides this."""
        others = [one for one in context._pipeline if isinstance(one, Pass)]
        target = functools.reduce(lambda target, one: one._repriced(target), others, for_platform(context.platform))
        rivals = [rule for one in others if one._is_rival for rule in one._contending(target)]
        driver = Driver(jaxpr, context, target, rivals)
        name = type(self), id(self), context.platform, context.strict, context.differentiable
        rules = self._contending(target)
        if self._runs_per_device and context.device_count > 1 and not context.differentiable:
            rules.insert(0, per_device(tuple(rules), context))
        return driver.run(rules, name), driver.notes

    def _contending(self, target: Target) -> list[Rule]:
        defaults = {field.name: field.default for field in getattr(self, "__dataclass_fields__", {}).values()}
        is_asked_for = any(getattr(self, name) != default for name, default in defaults.items())
        return [dataclasses.replace(rule, is_asked_for=is_asked_for) for rule in self._rules(target)]

    def _repriced(self, target: Target) -> Target:
        """The times that all passes should reckon with, given that this one will run."""
        return target

    def _lost_callback(self, before: ir.Jaxpr, after: ir.Jaxpr) -> Note | None:
        return guards.lost_callback(None if self._prunes else before, after)

    def _require_at_least(self, least: float, option: str, *, whole: bool = False) -> None:
        value = getattr(self, option)
        kind, noun = (numbers.Integral, "a whole number") if whole else (numbers.Real, "a number")
        if isinstance(value, bool) or not isinstance(value, kind) or not value >= least:  # type: ignore[operator]
            raise ValueError(f"{self._name}: {option} must be {noun}, {least} or more, not {value!r}")

    def _sorted_lengths(self, option: str) -> tuple[int, ...]:
        lengths = np.ravel(value := getattr(self, option))
        if not lengths.size or lengths.dtype.kind not in "iu" or lengths.min() < 1:
            raise ValueError(f"{self._name}: {option} must be positive whole numbers, not {value!r}")
        return tuple(np.unique(lengths).tolist())


def _flat(jaxpr: ir.Jaxpr, differentiable: bool) -> ir.Jaxpr:
    """A pass that changes nothing returns its argument, which the next would flatten again."""

    def if_other() -> ir.Jaxpr | None:  # What is remembered of a jaxpr must not keep it alive.
        flat = ir.flatten(jaxpr, differentiable=differentiable)
        return None if flat is jaxpr else flat

    return memo.recall(jaxpr, (_flat, differentiable), if_other) or jaxpr
