"""Which operands of arithmetic are masks: flags, and inputs that the program uses as a mask of floats is used."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks import finding
from jaxpasses.analysis.views import Step

_SAME_ZEROS = Step.REARRANGE | Step.SLICE | Step.CAST | Step.COPY


class SparseValues:
    """A guess that proves wrong costs little, since new code counts the zeros before it relies on them."""

    def __init__(self, graph: Graph, with_zeros: Iterable[ir.Var]) -> None:
        """`with_zeros` are inputs that are known to have zeros."""
        sources = (graph.view(atom, _SAME_ZEROS).source for atom in _weighing(graph))
        self._weights = set(ir.variables(sources)).intersection(graph.jaxpr.invars).union(with_zeros)

    def mask_of(self, atom: ir.Atom, graph: Graph) -> finding.Placed | None:
        if not isinstance(atom, ir.Var):
            return None
        if graph.range(atom).is_flag:
            return None if graph.terms[atom].uniform else finding.flags_in(atom, graph)
        if self._weights and graph.view(atom, _SAME_ZEROS).source in self._weights:
            return finding.not_zero(atom, graph)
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
