"""Whether new indexing or reductions could make XLA add communication."""

from __future__ import annotations

import jax

from jaxpasses import ir
from jaxpasses.context import Context


def _mesh(eqn: ir.Eqn) -> jax.sharding.AbstractMesh:
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    return next((ir.aval(v).sharding.mesh for v in eqn.outvars if mesh.empty and ir.is_array(v)), mesh)


def is_partitioned(eqn: ir.Eqn, context: Context) -> bool:
    """Whether XLA may split the operands of `eqn` between devices, in ways that a jaxpr does not show."""
    mesh = _mesh(eqn)
    return is_partly_manual(eqn) if mesh.manual_axes else max(context.device_count, mesh.size) > 1


def is_partly_manual(eqn: ir.Eqn) -> bool:
    """In such a shard_map XLA adds collectives of its own, which every device must reach."""
    mesh = _mesh(eqn)
    return bool(mesh.manual_axes) and any(mesh.shape[a] > 1 for a in mesh.axis_names if a not in mesh.manual_axes)
