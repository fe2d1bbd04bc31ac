"""What it saves to compute large values in blocks, and how large those should be."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.targets.gain import Gain
from jaxpasses.targets.model import memory
from jaxpasses.targets.model.rates import LARGEST_REUSED, MEASURED_CORES
from jaxpasses.targets.model.target import Target

# A remark says why a value of this size is stored.
NOTABLE_BYTES = 2**26
# Memory is short if some work needs this share of the device's. Its blocks then get the second share.
_SHARE_THAT_IS_SHORT, _SHARE_FOR_BLOCKS = 1 / 8, 1 / 32
# The share of a limit that blocks get. The rest is for all that lives beside them, and for the estimate's error.
_SHARE_OF_A_LIMIT = 1 / 3
# On a CPU, the least value that is worth a look.
_LEAST_BYTES = 12e6
# Blocks gain little while scratch memory is reused from call to call. Estimates of several values run high.
_LEAST_PEAK = 1.45 * LARGEST_REUSED
# What a core's own cache holds, and its share of all caches. Two cores are fastest on blocks that fit the first.
_NEAR_CACHE, _CACHE = 2**18, 2**23
# Assumed: more cores need so many bytes each to stay busy.
_TO_KEEP_A_CORE_BUSY = 2**20
_TO_START_A_KERNEL = 2e-6
# Each stretch of memory that a block is cut from costs as much as so many bytes.
_TO_JUMP = 256
# Blocks are slower by this share of their work.
_SLOWDOWN = 0.05


@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    """A loop over `count` positions, with what it slices, reads whole, writes in parts and adds up."""

    count: int
    eqns: Sequence[ir.Eqn]
    taken: Sequence[tuple[ir.Atom, int]]
    shared: Sequence[ir.Atom]
    written: Sequence[ir.Var]
    totals: Sequence[ir.Var]


class Price(NamedTuple):
    """The price of some loops.

    Attributes:
        sizes: The positions in a block of each.
        frees: Whether they need far less memory than the original.
        is_needed: Whether memory is so short that time does not matter.
        merit: The figure by which the axes of one value are ranked.
    """

    sizes: Sequence[int]
    gain: Gain
    frees: bool
    is_needed: bool
    merit: tuple[float, float]


def least_bytes(target: Target, limit: float | None) -> float:
    usual = _LEAST_BYTES if target.platform == "cpu" else _SHARE_FOR_BLOCKS * memory.capacity(target.platform)
    return min(usual, (limit or math.inf) / 16)


class Memory:
    """Prices loops over blocks in one body."""

    def __init__(self, jaxpr: ir.Jaxpr, scope: ir.Scope, target: Target, limit: float | None) -> None:
        self._jaxpr, self._scope, self.target, self._limit = jaxpr, scope, target, limit or math.inf
        self._capacity = memory.capacity(target.platform)
        # For each loop, the bytes that all its blocks hold at once, and in all.
        self._sizes: dict[Blocks, tuple[int, int]] = {}

    @property
    def is_worth_a_look(self) -> bool:
        if self.target.platform != "cpu":
            return self._peak > min(_SHARE_THAT_IS_SHORT * self._capacity, self._limit)
        return self._peak > min(_LEAST_PEAK, self._limit) or memory.bytes_of(self._held[:1]) >= LARGEST_REUSED

    def price(self, eqns: Sequence[ir.Eqn], loops: Sequence[Blocks]) -> Price:
        target, timing = self.target, self.target.timing(self._jaxpr)
        outputs = [var for loop in loops for var in (*loop.written, *loop.totals)]
        before = self._at_once(eqns, outputs)
        is_over = self._peak > self._limit
        is_needed = is_over or before > _SHARE_THAT_IS_SHORT * self._capacity
        room = min(_SHARE_FOR_BLOCKS * self._capacity, _SHARE_OF_A_LIMIT * self._limit)
        sizes = [self._size(loop, room) for loop in loops]
        after = max(self._block_bytes(loop, size) for loop, size in zip(loops, sizes))
        after += sum(ir.nbytes(var) for loop in loops for var in loop.written)

        work = timing.total(eqns)
        again = (1 + _SLOWDOWN) * sum(target.in_chunks.timing(self._jaxpr).total(loop.eqns) for loop in loops) - work
        cost = again + sum(map(self._overhead, loops, sizes))
        stored = self._stored(eqns, outputs)
        saving = 0.0
        if target.platform == "cpu" and not memory.is_streamed(eqns, outputs, target):
            saving = (
                self._far_traffic(stored, before) + target.byte * stored + self._allocating * stored / self._all_stored
            )
        merit = -max(after / room, 1) if is_needed else 0, (saving - cost) / max(stored, 1)
        return Price(sizes, Gain(saving, cost), after < 0.6 * before, is_needed, merit)

    def _is_held(self, var: ir.Var) -> bool:
        return memory.is_held(var, self._jaxpr, self.target)

    def _stored(self, eqns: Sequence[ir.Eqn], outputs: Sequence[ir.Var] = ()) -> int:
        return sum(map(ir.nbytes, filter(self._is_held, {var for eqn in eqns for var in eqn.outvars} - {*outputs})))

    def _at_once(self, eqns: Sequence[ir.Eqn], outputs: Sequence[ir.Var]) -> int:
        whole = set(outputs)
        return memory.bytes_of(memory.at_peak(eqns, lambda var: var not in whole and self._is_held(var)))

    @functools.cached_property
    def _held(self) -> list[memory.Held]:
        return memory.held_at_peak(self._jaxpr, self.target)

    @functools.cached_property
    def _peak(self) -> int:
        return memory.bytes_of(self._held)

    @functools.cached_property
    def _all_stored(self) -> int:
        return max(self._stored(self._jaxpr.eqns), 1)

    @functools.cached_property
    def _allocating(self) -> float:
        """For each run of this body. A call maps large scratch memory anew, but only once."""
        return 0.0 if self._scope.in_callers_loop else self.target.allocating(self._peak) / self._scope.runs

    def _far_traffic(self, stored: float, at_once: float) -> float:
        """What it adds to write values and to read them back, for the part that the caches do not hold."""
        return 2 * self.target.byte * stored * max(1 - _CACHE * self.target.cores / max(at_once, 1), 0)

    def _block_bytes(self, loop: Blocks, size: int) -> float:
        if loop not in self._sizes:
            self._sizes[loop] = self._at_once(loop.eqns, loop.totals), self._stored(loop.eqns, loop.totals)
        return self._sizes[loop][0] * size / loop.count

    def _shared_traffic(self, loop: Blocks, size: int) -> float:
        """A product packs its whole operand again for each block, and totals are added up. A scatter adds in place."""
        products = [eqn for eqn in loop.eqns if eqn.primitive.name in ("dot_general", "conv_general_dilated")]
        packed = set(ir.variables(loop.shared)).intersection(x for eqn in products for x in ir.variables(eqn.invars))
        scattered = {eqn.outvars[0] for eqn in loop.eqns if eqn.primitive.name in families.SCATTERS}
        each = 2 * self.target.traffic(packed) + 4 * self.target.traffic({*loop.totals} - scattered)
        return math.ceil(loop.count / size) * each

    def _overhead(self, loop: Blocks, size: int) -> float:
        target, at_once = self.target, self._block_bytes(loop, size)
        kernels = 1 + sum(eqn.primitive.name not in families.FUSIBLE for eqn in loop.eqns) * 2
        each = math.ceil(loop.count / size) * kernels * _TO_START_A_KERNEL + self._shared_traffic(loop, size)
        once = 2 * target.traffic(loop.written)
        for atom, axis in loop.taken:
            stretch = ir.nbytes(atom) / math.prod(ir.shape(atom)[:axis]) * size / loop.count
            once += target.traffic([atom]) * (1 + _TO_JUMP / stretch)
        _, stored = self._sizes[loop]
        once += self._far_traffic(stored, at_once) + target.byte * stored * (at_once > _NEAR_CACHE)
        return each + once + target.mapping(at_once) / self._scope.runs

    def _size(self, loop: Blocks, room: float) -> int:
        """An accelerator gets the largest block that has room, and a CPU the fastest."""
        position = max(self._block_bytes(loop, 1), 1)
        largest = int(min(max(room / position, 1), loop.count // 2))
        if self.target.platform != "cpu":
            return _even(loop.count, largest)
        cores = self.target.cores
        least = (_TO_KEEP_A_CORE_BUSY * cores if cores > MEASURED_CORES else _NEAR_CACHE / 4) / position
        sizes = [_even(loop.count, largest >> halvings) for halvings in range(largest.bit_length())]
        sizes = [size for size in sizes if 2 * size > least] or sizes[:1]
        # Products of few rows are also slower, so their traffic counts twice.
        return min(sizes, key=lambda size: self._overhead(loop, size) + self._shared_traffic(loop, size))


def _even(count: int, most: int) -> int:
    """A size that leaves no shorter last block, if there is one of at least half of `most`."""
    counts = range(math.ceil(count / most), 2 * count // most + 1)
    return next((count // blocks for blocks in counts if count % blocks == 0), math.ceil(count / counts[0]))
