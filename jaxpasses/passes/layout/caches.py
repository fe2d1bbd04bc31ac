"""Find KV caches: buffers that a loop writes at a moving index and reads with products."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping

import jax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.families import WRITES
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import FLAGGED_ROWS
from jaxpasses.emit.moving import moved_block

# A value's axes, in the order in which they are stored.
Order = tuple[int, ...]

# The result has the first operand's axes, in their places.
SAME_AXES = WRITES | {"concatenate", "dynamic_slice", "pad", "slice"}
REGROUPING = families.REARRANGING | {"gather"}
NESTING = frozenset({"cond", "jit", "remat2", "scan", "while"})


@dataclasses.dataclass(frozen=True)
class Cache:
    """The buffer that `write` writes.

    Attributes:
        sequence, feature: The axis of the positions, and the one within each head.
        layer_size: How many of its elements one product reads, when it reads all positions.
        reads: How many times over the program reads it.
    """

    write: ir.Eqn
    sequence: int
    feature: int
    layer_size: int
    reads: float

    @property
    def var(self) -> ir.Var:
        return self.write.outvars[0]


class BufferGraph:
    """Links the values that are one buffer at different times or in different views, across all bodies."""

    def __init__(self, graph: Graph) -> None:
        self._links: dict[ir.Var, list[tuple[ir.Var, Mapping[int, int]]]] = collections.defaultdict(list)
        self._dots: dict[ir.Var, list[ir.Eqn]] = collections.defaultdict(list)
        self._writes: list[tuple[ir.Eqn, list[int], int]] = []
        self._broadcasts: set[ir.Var] = set()
        self._splits: dict[ir.Var, list[ir.Var]] = collections.defaultdict(list)
        self._read(graph)

    def caches(self) -> Iterator[Cache]:
        """One for each write, so a buffer that is written twice comes twice."""
        for write, moving, runs in self._writes:
            if cache := self._first_product(write, moving, runs):
                yield cache

    def merged_caches(self) -> Iterator[tuple[Cache, tuple[int, int], list[ir.Var]]]:
        """The caches whose last axis a product reads as heads and features, those two sizes, and all their values."""
        for write, moving, runs in self._writes if self._splits else ():
            values, last = self._sharing_last_axis(write.outvars[0]), len(ir.shape(write.outvars[0])) - 1
            for split in (split for var in values for split in self._splits.get(var, ())):
                heads = len(ir.shape(split)) - 2
                if moving and last not in moving and self._is_batch_axis(split, heads):
                    reads = runs * ir.size(split) / ir.size(write.outvars[0])
                    yield Cache(write, moving[-1], last, ir.size(split), reads), ir.shape(split)[heads:], values
                    break

    def _sharing_last_axis(self, start: ir.Var) -> list[ir.Var]:
        found, width = {start: None}, ir.shape(start)[-1]
        for var in (queue := [start]):
            for other, axes in self._links[var]:
                is_last = axes.get(len(ir.shape(var)) - 1) == len(ir.shape(other)) - 1
                if other not in found and is_last and ir.shape(other)[-1] == width:
                    found[other] = None
                    queue.append(other)
        return list(found)

    def _is_batch_axis(self, start: ir.Var, axis: int) -> bool:
        seen = {start}
        for var, own in (queue := [(start, axis)]):
            if any(own in dot.params["dimension_numbers"][1][dot.invars.index(var)] for dot in self._dots[var]):
                return True
            onward = [(other, axes[own]) for other, axes in self._links[var] if other not in seen and own in axes]
            seen.update(other for other, _ in onward)
            queue += onward
        return False

    def follow(self, start: ir.Var, order: Order) -> dict[ir.Var, Order]:
        """The order of each value that can be stored as `start` is."""
        orders, queue = {start: order}, [start]
        for var in queue:
            for other, axes in self._links[var]:
                if other not in orders and (moved := _carry_over(orders[var], var, other, axes)) is not None:
                    orders[other] = moved
                    queue.append(other)
        return orders

    def _link(self, a: ir.Atom, b: ir.Atom, axes: Mapping[int, int] | None = None, *, both_ways: bool = True) -> None:
        if isinstance(a, ir.Var) and isinstance(b, ir.Var) and ir.is_array(a) and ir.shape(a) and ir.shape(b):
            # A scan's body lacks the leading axis.
            offset = len(ir.shape(b)) - len(ir.shape(a))
            if axes is None:
                axes = {axis: axis + offset for axis in range(max(-offset, 0), len(ir.shape(a)))}
            self._links[a].append((b, axes))
            # An allocation is made afresh in any order, and several caches may share it.
            if both_ways and a not in self._broadcasts:
                self._links[b].append((a, {to: axis for axis, to in axes.items()}))

    def _read(self, graph: Graph) -> None:
        for eqn in graph.eqns:
            name = eqn.primitive.name
            if name in SAME_AXES or name in families.ELEMENTWISE:
                self._link_same_axes(eqn, graph)
            elif name in REGROUPING:
                self._link_regrouped(eqn, graph)
            elif name == "dot_general":
                for var in ir.variables(eqn.invars):
                    self._dots[var].append(eqn)
            elif can_enter(eqn) and not FLAGGED_ROWS.is_on(eqn):
                self._enter(eqn, graph)

    def _link_same_axes(self, eqn: ir.Eqn, graph: Graph) -> None:
        name, (result,), in_loop = eqn.primitive.name, eqn.outvars, graph.scope.runs > 1
        if name in families.ELEMENTWISE:
            sources = [atom for atom in eqn.invars if ir.shape(atom) == ir.shape(result)]
        else:
            sources = list(eqn.invars if name == "concatenate" else eqn.invars[:1])
        for atom in sources:
            is_most_of_it = 2 * ir.size(atom) >= ir.size(result)
            self._link(atom, result, both_ways=name in WRITES or (in_loop and is_most_of_it))
        if name in WRITES and in_loop:
            self._writes.append((eqn, _moving_axes(eqn, graph), graph.scope.runs))

    def _link_regrouped(self, eqn: ir.Eqn, graph: Graph) -> None:
        source, (result,) = eqn.invars[0], eqn.outvars
        old, (new,) = graph.axes[eqn].operands[0], graph.axes[eqn].results
        axes = {axis: new.index(label) for axis, label in enumerate(old) if label is not None and label in new}
        grows = eqn.primitive.name == "broadcast_in_dim" and ir.size(result) > ir.size(source)
        if isinstance(source, ir.Var) and graph.scope.runs > 1 and _splits_last_axis(eqn):
            self._splits[source].append(result)
        if grows:
            self._broadcasts.add(result)
        self._link(source, result, axes, both_ways=graph.scope.runs > 1 and not grows)

    def _enter(self, eqn: ir.Eqn, graph: Graph) -> None:
        loop = ir.Loop.of(eqn)
        becomes = {carry.position: carry.result for carry in loop.carries} if loop else {}
        for position, result in becomes.items():
            self._link(eqn.invars[position], result)
        for body in ir.bodies(eqn):
            for position, var in zip(body.sources, body.jaxpr.invars):
                self._link(eqn.invars[position], var)
                # No link leads back through an allocation, so each reader of a carry needs one to the result.
                if position in becomes:
                    self._link(var, becomes[position])
            if body.gives_results:
                for given, var in zip(body.jaxpr.outvars, eqn.outvars):
                    self._link(given, var)
            self._read(graph.enter(body))

    def _first_product(self, write: ir.Eqn, moving: list[int], runs: int) -> Cache | None:
        start, shape = write.outvars[0], ir.shape(write.outvars[0])
        origins, queue = {start: {axis: axis for axis in range(len(shape)) if shape[axis] != 1}}, [start]
        for var in queue:
            for dot in self._dots[var]:
                batch = dot.params["dimension_numbers"][1][dot.invars.index(var)]
                roles = [origin for axis, origin in origins[var].items() if axis not in batch]
                sequence = [axis for axis in roles if axis in moving]
                feature = [axis for axis in roles if axis not in moving]
                if len(sequence) == len(feature) == 1:
                    layer = ir.count(shape[origin] for origin in origins[var].values())
                    return Cache(write, sequence[0], feature[0], layer, runs * layer / ir.size(start))
            for other, axes in self._links[var]:
                if other not in origins:
                    kept = {axes[a]: origin for a, origin in origins[var].items() if a in axes}
                    origins[other] = {axis: origin for axis, origin in kept.items() if ir.shape(other)[axis] != 1}
                    queue.append(other)
        return None


def can_enter(eqn: ir.Eqn) -> bool:
    """Whether the bodies of `eqn` can take a buffer in another order. A jit's shardings name the old axes."""
    shardings = [*eqn.params.get("in_shardings", ()), *eqn.params.get("out_shardings", ())]
    return eqn.primitive.name in NESTING and not any(isinstance(one, jax.sharding.Sharding) for one in shardings)


