"""Under explicit sharding, the equations that each device can run on its own shards, and the code that does so."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh

from jaxpasses import ir
from jaxpasses.analysis import axes, effects, families
from jaxpasses.analysis.axes import AxisTable
from jaxpasses.analysis.parts import Window

# The axes of the mesh over which one dimension is split.
Split = tuple[Any, ...]

_NESTING = ir.LOOPS | {"cond"}
_SHARDING_PARAMS = ("sharding", "out_sharding")


def explicit_mesh(jaxpr: ir.Jaxpr) -> AbstractMesh | None:
    """The one mesh of a program's types, if they tell how every value is split."""
    atoms = (atom for eqn in jaxpr.eqns for atom in (*eqn.invars, *eqn.outvars) if ir.is_array(atom))
    mesh = next((mesh for atom in atoms if (mesh := ir.aval(atom).sharding.mesh).explicit_axes), None)
    return mesh if mesh and mesh.size > 1 and mesh.explicit_axes == mesh.axis_names else None


class Shards:
    def __init__(self, mesh: AbstractMesh, table: AxisTable) -> None:
        self._mesh, self._table = mesh, table

    def needs_no_other_device(self, eqn: ir.Eqn) -> bool:
        if not effects.is_pure(eqn, differentiable=False) or not all(map(self._is_plain, (*eqn.invars, *eqn.outvars))):
            return False
        if eqn.primitive.name in _NESTING:
            return all(self._can_run(body.jaxpr) for body in ir.bodies(eqn)) and _passes_as_it_is(eqn)
        if eqn.primitive.name == "reshard":
            return all(not old or old == new for old, new in zip(_splits(eqn.invars[0]), _splits(eqn.outvars[0])))
        is_known = axes.has_rule(eqn) or eqn.primitive.name in families.RANDOM | families.VIEWS
        return is_known and not ir.bodies(eqn) and self._split_labels(eqn) is not None

    def run(self, eqns: Sequence[ir.Eqn], values: ir.Values) -> None:
        """Inside a `shard_map` over the whole mesh, replay such equations on the shards in `values`."""
        manual = jax.sharding.get_abstract_mesh()

        def on_shards(eqn: ir.Eqn) -> list[Any]:
            with jax.sharding.use_abstract_mesh(manual):
                return self._apply(eqn, values.read_all(eqn.invars))

        values.replay(eqns, on_shards)

    def _is_plain(self, atom: ir.Atom) -> bool:
        if not ir.is_array(atom) or not ir.has_static_shape(atom):
            return False
        sharding = ir.aval(atom).sharding
        return (sharding.mesh.empty or sharding.mesh == self._mesh) and not (
            sharding.spec.unreduced or sharding.spec.reduced
        )

    def _can_run(self, body: ir.Jaxpr) -> bool:
        return not body.consts and all(map(self.needs_no_other_device, body.eqns))

    def _split_labels(self, eqn: ir.Eqn) -> dict[int, Split] | None:
        """How each label is split. None if positions on different devices would meet."""
        signature = self._table[eqn]
        operands = [pair for x, names in zip(eqn.invars, signature.operands) for pair in zip(names, _splits(x))]
        results = [pair for x, names in zip(eqn.outvars, signature.results) for pair in zip(names, _splits(x))]
        found = {label: split for label, split in results if split and label is not None}
        agree = all(found.get(label, ()) == split for label, split in results)  # type: ignore[arg-type]
        agree &= all(found.get(label) == split for label, split in operands if split)  # type: ignore[arg-type]
        reach_all = all(label in names for label in found for names in signature.results)
        divide = all(signature.blocks[label] % self._count(split) == 0 for label, split in found.items())
        return found if agree and reach_all and divide else None

    def _count(self, split: Split) -> int:
        return math.prod(self._mesh.shape[axis] for axis in split)

    def _apply(self, eqn: ir.Eqn, operands: list[Any]) -> list[Any]:
        if eqn.primitive.name in _NESTING:
            return ir.bind_with_bodies(eqn, operands, [self._body(body.jaxpr) for body in ir.bodies(eqn)])
        if eqn.primitive.name == "reshard":
            return [self._own_part(operands[0], eqn.invars[0], _splits(eqn.outvars[0]))]
        found = self._split_labels(eqn) or {}
        for i, (atom, names) in enumerate(zip(eqn.invars, self._table[eqn].operands)):
            operands[i] = self._own_part(operands[i], atom, [() if x is None else found.get(x, ()) for x in names])
        plain = eqn.replace(params=eqn.params | {name: None for name in _SHARDING_PARAMS if name in eqn.params})
        return self._table.resize(plain, operands, {x: Fraction(1, self._count(split)) for x, split in found.items()})

    def _own_part(self, value: Any, atom: ir.Atom, wanted: Sequence[Split]) -> Any:
        """Cut this device's part out of each dimension that all devices hold whole."""
        for axis, (has, split) in enumerate(zip(_splits(atom), wanted)):
            if split and not has:
                value = Window(lax.axis_index(split), 1).take(value, axis, self._count(split))
        return value

    def _body(self, body: ir.Jaxpr) -> ir.Jaxpr:
        def run(*shards: Any) -> list[Any]:
            values = ir.Values.entering(body, shards)
            self.run(body.eqns, values)
            return values.read_all(body.outvars)

        return ir.trace(run, list(map(self._type_of_shard, body.invars)))

    def _type_of_shard(self, var: ir.Var) -> Any:
        sizes = [size // self._count(split) for size, split in zip(ir.shape(var), _splits(var))]
        sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
        return ir.aval(var).update(shape=tuple(sizes), sharding=sharding)


def _splits(atom: ir.Atom) -> list[Split]:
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
            if any(_splits(loop.test.outvars[0])):
                return False
    return all(_splits(outer) == [()] * (len(ir.shape(outer)) - len(ir.shape(x))) + _splits(x) for outer, x in pairs)
