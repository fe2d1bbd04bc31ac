"""How many lanes to run at a time, and for how many flagged lanes gathering them pays."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.regions import Region
from jaxpasses.analysis.restriction import Restriction
from jaxpasses.targets import branches
from jaxpasses.targets.target import Target

# A compacted arm is compiled again, so the arms of a select must together be this share of the program's time.
LEAST_SHARE = 0.05
# Compacted arms nest no deeper, since each level repeats the code of the next.
DEEPEST = 4
# Work on all lanes is worth a remark once it is this share of the work on flagged ones.
NOTABLE_WHOLE_SHARE = 0.2

# On operands that are the same in every lane, these run once. XLA does as much for elementwise work.
WORTH_DOING_ONCE = families.FACTORIZATIONS | families.REDUCTIONS | {"dot_general", "conv_general_dilated", "sort"}

# Estimates are rough, and an arm that runs whole keeps more cores busy than a chunk does.
_MARGIN = 0.7
# An arm with fewer equations is worth compiling once more, for a chunk that holds a fair share of the lanes.
_SHORT_ARM = 100
# Up to this many fusible equations are repeated in each branch, which spares XLA a copy of their result.
_SHORT_START = 32
_EQUATIONS_PER_FUSION = 8
_KERNELS_TO_LIST = 6
# In cheap elementwise operations, for each lane: to count the flags, to list them, and to move one value.
_TO_COUNT, _TO_LIST, _TO_MOVE = 4, 200, 40


class Tier(NamedTuple):
    """Run `chunk` lanes at a time when up to `most` are flagged."""

    chunk: int
    most: int


def overhead(region: Region, lanes: int, target: Target) -> float:
    """The time to count the flags, to branch, and to move values in and out of the branch."""

    def move(var: ir.Var, passes_over_it: int) -> float:
        as_floats = max(ir.nbytes(var), 4 * ir.size(var))  # A boolean takes as long.
        return target.kernel + passes_over_it * target.byte * as_floats

    # An input that was fused gets a kernel of its own, which reads and writes; then the branch reads it.
    inputs = sum(move(var, 3) for var in branches.unfused_inputs(region))
    results = sum(move(choice.eqn.outvars[0], 1) for choice in region.choices)
    return target.branch + _TO_COUNT * target.element * lanes + inputs + results


def is_worth_doing_once(eqn: ir.Eqn, target: Target) -> bool:
    return eqn.primitive.name in WORTH_DOING_ONCE and target.seconds(eqn) > target.branch


def is_worth_repeating(eqns: Sequence[ir.Eqn]) -> bool:
    return len(eqns) <= _SHORT_START and all(eqn.primitive.name in families.FUSIBLE for eqn in eqns)


@dataclasses.dataclass(frozen=True)
class ChunkCosts:
    """The times, in seconds, of an arm that runs whole or in chunks."""

    lanes: int
    equations: int
    whole: float
    listing: float
    per_chunk: float
    per_lane: float

    @classmethod
    def estimate(cls, arm: Restriction, results: Sequence[ir.Var], target: Target) -> ChunkCosts:
        eqns, lanes = arm.partial_eqns(), math.prod(arm.counts)
        equations, whole, launches = sum(map(ir.code_size, eqns)), target.total(eqns), target.launches(eqns)
        moves = len(arm.taken) + len(results)
        # Every chunk reads the shared operands again, and a product repacks them.
        shared = set(ir.free_variables(eqns)).difference(var for var, _ in arm.taken)
        rereading = 2 * target.traffic(var for eqn in eqns for var in ir.variables(eqn.invars) if var in shared)
        gathered = sum(target.traffic([var]) * _times_gathered(axes, arm.counts) for var, axes in arm.taken)
        moving = 2 * (gathered + target.traffic(results)) + _TO_MOVE * target.element * moves * lanes
        # The whole arm hides the starts of its fused kernels; a small chunk does not.
        fusions = target.kernel * equations / _EQUATIONS_PER_FUSION
        return cls(
            lanes,
            equations,
            whole,
            listing=_KERNELS_TO_LIST * target.kernel + _TO_LIST * target.element * lanes,
            per_chunk=launches + fusions + rereading + target.branch + moves * target.kernel,
            per_lane=(whole - launches + moving) / lanes,
        )

    def best_chunk(self) -> int:
        """The power of two at which a chunk's fixed cost about equals its work."""
        balanced = 2 ** max(0, round(math.log2(self.per_chunk / self.per_lane)))
        return min(balanced, max(self.lanes // 4, 1))

    def most_lanes(self, chunk: int) -> int:
        """The most flagged lanes for which chunks of this size beat the whole arm."""
        chunks = int((_MARGIN * self.whole - self.listing) / (self.per_chunk + chunk * self.per_lane))
        return min(max(chunks, 0) * chunk, self.lanes)

    def tiers(self, cases: int) -> list[Tier]:
        """The best chunk for few lanes and, where that serves more of them, a wide one."""
        chunk = self.best_chunk()
        tiers = [Tier(chunk, self.most_lanes(chunk))]
        # A quarter more than an even share of the lanes, and at most a quarter of them.
        wide = self.lanes * 5 // (4 * max(cases, 5))
        if self.equations < _SHORT_ARM and wide >= 4 * chunk and self.most_lanes(wide) > tiers[0].most:
            tiers = [Tier(chunk, min(tiers[0].most, wide // 2)), Tier(wide, self.most_lanes(wide))]
        return [tier for tier in tiers if tier.most]


def _times_gathered(axes: Sequence[int | None], counts: Sequence[int]) -> int:
    """A value that lacks one of several lane axes is gathered again for each position along it."""
    return math.prod(count for count, axis in zip(counts, axes) if axis is None)
