"""A gather or a scatter under `vmap` whose lanes all have the same index reads or writes one slice."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.rewriting import Hazard, Offer, Proposal, Site


def index_once(eqn: ir.Eqn, site: Site) -> Proposal:
    indexing, (operand, indices, *_) = ir.Indexing.of(eqn), eqn.invars
    rows = ir.shape(indices)[:-1]
    if not rows or len(indexing.batched) < len(rows) or not _has_equal_rows(indices, site.graph):
        return None
    if not all(ir.is_unsharded(atom) and ir.has_static_shape(atom) and ir.size(atom) for atom in eqn.invars):
        return None
    # For each axis of the operand that the one slice keeps, the axis of the old slices that runs along it.
    along_indices = [axis for axis in range(len(ir.shape(ir.slices_of(eqn)))) if axis not in indexing.window]
    lanes = {axis: along_indices[partner] for axis, partner in zip(indexing.batched, indexing.partners)}
    order = [old for _, old in sorted((indexing.spans() | lanes).items())]
    single = ir.Indexing(tuple(range(len(order))), indexing.dropped, indexing.indexed)

    def build(array: Any, indices: Any, *updates: Any) -> Any:
        index = jnp.asarray(indices)[(0,) * len(rows)]
        if updates:
            return ir.bind(
                eqn, [array, index, lax.transpose(updates[0], order)], dimension_numbers=single.for_scatter()
            )
        sizes = tuple(ir.shape(operand)[axis] if axis in lanes else n for axis, n in enumerate(ir.slice_sizes(eqn)))
        (taken,) = ir.bind(eqn, [array, index], dimension_numbers=single.for_gather(), slice_sizes=sizes)
        return lax.transpose(taken, [order.index(axis) for axis in range(len(order))])

    return Offer(build, eqn.invars, "all lanes have the same index here, so it names one slice", hazards=Hazard.INDEXES)


def _has_equal_rows(indices: ir.Atom, graph: Graph) -> bool:
    eqn = graph.producer(indices)
    joins_columns = (
        eqn and eqn.primitive.name == "concatenate" and eqn.params["dimension"] == len(ir.shape(indices)) - 1
    )
    columns = eqn.invars if eqn and joins_columns else [indices]
    return ir.count(ir.shape(indices)[:-1]) > 1 and all(graph.terms[column].uniform for column in columns)
