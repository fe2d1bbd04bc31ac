"""What it costs to list flagged rows, to gather them, and to run work on them a chunk at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping

from jaxpasses import ir
from jaxpasses.targets.model import kernels
from jaxpasses.targets.model.target import Target

# Estimates are rough, so chunks must take at most this share of the whole work's time.
MARGIN = 0.75
# A mask that nothing bounds is taken to flag the first share of its rows, and as often the second.
_USUAL_SHARE, _RARE_SHARE = 1 / 6, 1 / 64
# Every chunk reads the shared operands again, and a product repacks them.
REREADS = 4
_EQUATIONS_PER_FUSION = 8
_KERNELS_TO_COUNT, _KERNELS_TO_LIST = 2, 6
# In cheap elementwise operations, for each row: to count the flags, to list them, and to find it in one value.
_TO_COUNT, _TO_LIST, _TO_FIND = 4, 200, 40
# With more for each row than this many times the whole work's, moving the data takes longer than using it.
_MOST_SLOWDOWN = 4
_VECTOR = 8


@dataclasses.dataclass(frozen=True)
class ChunkCosts:
    """Seconds, for one stage or for the sum of several."""

    start: float = 0.0
    per_group: float = 0.0
    per_chunk: float = 0.0
    per_row: float = 0.0

    def __add__(self, other: ChunkCosts) -> ChunkCosts:
        return ChunkCosts(*(a + b for a, b in zip(dataclasses.astuple(self), dataclasses.astuple(other))))

    def time(self, flagged: float, groups: int, rows: int, chunk: int) -> float:
        """For flags that are spread over the groups, so that each has a chunk that is half empty."""
        used = min(groups, flagged)
        chunks = min(max(flagged / chunk + used * (chunk - 1) / (2 * chunk), used), used * math.ceil(rows / chunk))
        return self.start + used * self.per_group + chunks * self.chunk_time(chunk)

    def chunk_time(self, chunk: int) -> float:
        return self.per_chunk + chunk * self.per_row

    def best_chunk(self, flagged: float, groups: int, rows: int) -> int:
        """Large chunks read shared operands less often, and small ones waste fewer rows."""
        each = max(flagged / groups, 1)
        balanced = math.sqrt(2 * each * self.per_chunk / self.per_row) if self.per_row else each
        # Groups that are filled at random hold a little more or less, which should not take one more chunk.
        chunk = (each + 2 * math.sqrt(each - 1)) / max(each // max(balanced, 1), 1)
        return min(_VECTOR * math.ceil(chunk / _VECTOR) if chunk > _VECTOR else math.ceil(chunk), rows)

    def most_chunks(self, whole: float, groups: int, chunk: int) -> int:
        """How many chunks still beat the work that takes `whole`."""
        time = MARGIN * whole - self.start
        each_in_a_new_group = time / (self.per_group + self.chunk_time(chunk))
        return int(max(each_in_a_new_group, (time - groups * self.per_group) / self.chunk_time(chunk)))

    def moves_too_much(self, whole: float, size: int) -> bool:
        return self.per_row * size > _MOST_SLOWDOWN * whole


def expected_flags(most: float, size: int) -> float:
    """Flags that ids choose are taken to be as many as they can be, and others to be few."""
    return most if 2 * most <= size else _USUAL_SHARE * size


def on_usual_data(seconds: Callable[[float], float], most: float, size: int) -> float:
    """The mean of a time, over the numbers of flags that all passes assume when they are compared."""
    if 2 * most <= size:
        return seconds(most)
    return (seconds(_USUAL_SHARE * size) + seconds(max(_RARE_SHARE * size, 1))) / 2


def counting(flags: int, target: Target) -> float:
    return _KERNELS_TO_COUNT * target.kernel + _TO_COUNT * target.element * flags


def listing(flags: int, target: Target) -> float:
    return _KERNELS_TO_LIST * target.kernel + _TO_LIST * target.element * flags


def fixed_cost(starts: float, equations: float, shared: Iterable[ir.Atom], target: Target) -> float:
    """What some work takes on a chunk of any size."""
    # On all rows the starts of its fused kernels are hidden; on a small chunk they are not.
    fusions = target.kernel * equations / _EQUATIONS_PER_FUSION
    return starts + fusions + REREADS * target.traffic(shared) + target.branch


def moving_a_row(atom: ir.Atom, counts: Mapping[int, int], target: Target) -> float:
    """The time to gather or scatter one row of a value. By axis, `counts` has the number of rows along it."""
    rows, last = math.prod(counts.values()), max(counts, default=0)
    run = ir.count(ir.shape(atom)[last:]) / counts.get(last, 1)
    jumps = kernels.seconds_to_jump(ir.size(atom) / max(run, 1), target)
    return (target.storing([atom]) + jumps) / max(rows, 1) + _TO_FIND * target.element
