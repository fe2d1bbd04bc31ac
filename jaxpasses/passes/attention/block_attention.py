"""Let each block of queries read only the blocks of keys that its mask shows it, forward and backward.

    softmax(where(mask, q @ k.T, -inf)) @ v   ->   for each block i of q: the same on q[i], k[seen[i]] and v[seen[i]]

Which blocks are seen is read from the mask at run time. Legal when the others weigh exactly zero. That is checked on each
row's largest score, and a block that fails, such as one with a row that sees nothing, runs on all keys.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.copies import Copies
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import ATTENTION_WINDOW
from jaxpasses.passes.attention import exactness
from jaxpasses.passes.attention.blocked import Blocked
from jaxpasses.passes.attention.masks import Mask
from jaxpasses.passes.attention.softmax import Softmax, match_softmax
from jaxpasses.passes.attention.tiles import Stage, Tiling
from jaxpasses.rewriting import Hazard, Pass, Proposal, Refusal, Rewrite, Rule, Site
from jaxpasses.rewriting.wording import named
from jaxpasses.targets import Target
from jaxpasses.targets import attention as prices
from jaxpasses.targets.attention import Blocks

_HAZARDS = Hazard.DROPS_NAN | Hazard.INDEXES | Hazard.BRANCHES | Hazard.NO_DERIVATIVE
# For an estimate, a mask is read at this many places in each block.
_SAMPLES = 4


@dataclasses.dataclass(frozen=True)
class BlockAttention(Pass):
    """Skip the blocks of scores that a causal, banded or packed mask hides.

    Attributes:
        block: The most queries, and keys, in a block. By default a cost model decides, and where blocks pay.
    """

    block: int | None = None

    def __post_init__(self) -> None:
        if self.block is not None:
            self._require_at_least(1, "block", whole=True)

    def _rules(self, target: Target) -> Sequence[Rule]:
        min_gain = prices.MIN_GAIN_OF_BLOCKS if self.block is None else 0
        return [Rule({"exp"}, self._propose_all, min_gain, avoids=[ATTENTION_WINDOW])]

    def _propose_all(self, site: Site) -> Iterator[Proposal]:
        copies = functools.cache(lambda: Copies(site.graph))
        for exp in site.matches:
            is_large = self.block is not None or prices.has_many_scores(exp.outvars[0])
            if is_large and len(ir.shape(exp.outvars[0])) > 1 and (softmax := match_softmax(exp, site.graph)):
                yield self._propose(softmax, copies(), site)

    def _propose(self, softmax: Softmax, copies: Copies, site: Site) -> Proposal:
        graph, shape = site.graph, ir.shape(softmax.exp.outvars[0])
        queries = _axis_of_queries(softmax, copies)
        sizes = None if queries is None else prices.block_sizes(shape[queries], shape[softmax.axis], self.block)
        if queries is None or sizes is None:
            return None
        tiling, sight = Tiling(softmax, queries, graph), _Sight(softmax, queries, sizes, copies, graph)
        if not site.fixed.isdisjoint(tiling.nodes) or not tiling.has_product:
            return None
        most_seen, is_fixed = sight.estimate()
        if is_fixed and most_seen.all():
            return None
        steps = [[graph.eqns[node] for node, _ in stage.steps] for stage in tiling.stages]
        allowance = site.code_allowance(site.timing.total(graph.eqns[node] for node in tiling.nodes))
        widths = prices.widths(most_seen, is_fixed, allowance / sum(map(len, steps)) if self.block is None else 3)
        blocks = Blocks(*sizes, widths)
        if obstacle := tiling.obstacle:
            reason = f"computes all {shape[queries]} x {shape[softmax.axis]} scores: {named(obstacle)} needs the masked ones"
            return Refusal(reason, at=softmax.exp)
        if not widths:
            return None

        def build(stage: Stage, values: ir.Values) -> list[Any]:
            return Blocked(tiling, stage, blocks).run(sight.seen(values), values)

        parts, left = [], set(tiling.nodes)
        for stage in tiling.stages:
            nodes = sorted(left.intersection(node for node, _ in stage.steps))
            left.difference_update(nodes)
            reads = [*sight.reads, *(var for var, _ in stage.taken)]
            details = {"at": softmax.exp, "replaces": nodes, "outputs": [var for var, _ in stage.outputs]}
            parts.append(Rewrite.replaying(functools.partial(build, stage), reads, hazards=_HAZARDS, **details))
        work = prices.TiledWork(
            graph,
            replaced=[graph.eqns[node] for node in sorted(tiling.nodes)],
            stages=steps,
            taken=[var for stage in tiling.stages for var, _ in stage.taken],
            outputs=[var for stage in tiling.stages for var, _ in stage.outputs],
            scores=softmax.exp.outvars[0],
        )
        return dataclasses.replace(
            parts[0],
            remark=_describe(blocks, most_seen, is_fixed),
            price=functools.partial(prices.blocking, work, blocks, most_seen, is_fixed),
            companions=parts[1:],
            growth=len(widths) * sum(map(len, steps)),
        )


def _axis_of_queries(softmax: Softmax, copies: Copies) -> int | None:
    """The longest axis along which a mask varies, besides that of the keys."""
    shape, varying = ir.shape(softmax.exp.outvars[0]), set()
    for mask in softmax.hiding.masks:
        sizes = ir.shape(mask.operand)
        varying.update(to for axis, to in enumerate(mask.places) if copies[mask.operand].get(axis, 1) < sizes[axis])
    return max(sorted(axis for axis in varying if axis not in (None, softmax.axis)), key=shape.__getitem__, default=None)


@dataclasses.dataclass(frozen=True)
class _Sight:
    """Which blocks of keys each block of queries sees, in any batch row and any head."""

    softmax: Softmax
    queries: int
    sizes: tuple[int, int]
    copies: Copies
    graph: Graph

    @property
    def reads(self) -> list[ir.Atom]:
        hiding = self.softmax.hiding
        return [*(mask.operand for mask in hiding.masks), *(addend.operand for addend in hiding.addends)]

    @property
    def _counts(self) -> tuple[int, int]:
        shape = ir.shape(self.softmax.exp.outvars[0])
        return shape[self.queries] // self.sizes[0], shape[self.softmax.axis] // self.sizes[1]

    def seen(self, values: ir.Values) -> Any:
        hiding, seen = self.softmax.hiding, jnp.ones(self._counts, bool)
        for mask in hiding.masks:
            seen &= self._by_block(mask.shows(self.copies.once(mask.operand, values)), mask)
        return seen | ~exactness.stays_hidden(hiding, values) if hiding.addends else seen

    def estimate(self) -> tuple[np.ndarray, bool]:
        """The blocks that may be seen, by a sample, and whether all data shows the same."""
        seen, is_fixed = np.ones(self._counts, bool), True
        for mask in self.softmax.hiding.masks:
            chosen = {}
            for axis, count, size in zip((self.queries, self.softmax.axis), self._counts, self.sizes):
                if axis in mask.places and ir.shape(mask.operand)[mask.places.index(axis)] > 1:
                    within = np.linspace(0, size - 1, _SAMPLES).astype(int)
                    chosen[mask.places.index(axis)] = (size * np.arange(count)[:, None] + within).ravel()
            surely, possibly = mask.shown_bounds(self.graph, chosen)
            seen &= self._by_block(possibly, mask)
            is_fixed &= np.array_equal(*np.broadcast_arrays(surely, possibly))
        return seen, is_fixed

    def _by_block(self, shown: Any, mask: Mask) -> Any:
        """For arrays of NumPy or of JAX."""
        if self.queries not in mask.places:
            shown, places = shown[..., None], [*mask.places, self.queries]
        else:
            places = list(mask.places)
        axes = places.index(self.queries), places.index(self.softmax.axis)
        shown = shown.transpose(*(axis for axis in range(shown.ndim) if axis not in axes), *axes)
        *_, queries, keys = shown.shape
        rows, columns = min(queries, self._counts[0]), min(keys, self._counts[1])
        by_key = shown.reshape(-1, rows, queries // rows, keys).any((0, 2))
        return by_key.reshape(rows, columns, -1).any(2)


def _describe(blocks: Blocks, most_seen: np.ndarray, is_fixed: bool) -> str:
    share = f"{most_seen.mean():.0%} of them" if is_fixed else "those that the mask shows at run time"
    return f"computes the scores in blocks of {blocks.queries} x {blocks.keys}, and only {share}"
