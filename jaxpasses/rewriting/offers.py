"""What a built-in rule proposes."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from jaxpasses import ir
from jaxpasses.targets import Gain, Target


class Hazard(enum.Flag):
    """What new code does that is not allowed everywhere."""

    NONE = 0
    DROPS_NAN = enum.auto()  # skips a product with zero
    INDEXES = enum.auto()  # reads or writes at run-time positions
    BRANCHES = enum.auto()
    NESTS = enum.auto()  # puts code one branch deeper
    NO_DERIVATIVE = enum.auto()  # such as a loop with a run-time number of trips


class Note(NamedTuple):
    """A remark that has not been written yet."""

    at: ir.Eqn
    message: str
    applied: bool = True
    holds_up: Sequence[ir.Eqn] = ()
    # The share of the program's time that its rewrite saves at best, if that has a price.
    saving: float | None = None


@dataclasses.dataclass(frozen=True)
class Miss:
    """Why work was left as it is. The reason becomes a missed remark.

    Attributes:
        at: The equation to which the remark is attributed.
        holds_up: The work that a rewrite would have saved. A report names the obstacle beside its lines.
    """

    reason: str
    _: dataclasses.KW_ONLY
    at: ir.Eqn | None = None
    holds_up: Sequence[ir.Eqn] = ()


@dataclasses.dataclass(frozen=True)
class Offer:
    """Code that the chooser may put in the place of some equations.

    Attributes:
        fun: Takes the values of `inputs`, and gives those of `outputs`.
        remark: What was done, for the report.
        at: The equation to which the remark and the new code are attributed.
        replaces: The nodes that go, in source order. The default is that of `at`.
        outputs: The variables that `fun` gives. The default is the results of `at`.
        awaits: Inputs on which the replaced nodes do not depend, and which may be computed after them.
        companions: Further rewrites, which stand or fall with this one.
        price: What it saves and costs on a target. Without one, it always pays.
        erasing: With `DROPS_NAN`, the equations at which a NaN would vanish. The default is all that it replaces.
        growth: How many equations it adds by repeating code.
        notes: Further remarks, for the case that it is applied.
    """

    fun: Callable[..., Any] | ir.Jaxpr
    inputs: Sequence[ir.Atom]
    remark: str = ""
    _: dataclasses.KW_ONLY
    at: ir.Eqn | None = None
    replaces: Sequence[int] | None = None
    outputs: Sequence[ir.Var] | None = None
    awaits: Sequence[ir.Var] = ()
    companions: Sequence[Offer] = ()
    price: Callable[[Target], Gain] | None = None
    hazards: Hazard = Hazard.NONE
    erasing: Sequence[ir.Eqn] | None = None
    growth: int = 0
    notes: Sequence[Note] = ()

    @staticmethod
    def replaying(
        build: Callable[[ir.Values], Sequence[Any]], reads: Iterable[ir.Atom], remark: str = "", **details: Any
    ) -> Offer:
        """For code that replays equations, and so looks up its inputs by variable."""
        inputs = list(dict.fromkeys(ir.variables(reads)))
        return Offer(lambda *args: build(ir.Values(zip(inputs, args))), inputs, remark, **details)


Proposal = Offer | Miss | None
