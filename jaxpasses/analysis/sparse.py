"""Which operands of arithmetic are masks: flags, and inputs that the program uses as a mask of floats is used."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import masks
from jaxpasses.analysis.views import Step

if TYPE_CHECKING:
    from jaxpasses.analysis.graph import Graph

_SAME_ZEROS = Step.REARRANGE | Step.SLICE | Step.CAST | Step.COPY


class SparseValues:
    """A guess that proves wrong costs little, since new code counts the zeros before it relies on them."""

    def __init__(self, graph: Graph) -> None:
        sources = (graph.view(atom, _SAME_ZEROS).source for atom in _weighing(graph))
        self._weights = set(ir.variables(sources)).intersection(graph.jaxpr.invars).union(_scanned_zeros(graph))

    def mask_of(self, atom: ir.Atom, graph: Graph) -> masks.Placed | None:
        if not isinstance(atom, ir.Var):
            return None
        if graph.range(atom).is_flag:
            return None if graph.terms[atom].uniform else masks.flags_in(atom, graph)
        if self._weights and graph.view(atom, _SAME_ZEROS).source in self._weights:
            return masks.not_zero(atom, graph)
        return None


def _weighing(graph: Graph) -> Iterator[ir.Atom]:
    """The weights of a loss, as in `(losses * weights).sum() / weights.sum()`."""
    nodes = ir.nodes_by_primitive(graph.jaxpr.jaxpr)
    for eqn in (graph.eqns[node] for node in nodes.get("reduce_sum", ())):
        (terms,) = eqn.invars
        if ir.size(eqn.outvars[0]) > 1 and not ir.has_dtype(terms, jnp.integer):
            continue
        product = graph.producer(terms)
        yield from product.invars if product and product.primitive.name == "mul" else [terms]
    # A gradient without the loss has only their product with the loss's cotangent.
    for eqn in (graph.eqns[node] for node in nodes.get("mul", ())):
        for cotangent, other in (eqn.invars, eqn.invars[::-1]):
            maker = graph.producer(cotangent)
            if maker and maker.primitive.name == "broadcast_in_dim" and ir.size(maker.invars[0]) == 1:
                yield from [other] if ir.is_backward(eqn) else []


def _scanned_zeros(graph: Graph) -> Iterator[ir.Var]:
    """What a scan steps through, if that has zeros, as the gates of a loop over experts do."""
    if graph.outer is None or graph.outer[1].parent.primitive.name != "scan":
        return
    outer, body = graph.outer
    for position, var in zip(body.sources, graph.jaxpr.invars):
        stacked = body.parent.invars[position]
        if len(ir.shape(stacked)) > len(ir.shape(var)) and any(zero.masking for zero in outer.zero_where(stacked)):
            yield var
