"""Which equations run on the flagged rows of a grid, and in how many stages."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.finding import Mask
from jaxpasses.analysis.masks.placement import Masking, Tie, Ties
from jaxpasses.analysis.masks.zeros import zero_where, zeros_of
from jaxpasses.passes.zeros import cuts
from jaxpasses.passes.zeros.cuts import GridCut, Part
from jaxpasses.passes.zeros.grids import Grid
from jaxpasses.passes.zeros.needs import Needs, Rest
from jaxpasses.targets.prices.rows import is_worth_keeping

# Work on values with so few elements for each flag, such as the gates themselves, is left whole where it can be.
_FEW_ELEMENTS = 4


@dataclasses.dataclass(frozen=True)
class Stage:
    """One loop over the flagged rows.

    Attributes:
        nodes: What runs in it, in source order. Some ran in an earlier stage too.
        steps: Their cuts, and those of the broadcasts that they read.
        outputs: Its results, each of which is zero wherever no flagged row reaches it.
        taken: What it reads of values that are whole.
        loaded: The products that an earlier stage has kept for it, chunk by chunk.
    """

    level: int
    nodes: Sequence[int]
    steps: Sequence[GridCut]
    outputs: Sequence[tuple[ir.Var, Ties]]
    taken: Sequence[tuple[ir.Var, Ties]]
    loaded: Sequence[tuple[ir.Var, Ties]]


@dataclasses.dataclass(frozen=True)
class RowsPlan:
    """The cuts of one grid.

    Attributes:
        exceptions: The values that widen its mask at run time.
        beside: The factors that must be finite, or else the original runs.
        may_keep: Whether products are kept for later stages, which needs a bound on the number of chunks.
    """

    graph: Graph
    grid: Grid
    cuts: dict[int, GridCut]
    exceptions: Sequence[tuple[ir.Var, Ties]]
    beside: Sequence[ir.Var]
    may_keep: bool = False

    @property
    def flag_sources(self) -> list[ir.Var]:
        return [self.grid.mask.source, *(var for var, _ in self.exceptions)]

    def is_made(self, part: Part) -> bool:
        """Whether a cut gives this part, so that it need not be taken from the whole value."""
        node = self.graph.order.node_of.get(part[0]) if isinstance(part[0], ir.Var) else None
        if node not in self.cuts or self.cuts[node].is_sum(self.grid):
            return False
        return part in list(zip(self.graph.eqns[node].outvars, self.cuts[node].results))

    def is_stored(self, var: ir.Var) -> bool:
        """Whether something reads a cut's result whole."""
        order = self.graph.order
        if var in order.results or not self.cuts.keys() >= set(order.readers[var]):
            return True
        parts = (part for node in order.readers[var] for part in self.cuts[node].operands if part[0] is var)
        return not all(map(self.is_made, parts))

    @functools.cached_property
    def between(self) -> set[int]:
        return self.graph.order.between(self.cuts)

    @functools.cached_property
    def levels(self) -> dict[int, int]:
        order = self.graph.order

        def is_beside(node: int, earlier: int) -> bool:
            parts = [part for part in self.cuts[node].operands if earlier in order.producers(part[:1])]
            return bool(parts) and all(map(self.is_made, parts))

        return order.levels(self.cuts, is_beside)

    @functools.cached_property
    def stages(self) -> list[Stage]:
        outputs: dict[int, list[tuple[ir.Var, Ties]]] = collections.defaultdict(list)
        for node, cut in sorted(self.cuts.items()):
            stored = [(var, ties) for var, ties in zip(cut.eqn.outvars, cut.results) if self.is_stored(var)]
            outputs[self.levels[node]] += stored
        stages: list[Stage] = []
        for level, own in sorted(outputs.items()):
            if own:
                stages.append(self._stage(level, own, stages))
        return stages

    def kept_by(self, stage: Stage) -> list[tuple[ir.Var, Ties]]:
        loaded = dict.fromkeys(part for other in self.stages for part in other.loaded)
        return [part for part in loaded if self.graph.order.node_of[part[0]] in stage.nodes]

    def _stage(self, level: int, outputs: Sequence[tuple[ir.Var, Ties]], before: Sequence[Stage]) -> Stage:
        order = self.graph.order
        earlier = {var for stage in before for var, _ in stage.outputs}
        ran = {node for stage in before for node in stage.nodes if self.may_keep and is_worth_keeping(order.eqns[node])}
        nodes = {order.node_of[var] for var, _ in outputs}
        pending, seen = [part for node in sorted(nodes) for part in self.cuts[node].operands], set()
        broadcasts, taken, loaded = [], [], []
        while pending:
            atom, ties = part = pending.pop()
            if not isinstance(atom, ir.Var) or part in seen:
                continue
            seen.add(part)
            is_made = self.is_made(part) and atom not in earlier
            if is_made and order.node_of[atom] in ran:
                loaded.append((atom, ties))
            elif is_made:
                nodes.add(order.node_of[atom])
                pending += self.cuts[order.node_of[atom]].operands
            elif again := self._broadcast_again(atom, ties):
                broadcasts.append(again)
                pending += again.operands
            else:
                taken.append((atom, ties))
        steps = sorted([*(self.cuts[node] for node in nodes), *broadcasts], key=lambda cut: order.node(cut.eqn))
        return Stage(level, sorted(nodes), steps, outputs, taken, loaded)

    def _broadcast_again(self, var: ir.Var, ties: Ties) -> GridCut | None:
        """A loop would have all of a broadcast stored before it begins."""
        eqn = self.graph.producer(var)
        if eqn is None or eqn.primitive.name != "broadcast_in_dim" or self.graph.order.node(eqn) in self.cuts:
            return None
        return cuts.cut(eqn, 1, ties, self.grid, self.graph)


