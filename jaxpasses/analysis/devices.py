"""How many devices a program runs on, and whether new indexing or reductions could make XLA add communication."""

from __future__ import annotations

from typing import Any

import jax

from jaxpasses import ir


def _mesh(eqn: ir.Eqn) -> jax.sharding.AbstractMesh:
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    return next((ir.aval(v).sharding.mesh for v in eqn.outvars if mesh.empty and ir.is_array(v)), mesh)


def is_partitioned(eqn: ir.Eqn, device_count: int) -> bool:
    """Whether XLA may split the operands of `eqn` between devices, in ways that a jaxpr does not show."""
    mesh = _mesh(eqn)
    return is_partly_manual(eqn) if mesh.manual_axes else max(device_count, mesh.size) > 1


def is_partly_manual(eqn: ir.Eqn) -> bool:
    """In such a shard_map XLA adds collectives of its own, which every device must reach."""
    mesh = _mesh(eqn)
    return bool(mesh.manual_axes) and any(mesh.shape[a] > 1 for a in mesh.axis_names if a not in mesh.manual_axes)


def device_count(jaxpr: ir.Jaxpr, arguments: Any) -> int:
    """How many devices the function would run on, as far as can be told without lowering it."""
    shardings = [getattr(leaf, "sharding", leaf) for leaf in jax.tree.leaves(arguments)]
    counts = [sharding.num_devices for sharding in shardings if isinstance(sharding, jax.sharding.Sharding)]
    meshes = [eqn.params.get("mesh") or getattr(eqn.params.get("sharding"), "mesh", None) for eqn in ir.walk(jaxpr)]
    return max(1, *counts, *(getattr(mesh, "size", 1) for mesh in [*meshes, jax.sharding.get_abstract_mesh()]))