def _splits_last_axis(eqn: ir.Eqn) -> bool:
    if eqn.primitive.name != "reshape" or eqn.params["dimensions"] is not None:
        return False
    old, new = ir.shape(eqn.invars[0]), ir.shape(eqn.outvars[0])
    is_static = ir.has_static_shape(eqn.outvars[0])
    return is_static and len(new) > 2 and len(old) > 1 and min(new[-2:]) > 1 and old[-1] == new[-2] * new[-1]


def _moving_axes(write: ir.Eqn, graph: Graph) -> list[int]:
    """The axes along which a write changes only a part, at a position that is not constant."""
    if write.primitive.name == "dynamic_update_slice":
        indices = dict(enumerate(write.invars[2:]))
    else:
        indices = dict.fromkeys(ir.Indexing.of(write).indexed, write.invars[1])
    labels = graph.axes[write].operands[0]
    return [axis for axis, index in indices.items() if labels[axis] is None and graph.constant(index) is None]


def _carry_over(order: Order, source: ir.Var, target: ir.Var, axes: Mapping[int, int]) -> Order | None:
    """The order that `target` has if it is made from `source` without moving any axis past another."""
    rank = len(ir.shape(target))
    if len(axes) == len(order) == rank:
        return tuple(axes[axis] for axis in order)
    block = moved_block(order, ir.shape(source))
    if any(axis not in axes or ir.shape(source)[axis] != ir.shape(target)[axes[axis]] for axis in block):
        return None
    slots = [axes[axis] for axis in sorted(block)]
    if slots != sorted(slots):
        return None
    replaced = dict(zip(slots, (axes[axis] for axis in block)))
    return tuple(replaced.get(axis, axis) for axis in range(rank))