class RowsPlanner:
    """Finds the work that the masks of one body make needless in part."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._needs = graph, Needs(graph)
        self._reached: dict[Mask, list[int]] = collections.defaultdict(list)
        self.grids: dict[Grid, list[int]] = collections.defaultdict(list)
        for node, eqn in enumerate(graph.eqns):
            if graph.order.pure[node]:
                found = self._maskings(eqn)
                for mask in dict.fromkeys(masking.mask for masking in found):
                    self._reached[mask].append(node)
                for grid in dict.fromkeys(map(Grid.of, found)):
                    self.grids[grid].append(node)

    def groupings(self, grid: Grid, seconds: Callable[[ir.Eqn], float]) -> list[Grid]:
        """The grid as rows only, and with each axis as its groups that the slowest equation tells apart."""
        eqn = max((self._graph.eqns[node] for node in self.grids[grid]), key=seconds)
        ties = next(masking.ties for masking in self._maskings(eqn) if Grid.of(masking) == grid)
        return [grid, *(dataclasses.replace(grid, group=Tie(tie.stride, tie.size)) for tie in ties if tie)]

    def plan(self, grid: Grid, claimed: set[int]) -> RowsPlan:
        found: dict[int, GridCut] = {}
        reasons: dict[int, list[Masking]] = {}
        for node in reversed(self._reached[grid.mask]):
            if node not in claimed and (proved := self._by_zeros(node, grid) or self._by_needs(node, grid, found)):
                found[node], reasons[node] = proved
        self._leave_small_work(found, grid)
        exceptions = [pair for node in found for masking in reasons[node] for pair in masking.exceptions]
        beside = [var for node in found for masking in reasons[node] for var in masking.beside]
        return RowsPlan(self._graph, grid, found, list(dict.fromkeys(exceptions)), list(dict.fromkeys(beside)))

    def _maskings(self, eqn: ir.Eqn) -> list[Masking]:
        zeros = [masking for _, masking in self._zeros(eqn)]
        return zeros + [need.masking for var in eqn.outvars for need in self._needs[var].values()]

    def _zeros(self, eqn: ir.Eqn) -> Iterator[tuple[int, Masking]]:
        """The maskings outside which an equation gives zeros or adds nothing, each with its value's place."""
        if len(eqn.outvars) == 1 or ir.bodies(eqn) or eqn.primitive.name in ("split", "unstack"):
            for zero in zero_where(eqn.outvars[0], self._graph) if eqn.outvars else ():
                yield from [(len(eqn.invars), zero.masking)] if zero.masking else []
        if eqn.primitive.name in cuts.SUMS:
            for position, zeros in enumerate(zeros_of(self._graph).of_operands(eqn, self._graph)):
                yield from ((position, zero.masking) for zero in zeros if zero.masking)

    def _by_zeros(self, node: int, grid: Grid) -> tuple[GridCut, list[Masking]] | None:
        eqn = self._graph.eqns[node]
        for place, masking in self._zeros(eqn):
            ties = grid.covered_by(masking)
            if ties is None or (cut := cuts.cut(eqn, place, ties, grid, self._graph)) is None:
                continue
            others = [self._zero_at(var, own, grid) for var, own in zip(eqn.outvars[1:], cut.results[1:])]
            if all(others):
                return cut, [masking, *filter(None, others)]
        return None

    def _zero_at(self, var: ir.Var, ties: Ties, grid: Grid) -> Masking | None:
        maskings = (zero.masking for zero in zero_where(var, self._graph) if zero.masking)
        return next((masking for masking in maskings if grid.covered_by(masking) == ties), None)

    def _by_needs(self, node: int, grid: Grid, later: dict[int, GridCut]) -> tuple[GridCut, list[Masking]] | None:
        eqn, order = self._graph.eqns[node], self._graph.order
        read = [(i, var) for i, var in enumerate(eqn.outvars) if order.is_read(var)]
        needs = [self._needs[var].get(grid.mask) for _, var in read]
        ties = grid.covered_by(needs[0].masking) if read and all(needs) and needs[0] else None
        if ties is None or (cut := cuts.cut(eqn, len(eqn.invars) + read[0][0], ties, grid, self._graph)) is None:
            return None
        maskings = [need.masking for need in needs if need]
        for (i, var), masking in zip(read, maskings):
            if grid.covered_by(masking) != cut.results[i]:
                return None
            for reader in order.readers[var]:
                parts = [part for part in later[reader].operands if part[0] is var] if reader in later else []
                if parts and all(own == cut.results[i] for _, own in parts):
                    continue
                is_number = ir.has_dtype(var, jnp.number, jnp.bool_)
                if not is_number or self._needs.by_reader(var, reader)[grid.mask].rest == Rest.UNCHANGED:
                    return None
        return cut, maskings

    def _leave_small_work(self, found: dict[int, GridCut], grid: Grid) -> None:
        for node in sorted(found):
            if _is_small(found[node], grid) and found.keys().isdisjoint(self._graph.order.before[node]):
                del found[node]


def _is_small(cut: GridCut, grid: Grid) -> bool:
    eqn, most = cut.eqn, max(grid.mask.size, _FEW_ELEMENTS * grid.size)
    widths = ([size for size, tie in zip(ir.shape(atom), ties) if size > 1 and not tie] for atom, ties in cut.operands)
    reads_a_matrix = eqn.primitive.name == "dot_general" and any(len(sizes) > 1 for sizes in widths)
    return not reads_a_matrix and not ir.bodies(eqn) and all(ir.size(x) <= most for x in (*eqn.invars, *eqn.outvars))
