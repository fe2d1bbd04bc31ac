"""The rates of each platform."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.targets.timing import Timing


class Products(NamedTuple):
    """A product's time, as a multiple of its time in float32 at the default precision."""

    of_8_bits: float = 1.0
    of_16_bits: float = 1.0
    of_64_bits: float = 2.0
    at_highest_precision: float = 1.0
    of_integers: float = 1.0


@dataclasses.dataclass(frozen=True)
class Target:
    """A platform's costs, in seconds."""

    platform: str
    flop: float  # in a matrix product of float32
    element: float  # a cheap elementwise operation, fused with others
    byte: float  # to or from memory that is in use
    fresh_byte: float  # to memory that the program would not have needed otherwise
    kernel: float  # starting an operation that is not fused
    branch: float  # entering a cond, or one more trip of a while loop
    call: float  # starting a program
    products: Products = Products()  # noqa: RUF009
    of_branches: Callable[[list[float]], float] = statistics.fmean
    _timings: weakref.WeakKeyDictionary[Any, Timing] = dataclasses.field(
        default_factory=weakref.WeakKeyDictionary, init=False, compare=False, repr=False
    )

    @property
    def waits_for_host(self) -> bool:
        """Whether a cond, or a trip of a while loop, costs many kernels. A GPU sends each predicate to the host."""
        return self.platform != "cpu"

    def timing(self, jaxpr: Any) -> Timing:
        """For a jaxpr of either kind."""
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        if jaxpr not in self._timings:
            self._timings[jaxpr] = Timing(jaxpr, self)
        return self._timings[jaxpr]

    def work(self, jaxpr: Any, eqns: Collection[ir.Eqn]) -> float:
        """The part of these equations' time that shrinks with their arrays."""
        return self.timing(jaxpr).total(eqns) - self.starts_only.timing(jaxpr).total(eqns)

    def traffic(self, atoms: Iterable[ir.Atom]) -> float:
        """The time to write these values to memory, or to read them."""
        return self.byte * sum(map(ir.nbytes, atoms))

    def storing(self, atoms: Iterable[ir.Atom]) -> float:
        """The time to write these values to new buffers, and to read them back."""
        weigh = _bytes_on_cpu if self.platform == "cpu" else ir.nbytes
        return (self.fresh_byte + self.byte) * sum(map(weigh, atoms))

    def copying(self, atoms: Iterable[ir.Atom]) -> float:
        return self.kernel + (self.fresh_byte + self.byte) * sum(map(ir.nbytes, atoms))

    def overhead(self, eqn: ir.Eqn) -> float:
        """The time to enter the body of a loop, cond or call once."""
        return {"scan": self.kernel, "while": self.branch, "cond": self.branch}.get(eqn.primitive.name, 0.0)

    @functools.cached_property
    def at_best(self) -> Target:
        """The same, if every cond takes its fastest branch."""
        return dataclasses.replace(self, of_branches=min)

    @functools.cached_property
    def at_worst(self) -> Target:
        return dataclasses.replace(self, of_branches=max)

    @functools.cached_property
    def starts_only(self) -> Target:
        """The same, with only the costs that do not shrink with the arrays."""
        return dataclasses.replace(self, flop=0, element=0, byte=0, fresh_byte=0)


def _bytes_on_cpu(atom: ir.Atom) -> int:
    """A narrow element takes as long as one of 32 bits. A narrow float is also converted, and back again."""
    if ir.nbytes(atom) >= 4 * ir.size(atom):
        return ir.nbytes(atom)
    return ir.size(atom) * (12 if ir.has_dtype(atom, jnp.floating) else 4)


_TARGETS = {
    "cpu": Target(
        "cpu",
        flop=7e-12,
        element=5e-11,
        byte=2e-11,
        fresh_byte=6e-11,
        kernel=2e-7,
        branch=5e-7,
        call=5e-6,
        products=Products(of_integers=8),
    ),
    # The rates are the published peaks of an H100 SXM, so that a saving is never overrated. The last three times are
    # assumptions. Nothing was timed.
    "gpu": Target(
        "gpu",
        flop=1 / 495e12,
        element=1 / 33.5e12,
        byte=1 / 3.35e12,
        fresh_byte=1 / 3.35e12,
        kernel=2e-6,
        branch=3e-5,
        call=1e-5,
        products=Products(495 / 1979, 495 / 989, 495 / 67, at_highest_precision=495 / 67, of_integers=495 / 33.5),
    ),
    # Guesses. A product at the highest precision takes six passes.
    "tpu": Target(
        "tpu",
        flop=1e-14,
        element=3e-13,
        byte=1e-12,
        fresh_byte=1e-12,
        kernel=1e-6,
        branch=2e-5,
        call=1e-5,
        products=Products(at_highest_precision=6),
    ),
}


def for_platform(platform: str) -> Target:
    """The costs of a platform. One that we do not know gets the most cautious."""
    return _TARGETS.get(platform, _TARGETS["gpu"])
