"""How many lanes to run at a time, and for how many flagged lanes gathering them pays."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis.axes import Slicing
from jaxpasses.analysis.cost import Machine

# Estimates are rough, and an arm that runs whole keeps more cores busy than a chunk does.
_MARGIN = 0.7


class Tier(NamedTuple):
    """Run `chunk` lanes at a time when up to `most` are flagged."""

    chunk: int
    most: int


@dataclasses.dataclass(frozen=True)
class ChunkCosts:
    """The times, in seconds, of an arm that runs whole or in chunks."""

    lanes: int
    whole: float
    listing: float
    per_chunk: float
    per_lane: float

    @classmethod
    def estimate(
        cls, slicing: Slicing, results: Sequence[ir.Var], shape: Sequence[int], machine: Machine
    ) -> ChunkCosts:
        eqns, lanes = slicing.sliced_eqns(), math.prod(shape)
        whole, launches = machine.total(eqns), machine.launches(eqns)
        moves = len(slicing.taken) + len(results)
        # Every chunk reads the shared operands again, and a product repacks them.
        shared = set(ir.free_variables(eqns)).difference(var for var, _ in slicing.taken)
        rereading = 2 * machine.traffic(var for eqn in eqns for var in ir.variables(eqn.invars) if var in shared)
        # A value that lacks one of several lane axes is gathered again for each position along it.
        gathered = sum(
            machine.traffic([var]) * math.prod(size for size, axis in zip(shape, axes) if axis is None)
            for var, axes in slicing.taken
        )
        moved = 2 * (gathered + machine.traffic(results)) + 40 * machine.element * moves * lanes
        # The whole arm hides the starts of its fused kernels; a small chunk does not.
        fusions = machine.kernel * sum(map(ir.code_size, eqns)) / 8
        return cls(
            lanes,
            whole,
            listing=6 * machine.kernel + 200 * machine.element * lanes,
            per_chunk=launches + fusions + rereading + machine.branch + moves * machine.kernel,
            per_lane=(whole - launches + moved) / lanes,
        )

    def best_chunk(self) -> int:
        """The power of two at which a chunk's fixed cost about equals its work."""
        balanced = 2 ** max(0, round(math.log2(self.per_chunk / self.per_lane)))
        return min(balanced, max(self.lanes // 4, 1))

    def most_lanes(self, chunk: int) -> int:
        """The most flagged lanes for which chunks of this size beat the whole arm."""
        chunks = int((_MARGIN * self.whole - self.listing) / (self.per_chunk + chunk * self.per_lane))
        return min(max(chunks, 0) * chunk, self.lanes)

    def tiers(self, wide: int | None) -> list[Tier]:
        """The best chunk for few lanes and, where that serves more of them, a `wide` one."""
        chunk = self.best_chunk()
        tiers = [Tier(chunk, self.most_lanes(chunk))]
        if wide and wide >= 4 * chunk and self.most_lanes(wide) > tiers[0].most:
            tiers = [Tier(chunk, min(tiers[0].most, wide // 2)), Tier(wide, self.most_lanes(wide))]
        return [tier for tier in tiers if tier.most]
