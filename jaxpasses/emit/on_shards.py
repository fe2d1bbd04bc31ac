"""Inside a `shard_map` over the whole mesh, replay equations that need no other device."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.shards import NESTING, Shards, Split, splits
from jaxpasses.emit.parts import Window
from jaxpasses.emit.resizing import resize

_SHARDING_PARAMS = ("sharding", "out_sharding")


def replay(shards: Shards, eqns: Sequence[ir.Eqn], values: ir.Values) -> None:
    manual = jax.sharding.get_abstract_mesh()

    def on_shards(eqn: ir.Eqn) -> list[Any]:
        with jax.sharding.use_abstract_mesh(manual):
            return _apply(shards, eqn, values.read_all(eqn.invars))

    values.replay(eqns, on_shards)


def _apply(shards: Shards, eqn: ir.Eqn, operands: list[Any]) -> list[Any]:
    if eqn.primitive.name in NESTING:
        return ir.bind_with_bodies(eqn, operands, [_body(shards, body.jaxpr) for body in ir.bodies(eqn)])
    if eqn.primitive.name == "reshard":
        return [_own_part(shards, operands[0], eqn.invars[0], splits(eqn.outvars[0]))]
    found = shards.split_labels(eqn) or {}
    for i, (atom, labels) in enumerate(zip(eqn.invars, shards.table[eqn].operands)):
        wanted = [() if label is None else found.get(label, ()) for label in labels]
        operands[i] = _own_part(shards, operands[i], atom, wanted)
    plain = eqn.replace(params=eqn.params | {name: None for name in _SHARDING_PARAMS if name in eqn.params})
    scales = {label: Fraction(1, shards.count(split)) for label, split in found.items()}
    return resize(shards.table, plain, operands, scales)


def _own_part(shards: Shards, value: Any, atom: ir.Atom, wanted: Sequence[Split]) -> Any:
    """Cut this device's part out of each dimension that all devices hold whole."""
    for axis, (has, split) in enumerate(zip(splits(atom), wanted)):
        if split and not has:
            value = Window(lax.axis_index(split), 1).take(value, axis, shards.count(split))
    return value


def _body(shards: Shards, body: ir.Jaxpr) -> ir.Jaxpr:
    def run(*own: Any) -> list[Any]:
        values = ir.Values.entering(body, own)
        replay(shards, body.eqns, values)
        return values.read_all(body.outvars)

    return ir.trace(run, [_type_of_shard(shards, var) for var in body.invars])


def _type_of_shard(shards: Shards, var: ir.Var) -> Any:
    sizes = [size // shards.count(split) for size, split in zip(ir.shape(var), splits(var))]
    sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    return ir.aval(var).update(shape=tuple(sizes), sharding=sharding)
