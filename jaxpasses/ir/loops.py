"""One form for a scan, a while loop and a vmapped while loop."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from jax import lax

from jaxpasses.ir import read
from jaxpasses.ir.read import Atom, Eqn, Jaxpr, Var

T = TypeVar("T")

LOOPS = frozenset({"scan", "while"})

# Stands in for a while loop's number of trips wherever that is only an estimate.
_GUESSED_TRIPS = 8


class Operands(NamedTuple, Generic[T]):
    """A loop's operands by their role. A scan has no test, and a while loop has nothing stacked."""

    test_constants: list[T]
    constants: list[T]
    carry: list[T]
    stacked: list[T]


class Carry(NamedTuple):
    """One value that passes from trip to trip.

    Attributes:
        number: Its place among the carries, which is also its place among the results.
        position: The place of `start` among the loop's operands.
        old, new: What the body takes and gives.
        tested: What a while loop's test takes.
    """

    number: int
    position: int
    start: Atom
    old: Var
    new: Atom
    result: Var
    tested: Var | None


@dataclasses.dataclass(frozen=True)
class Loop:
    eqn: Eqn

    @staticmethod
    def of(eqn: Eqn) -> Loop | None:
        return Loop(eqn) if eqn.primitive.name in LOOPS else None

    @property
    def is_scan(self) -> bool:
        return self.eqn.primitive.name == "scan"

    @property
    def body(self) -> Jaxpr:
        return self.eqn.params["jaxpr" if self.is_scan else "body_jaxpr"]

    @property
    def test(self) -> Jaxpr | None:
        return self.eqn.params.get("cond_jaxpr")

    @property
    def length(self) -> Any:
        """A scan's number of trips, which may be symbolic. None for a while loop."""
        return self.eqn.params.get("length")

    @property
    def estimated_trips(self) -> int:
        return read.count([self.length]) if self.is_scan else _GUESSED_TRIPS

    @property
    def lanes(self) -> tuple[int, ...]:
        """Under `vmap`, the shape of a while loop's test. It leads the shape of every carry."""
        return read.shape(self.test.outvars[0]) if self.test else ()

    def split(self, operands: Sequence[T]) -> Operands[T]:
        """Sort by role anything that is listed like the loop's operands."""
        tested, constant, carried = self._counts
        first_carry = tested + constant
        first_stacked = first_carry + carried
        return Operands(
            list(operands[:tested]),
            list(operands[tested:first_carry]),
            list(operands[first_carry:first_stacked]),
            list(operands[first_stacked:]),
        )

    @functools.cached_property
    def _counts(self) -> tuple[int, int, int]:
        eqn = self.eqn
        if not self.is_scan:
            return eqn.params["cond_nconsts"], eqn.params["body_nconsts"], len(eqn.outvars)
        # A scan's parameters differ between releases. Ranks tell in all of them.
        carried = _count_unstacked(eqn.outvars, self.body.outvars)
        return 0, _count_unstacked(eqn.invars, self.body.invars) - carried, carried

    @functools.cached_property
    def carries(self) -> list[Carry]:
        eqn, body, test = self.eqn, self.body, self.test
        tested, constant, carried = self._counts
        return [
            Carry(
                number=i,
                position=tested + constant + i,
                start=eqn.invars[tested + constant + i],
                old=body.invars[constant + i],
                new=body.outvars[i],
                result=eqn.outvars[i],
                tested=test.invars[tested + i] if test else None,
            )
            for i in range(carried)
        ]

    @property
    def slices(self) -> list[Var]:
        """The body's inputs that are slices of stacked operands."""
        _, constant, carried = self._counts
        return list(self.body.invars[constant + carried :])

    @property
    def rows(self) -> list[Atom]:
        """The body's results that are stacked."""
        return list(self.body.outvars[len(self.carries) :])

    def fixed_point(
        self, facts: Sequence[T], through_body: Callable[[list[T]], Sequence[T]], meet: Callable[[T, T], T]
    ) -> list[T]:
        """What holds for each result, given what holds for each operand.

        Args:
            through_body: Gives the facts about the body's results from those about its inputs.
            meet: What holds for a value that is one of two. Repeating it must come to rest.
        """
        _, constants, carry, stacked = self.split(facts)
        while True:
            results = through_body([*constants, *carry, *stacked])
            weaker = [meet(before, after) for before, after in zip(carry, results)]
            if weaker == carry:
                return [*carry, *results[len(carry) :]]
            carry = weaker

    def rebuild(
        self, step: Callable[[Any, Any], Any], start: Any, stacked: Any, test: Callable[[Any], Any] | None = None
    ) -> tuple[Any, Any]:
        """Trace a loop of this kind, length and direction. `step` is as for `lax.scan`; `test` must give a scalar."""
        if self.is_scan:
            params = self.eqn.params
            return lax.scan(step, start, stacked, self.length, params["reverse"], params["unroll"])
        assert test is not None
        return lax.while_loop(test, lambda carry: step(carry, [])[0], start), []


def _count_unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
    return sum(len(read.shape(a)) == len(read.shape(b)) for a, b in zip(outer, inner))


def trip_count(eqn: Eqn) -> int:
    """About how often any equation runs its body."""
    return Loop(eqn).estimated_trips if eqn.primitive.name in LOOPS else 1
