"""The rates from which all times follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Literal, NamedTuple

import jax.numpy as jnp

from jaxpasses import ir

# A CPU's rates are those of this many cores together.
MEASURED_CORES = 2
# Assumed, since only two cores were timed: a core is woken for no less than so many seconds of work, and each
# doubling of the cores gains 1.7x.
_LEAST_WORK_FOR_A_CORE, _SCALING = 5e-5, 0.75
# On a CPU, scratch memory beyond so many bytes is mapped anew for each call, at this many times the usual price.
LARGEST_REUSED, _TO_MAP = 2**25, 4


class Products(NamedTuple):
    """A product's time, as a multiple of its time in float32 at the default precision."""

    of_8_bits: float = 1.0
    of_16_bits: float = 1.0
    of_64_bits: float = 2.0
    at_highest_precision: float = 1.0
    of_integers: float = 1.0


@dataclasses.dataclass(frozen=True)
class Rates:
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
    cores: int = MEASURED_CORES
    # Some kernels are slow only in some places. New code is always kept from those, so they count only where an
    # equation is priced as it was written: in the program's "entry", or in the "body" of a loop or a branch.
    place: Literal["entry", "body"] | None = None

    @property
    def waits_for_host(self) -> bool:
        """Whether a cond, or a trip of a while loop, costs many kernels. A GPU sends each predicate to the host."""
        return self.platform != "cpu"

    def on_its_cores(self, seconds: float) -> float:
        """The time of arithmetic that XLA shares out, given its time at the measured rates."""
        useful = min(self.cores, max(MEASURED_CORES * seconds / _LEAST_WORK_FOR_A_CORE, MEASURED_CORES))
        return seconds / (useful / MEASURED_CORES) ** _SCALING if useful > MEASURED_CORES else seconds

    def traffic(self, atoms: Iterable[ir.Atom]) -> float:
        """The time to write these values to memory, or to read them."""
        return self.byte * sum(map(ir.nbytes, atoms))

    def storing(self, atoms: Iterable[ir.Atom]) -> float:
        """The time to write these values to new buffers, and to read them back."""
        weigh = _bytes_on_cpu if self.platform == "cpu" else ir.nbytes
        return (self.fresh_byte + self.byte) * sum(map(weigh, atoms))

    def allocating(self, nbytes: float) -> float:
        """The time that it adds to a program to have so much more scratch memory."""
        is_mapped = self.platform == "cpu" and nbytes > LARGEST_REUSED
        return self.mapping(nbytes) if is_mapped else self.fresh_byte * max(nbytes, 0)

    def mapping(self, nbytes: float) -> float:
        """The same, if the process has just given its free memory back."""
        return _TO_MAP * self.fresh_byte * nbytes

    def copying(self, atoms: Iterable[ir.Atom]) -> float:
        return self.kernel + (self.fresh_byte + self.byte) * sum(map(ir.nbytes, atoms))

    def overhead(self, eqn: ir.Eqn) -> float:
        """The time to enter the body of a loop, cond or call once."""
        return {"scan": self.kernel, "while": self.branch, "cond": self.branch}.get(eqn.primitive.name, 0.0)


def _bytes_on_cpu(atom: ir.Atom) -> int:
    """A narrow element takes as long as one of 32 bits. A narrow float is also converted, and back again."""
    if ir.nbytes(atom) >= 4 * ir.size(atom):
        return ir.nbytes(atom)
    return ir.size(atom) * (12 if ir.has_dtype(atom, jnp.floating) else 4)
