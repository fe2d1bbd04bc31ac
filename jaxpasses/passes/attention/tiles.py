"""The work around a softmax that can run on one block of queries and some blocks of keys."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.vanishing import Passage
from jaxpasses.passes.attention.softmax import Softmax
from jaxpasses.passes.attention.weights import follow_weights

# The axis of the queries and that of the keys, in a value or among an equation's labels. Either may be missing.
Axes = tuple[int | None, int | None]
Tile = tuple[ir.Var, Axes]

_SUMS = frozenset({"dot_general", "reduce_sum"})


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One pass over the blocks. A backward pass computes its scores again, as flash attention does.

    Attributes:
        steps: The nodes that run, in source order, each with the labels of its queries and keys.
        outputs: Each is a sum over the tiles, which are zero where no tile reaches.
    """

    steps: Sequence[tuple[int, Axes]]
    taken: Sequence[Tile]
    outputs: Sequence[Tile]


class Tiling:
    """Follows a softmax's weights, which are zero where its mask hides, to the sums that they end in.

    Attributes:
        labels: For those nodes, the row maximum and cheap work on the rows' sums, the labels of the queries and keys.
    """

    def __init__(self, softmax: Softmax, queries: int, graph: Graph) -> None:
        self.softmax, self.graph = softmax, graph
        axes = queries, softmax.axis
        self.sizes = tuple(ir.shape(softmax.exp.outvars[0])[axis] for axis in axes)
        self.labels: dict[int, Axes] = {graph.order.node(eqn): axes for eqn in (softmax.maximum, softmax.exp)}
        for node, (of_queries, of_keys) in follow_weights(softmax.exp, axes, graph, self._may_tile).labels.items():
            self.labels[node] = of_queries, of_keys
        self._follow_rows()

    def axes_of(self, names: Sequence[int | None], labels: Axes) -> Axes:
        queries, keys = (names.index(label) if label is not None and label in names else None for label in labels)
        return queries, keys

    def result(self, node: int, labels: Axes) -> Tile:
        eqn = self.graph.eqns[node]
        return eqn.outvars[0], self.axes_of(self.graph.axes[eqn].results[0], labels)

    def operands(self, node: int, labels: Axes) -> list[tuple[ir.Atom, Axes]]:
        eqn = self.graph.eqns[node]
        return [(x, self.axes_of(names, labels)) for x, names in zip(eqn.invars, self.graph.axes[eqn].operands)]

    def _labels_by(self, eqn: ir.Eqn, names: Sequence[int | None], axes: Axes) -> Axes | None:
        """The labels of some axes, if the equation keeps their positions apart."""
        signature = self.graph.axes[eqn]
        queries, keys = labels = [None if axis is None else names[axis] for axis in axes]
        for axis, label, size in zip(axes, labels, self.sizes):
            if axis is not None and (label is None or signature.blocks[label] != size):
                return None
        return (queries, keys) if self._is_plain(eqn) else None

    def _is_plain(self, eqn: ir.Eqn) -> bool:
        order = self.graph.order
        if len(eqn.outvars) != 1 or self.graph.axes[eqn].inner or not order.pure[order.node(eqn)]:
            return False
        return all(map(ir.is_unsharded, (*eqn.invars, *eqn.outvars)))

    def _may_tile(self, eqn: ir.Eqn, passage: Passage) -> bool:
        """Whether hidden pairs add nothing to the result of `eqn`, or are zero in it."""
        return self._is_plain(eqn) and (eqn.primitive.name in _SUMS or passage.results[0] is not None)

    def _follow_rows(self) -> None:
        """A block has whole rows, so cheap work on their sums can stay with it."""
        graph = self.graph
        rows = dict(self.result(*step) for step in self.labels.items())
        rows = {var: axes for var, axes in rows.items() if axes[0] is not None and axes[1] is None}
        for node in sorted(graph.order.between(self.labels)):
            eqn = graph.eqns[node]
            if eqn.primitive.name not in families.FUSIBLE | families.REDUCTIONS:
                continue
            operands = zip(eqn.invars, graph.axes[eqn].operands)
            found = {
                self._labels_by(eqn, names, rows[x]) for x, names in operands if isinstance(x, ir.Var) and x in rows
            }
            labels = found.pop() if len(found) == 1 else None
            if labels and labels[0] in graph.axes[eqn].results[0] and self._is_narrow(eqn.outvars[0]):
                self.labels[node] = labels
                rows.update([self.result(node, labels)])

    def _is_narrow(self, var: ir.Var) -> bool:
        return ir.size(var) < ir.size(self.softmax.exp.outvars[0]) and var is not self.softmax.shift.outvars[0]

    def maker(self, tile: Tile) -> tuple[int, Axes] | None:
        """The step that gives a tile, unless that is cut out of the whole value."""
        (var, axes), graph = tile, self.graph
        node = graph.order.node_of.get(var)
        if node is None:
            return None
        if node in self.labels:
            is_complete = axes[0] is not None and self.result(node, self.labels[node]) == tile
            return (node, self.labels[node]) if is_complete else None
        eqn = graph.eqns[node]
        is_cheap = eqn.primitive.name in families.FUSIBLE or eqn.primitive.name == "dot_general"
        if not is_cheap or eqn.primitive.name == "pvary" or None in axes:
            return None
        if eqn.primitive.name == "iota":
            return node, axes
        labels = self._labels_by(eqn, graph.axes[eqn].results[0], axes)
        return (node, labels) if labels else None

    @property
    def has_product(self) -> bool:
        return any(self.graph.eqns[node].primitive.name == "dot_general" for node in self.labels)

    @property
    def obstacle(self) -> ir.Eqn | None:
        """An equation that reads all scores, if there is one."""
        order = self.graph.order
        (shifted,) = self.softmax.shift.outvars
        if order.node(self.softmax.shift) in self.nodes:
            return None
        return next((order.eqns[node] for node in order.readers[shifted] if node not in self.nodes), self.softmax.shift)

    @functools.cached_property
    def nodes(self) -> set[int]:
        """What no longer runs as it was written."""
        order = self.graph.order
        steps = dict(self._whole_walk[0])
        gone, hiding = set(self.labels), self.softmax.hiding
        read = {*order.results, *self._taken, *ir.variables(hiding.operands)}
        for node in sorted(steps.keys() - gone, reverse=True):
            (var,) = order.eqns[node].outvars
            if var not in read and gone.issuperset(order.readers[var]):
                gone.add(node)
        return gone

    @functools.cached_property
    def _taken(self) -> set[ir.Var]:
        return {var for var, _ in self._whole_walk[1]}

    @functools.cached_property
    def _whole_walk(self) -> tuple[list[tuple[int, Axes]], list[Tile]]:
        return self._walk(list(self.labels))

    @functools.cached_property
    def stages(self) -> list[Sweep]:
        order, nodes = self.graph.order, self.nodes
        whole = {
            order.node_of[var] for var in (*order.escaping(nodes), *self._taken) if order.node_of.get(var) in nodes
        }
        levels = order.levels(nodes, lambda node, earlier: order.eqns[earlier].outvars[0] not in self._taken)
        by_level = collections.defaultdict(list)
        for node in sorted(whole):
            by_level[levels[node]].append(node)
        stages = []
        for _, last in sorted(by_level.items()):
            # Each stage tests the row maximum, to know that its keys were enough.
            steps, taken = self._walk([*last, order.node(self.softmax.exp)])
            stages.append(Sweep(steps, taken, [self.result(node, self.labels[node]) for node in last]))
        return stages

    def _walk(self, nodes: Sequence[int]) -> tuple[list[tuple[int, Axes]], list[Tile]]:
        pending = [(node, self.labels[node]) for node in nodes]
        steps, taken = dict.fromkeys(pending), dict[Tile, None]()
        while pending:
            for atom, axes in self.operands(*pending.pop()):
                if not isinstance(atom, ir.Var):
                    continue
                if (step := self.maker((atom, axes))) is None:
                    taken[atom, axes] = None
                elif step not in steps:
                    steps[step] = None
                    pending.append(step)
        return sorted(steps, key=lambda step: step[0]), list(taken)
