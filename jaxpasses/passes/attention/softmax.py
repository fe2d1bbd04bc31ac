"""Find masked softmax attention: a softmax, and the sums over its weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import effects
from jaxpasses.analysis.copies import Copies
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.vanishing import Passage
from jaxpasses.analysis.views import Step
from jaxpasses.passes.attention.hiding import Hiding, find_hiding, hiding_case, is_flat
from jaxpasses.passes.attention.weights import follow_weights


class Obstacle(NamedTuple):
    eqn: ir.Eqn
    reason: str


@dataclasses.dataclass(frozen=True)
class Softmax:
    """`exp(scores - max(scores))` along `axis`, of which a mask hides some positions."""

    exp: ir.Eqn
    shift: ir.Eqn
    maximum: ir.Eqn
    axis: int
    hiding: Hiding

    @property
    def peak(self) -> ir.Var:
        """Each row's largest score, as it is subtracted."""
        return self.shift.invars[1]  # type: ignore[return-value]

    @property
    def doubt(self) -> Obstacle | None:
        """Why its masks may hide nothing after all."""
        reason = "adds a finite bias, which a large score could outweigh; mask with jnp.where or with -inf"
        return Obstacle(self.hiding.doubt, reason) if self.hiding.doubt else None

    def varying_axes(self, copies: Copies) -> list[int]:
        """The axes along which some mask does not just repeat itself."""
        found: set[int | None] = set()
        for mask in self.hiding.masks:
            sizes, repeats = ir.shape(mask.operand), copies[mask.operand]
            found.update(to for axis, to in enumerate(mask.places) if repeats.get(axis, 1) < sizes[axis])
        return sorted(axis for axis in found if axis is not None)


@dataclasses.dataclass(frozen=True)
class Attention:
    """A softmax and the sums over its weights, none of which needs the hidden positions.

    Attributes:
        peak: Each row's largest score.
        labels: For each node that runs along the positions, their label.
        nodes: Those nodes, and the ones between them.
        weights: The values that are zero at hidden positions, with the axis of the positions.
        obstacle: What needs the hidden positions after all, if there is one.
    """

    exp: ir.Eqn
    length: int
    hiding: Hiding
    peak: ir.Var
    labels: dict[int, int]
    nodes: Sequence[int]
    weights: dict[ir.Var, int]
    obstacle: Obstacle | None


def match_softmax(exp: ir.Eqn, graph: Graph, *, reads_all_keys: bool = False) -> Softmax | None:
    shift = graph.producer(exp.invars[0])
    if shift is None or shift.primitive.name != "sub":
        return None
    if not ir.has_dtype(exp.invars[0], jnp.floating) or not ir.has_static_shape(exp.invars[0]):
        return None
    scores, peak = shift.invars
    maximum = _maximum_behind(peak, graph)
    if maximum is None or not isinstance(peak, ir.Var) or not _is_maximum_of(maximum, scores, graph):
        return None
    (axis,) = maximum.params["axes"]
    if ir.shape(scores) != ir.shape(shift.outvars[0]) or not is_flat(peak, axis, graph):
        return None
    hiding = find_hiding(scores, axis, graph, reads_all_keys=reads_all_keys)
    return Softmax(exp, shift, maximum, axis, hiding) if hiding.masks else None


def match_attention(exp: ir.Eqn, graph: Graph) -> Attention | None:
    """The attention whose softmax has this `exp`, if there is one."""
    if (softmax := match_softmax(exp, graph)) is None:
        return None
    shift, axis = softmax.shift, softmax.axis
    found = follow_weights(exp, (axis,), graph, _may_run_on_a_window)
    labels = {node: label for node, (label,) in found.labels.items()}
    weights = {var: own for var, (own,) in found.axes.items()}
    if not any(graph.eqns[node].primitive.name == "dot_general" for node in labels):
        return None
    labels |= {graph.order.node(eqn): axis for eqn in (softmax.maximum, shift, exp)}
    between = graph.order.between(labels)
    reader = _reader_of_hidden(shift, labels, weights, between, graph)
    obstacle = Obstacle(reader, "needs the masked ones") if reader else softmax.doubt
    nodes = sorted(between.union(labels))
    return Attention(
        exp, ir.shape(exp.outvars[0])[axis], softmax.hiding, softmax.peak, labels, nodes, weights, obstacle
    )


def _maximum_behind(peak: ir.Atom, graph: Graph) -> ir.Eqn | None:
    """A softmax may bound its maximum by a constant, or replace one that is not finite."""
    while eqn := graph.producer(graph.view(peak, Step.REARRANGE | Step.COPY | Step.CAST).source):
        name = eqn.primitive.name
        if name == "reduce_max":
            return eqn if len(eqn.params["axes"]) == 1 else None
        operands = eqn.invars[1:] if name == "select_n" else eqn.invars
        varying = [atom for atom in operands if graph.constant(atom) is None]
        if len(varying) != 1 or name not in ("max", "select_n", "pvary"):
            return None
        (peak,) = varying
    return None


def _is_maximum_of(maximum: ir.Eqn, scores: ir.Atom, graph: Graph) -> bool:
    (operand,) = maximum.invars
    if not isinstance(scores, ir.Var) or ir.shape(operand) != ir.shape(scores):
        return False
    if graph.terms[operand] is graph.terms[scores]:
        return True
    # With `where=`, the maximum is taken of the same scores, selected once more.
    outer, inner = graph.producer(operand), graph.producer(scores)
    if not (outer and inner and outer.primitive.name == inner.primitive.name == "select_n"):
        return False
    case = hiding_case(outer, graph)
    if case is None or hiding_case(inner, graph) != case:
        return False
    same_mask = graph.terms[inner.invars[0]] is graph.terms[outer.invars[0]]
    same_fill = graph.constant(inner.invars[1 + case]) == graph.constant(outer.invars[1 + case])
    return same_mask and same_fill and outer.invars[2 - case] in (scores, inner.invars[2 - case])


def _may_run_on_a_window(eqn: ir.Eqn, passage: Passage) -> bool:
    # A product that keeps the positions belongs to a backward pass.
    is_kept = passage.results[0] is not None and eqn.primitive.name != "dot_general"
    return is_kept or passage.is_summed


def _reader_of_hidden(
    shift: ir.Eqn, labels: dict[int, int], weights: dict[ir.Var, int], between: set[int], graph: Graph
) -> ir.Eqn | None:
    (shifted,) = shift.outvars
    windowed = {*weights, shifted}
    blocking = [node for node in graph.order.readers[shifted] if node not in labels]
    for node in between:
        eqn = graph.eqns[node]
        if not graph.order.pure[node] or effects.may_hang(eqn) or not windowed.isdisjoint(ir.variables(eqn.invars)):
            blocking.append(node)
    if blocking:
        return graph.eqns[min(blocking)]
    return shift if shifted in graph.order.results else None
