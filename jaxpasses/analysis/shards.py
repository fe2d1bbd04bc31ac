"""Under explicit sharding, the equations that each device can run on its own shards."""

from __future__ import annotations

import math
from typing import Any

from jax.sharding import AbstractMesh

from jaxpasses import ir
from jaxpasses.analysis import axes, effects, families
from jaxpasses.analysis.axes import AxisTable

# The axes of the mesh over which one dimension is split.
Split = tuple[Any, ...]

NESTING = ir.LOOPS | {"cond"}


def explicit_mesh(jaxpr: ir.Jaxpr) -> AbstractMesh | None:
    """The one mesh of a program's types, if they tell how every value is split."""
    atoms = (atom for eqn in jaxpr.eqns for atom in (*eqn.invars, *eqn.outvars) if ir.is_array(atom))
    mesh = next((mesh for atom in atoms if (mesh := ir.aval(atom).sharding.mesh).explicit_axes), None)
    return mesh if mesh and mesh.size > 1 and mesh.explicit_axes == mesh.axis_names else None


class Shards:
    def __init__(self, mesh: AbstractMesh, table: AxisTable) -> None:
        self._mesh, self.table = mesh, table

    def needs_no_other_device(self, eqn: ir.Eqn) -> bool:
        if not effects.is_pure(eqn, differentiable=False) or not all(map(self._is_plain, (*eqn.invars, *eqn.outvars))):
            return False
        if eqn.primitive.name in NESTING:
            return all(self._can_run(body.jaxpr) for body in ir.bodies(eqn)) and _passes_as_it_is(eqn)
        if eqn.primitive.name == "reshard":
            return all(not old or old == new for old, new in zip(splits(eqn.invars[0]), splits(eqn.outvars[0])))
        is_known = axes.has_rule(eqn) or eqn.primitive.name in families.RANDOM | families.VIEWS
        return is_known and not ir.bodies(eqn) and self.split_labels(eqn) is not None

    def _is_plain(self, atom: ir.Atom) -> bool:
        if not ir.is_array(atom) or not ir.has_static_shape(atom):
            return False
        sharding = ir.aval(atom).sharding
        return (sharding.mesh.empty or sharding.mesh == self._mesh) and not (
            sharding.spec.unreduced or sharding.spec.reduced
        )

    def _can_run(self, body: ir.Jaxpr) -> bool:
        return not body.consts and all(map(self.needs_no_other_device, body.eqns))

    def split_labels(self, eqn: ir.Eqn) -> dict[int, Split] | None:
        """How each label is split. None if positions on different devices would meet."""
        signature = self.table[eqn]
        operands = [pair for x, names in zip(eqn.invars, signature.operands) for pair in zip(names, splits(x))]
        results = [pair for x, names in zip(eqn.outvars, signature.results) for pair in zip(names, splits(x))]
        found = {label: split for label, split in results if split and label is not None}
        agree = all(found.get(label, ()) == split for label, split in results)  # type: ignore[arg-type]
        agree &= all(found.get(label) == split for label, split in operands if split)  # type: ignore[arg-type]
        reach_all = all(label in names for label in found for names in signature.results)
        divide = all(signature.blocks[label] % self.count(split) == 0 for label, split in found.items())
        return found if agree and reach_all and divide else None

    def count(self, split: Split) -> int:
        return math.prod(self._mesh.shape[axis] for axis in split)


def splits(atom: ir.Atom) -> list[Split]:
    parts = [*ir.aval(atom).sharding.spec.partitions, *[None] * len(ir.shape(atom))][: len(ir.shape(atom))]
    return [() if part is None else part if isinstance(part, tuple) else (part,) for part in parts]


def _passes_as_it_is(eqn: ir.Eqn) -> bool:
    """Whether no value is split anew on its way into or out of a body, and all devices agree on the way."""
    bodies, loop = [body.jaxpr for body in ir.bodies(eqn)], ir.Loop.of(eqn)
    if loop is None:
        pairs = [pair for x in bodies for pair in zip((*eqn.invars[1:], *eqn.outvars), (*x.invars, *x.outvars))]
    else:
        tested, constants, carry, stacked = loop.split(eqn.invars)
        pairs = [*zip([*constants, *carry, *stacked], loop.body.invars), *zip(eqn.outvars, loop.body.outvars)]
        pairs += [(one.old, one.new) for one in loop.carries]
        if loop.test:
            pairs += zip([*tested, *carry], loop.test.invars)
            if any(splits(loop.test.outvars[0])):
                return False
    return all(splits(outer) == [()] * (len(ir.shape(outer)) - len(ir.shape(x))) + splits(x) for outer, x in pairs)
