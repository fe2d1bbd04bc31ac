"""Work out constant indices ahead of time."""

from __future__ import annotations

import jax
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph

# Indices that take more equations than this are not worked out ahead of time.
_LONGEST_FOLDING = 32


def folded(indices: ir.Var, graph: Graph) -> np.ndarray | None:
    if indices not in graph.constants:
        return None
    eqns = [graph.eqns[node] for node in sorted(graph.order.ancestors(graph.order.producers([indices])))]
    constants = ir.constants(graph.jaxpr)
    is_traced = any(isinstance(constants[var], jax.core.Tracer) for var in ir.free_variables(eqns, [indices]))
    if is_traced or sum(map(ir.code_size, eqns)) > _LONGEST_FOLDING:
        return None

    def compute() -> jax.Array:
        values = ir.Values(constants)
        values.replay(eqns)
        return values[indices]

    return np.asarray(jax.jit(compute).lower().compile()())
