"""Update a stack in place while scanning over it. A part of `SplitStackedCarries`.

    scan(lambda layer: layer.at[i].set(x), xs=cache)   ->   scan(lambda cache, n: cache.at[n, i].set(x), carry=cache)

A scan writes all of its stacked results afresh. Legal when each is the matching input after some writes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.families import WRITES
from jaxpasses.context import Context

# The position of an input among a scan's stacked ones, and the writes that make a result of it.
_Chain = tuple[int, list[ir.Eqn]]


def carry_scanned_buffers(jaxpr: ir.Jaxpr, least_bytes: float, context: Context) -> ir.Jaxpr:
    builder = ir.Builder(jaxpr)
    for eqn in jaxpr.eqns:
        chains = _written_inputs(eqn, least_bytes) if eqn.primitive.name == "scan" else {}
        if chains:
            builder.emit(eqn.outvars, eqn.invars, functools.partial(_carry_buffers, eqn, chains), eqn)
        else:
            builder.keep(eqn)
        for _, writes in chains.values():
            context.applied(writes[0], "the stack that this scan steps through is written in place, not rebuilt")
    return builder.finish()


def _written_inputs(eqn: ir.Eqn, least_bytes: float) -> dict[int, _Chain]:
    """By position among the stacked results, those that are a stacked input with a small part changed."""
    body = eqn.params["jaxpr"]
    _, carries, inputs = ir.scan_operands(eqn, body.invars)
    results = body.outvars[len(carries) :]
    if not any(step.primitive.name in WRITES for step in body.eqns) or not all(map(ir.has_static_shape, eqn.outvars)):
        return {}
    graph = DependenceGraph.of(body)
    chains: dict[int, _Chain] = {}
    for position, atom in enumerate(results):
        writes: list[ir.Eqn] = []
        while (write := graph.definition(atom)) and write.primitive.name in WRITES:
            atom, writes = write.invars[0], [write, *writes]
        written = sum(ir.size(operand) for write in writes for operand in write.invars[1:])
        is_free = atom in inputs and all(inputs.index(atom) != other for other, _ in chains.values())
        pays = ir.nbytes(atom) >= least_bytes and 4 * written <= ir.size(atom)
        if writes and is_free and pays and ir.is_unsharded(atom):
            chains[position] = inputs.index(atom), writes
    return chains if eqn.params["length"] else {}


def _carry_buffers(eqn: ir.Eqn, chains: dict[int, _Chain], values: ir.Values) -> list[Any]:
    body = eqn.params["jaxpr"]
    consts, start, xs = ir.scan_operands(eqn, values.read_all(eqn.invars))
    owners = {write: position for position, (_, writes) in chains.items() for write in writes}
    carried = {source: position for position, (source, _) in chains.items()}

    def step(state: tuple[list[Any], dict[int, Any]], x: tuple[Any, list[Any]]) -> Any:
        (carry, stacks), (layer, slices) = (state[0], dict(state[1])), x

        def current(position: int) -> Any:
            return lax.dynamic_index_in_dim(stacks[position], layer, keepdims=False, allow_negative_indices=False)

        def rule(write: ir.Eqn) -> list[Any] | None:
            if (position := owners.get(write)) is None:
                return None
            stacks[position] = _write_layer(write, stacks[position], layer, inner.read_all(write.invars[1:]))
            return [current(position)]

        slices = [current(carried[i]) if i in carried else value for i, value in enumerate(slices)]
        inner = ir.Values.entering(body, [*consts, *carry, *slices])
        inner.replay(body.eqns, rule)
        results = inner.read_all(body.outvars)
        ys = [None if i in chains else y for i, y in enumerate(results[len(start) :])]
        return (results[: len(start)], stacks), ys

    stacks = {position: jnp.asarray(xs[source]) for source, position in carried.items()}
    steps = lax.iota(jnp.int32, eqn.params["length"]), [None if i in carried else x for i, x in enumerate(xs)]
    with ir.located_at(eqn):
        (carry, stacks), ys = ir.scan_like(eqn, step, (start, stacks), steps)
    return [*carry, *(stacks.get(i, y) for i, y in enumerate(ys))]


def _write_layer(write: ir.Eqn, stack: Any, layer: Any, operands: Sequence[Any]) -> Any:
    def widened(index: Any) -> Any:
        """Wide enough for the layer's number too."""
        index = jnp.asarray(index)
        return index if index.dtype.itemsize >= 4 else index.astype(jnp.int32)

    if write.primitive.name == "dynamic_update_slice":
        update, starts = jnp.asarray(operands[0]), list(map(widened, operands[1:]))
        starts.insert(0, layer.astype(starts[0].dtype))
        return lax.dynamic_update_slice(stack, update[None], starts, allow_negative_indices=False)
    indices, update, numbers = widened(operands[0]), operands[1], write.params["dimension_numbers"]
    layers = jnp.full((*indices.shape[:-1], 1), layer, indices.dtype)
    numbers = numbers._replace(
        inserted_window_dims=(0, *(axis + 1 for axis in numbers.inserted_window_dims)),
        scatter_dims_to_operand_dims=(0, *(axis + 1 for axis in numbers.scatter_dims_to_operand_dims)),
        operand_batching_dims=tuple(axis + 1 for axis in numbers.operand_batching_dims),
    )
    return ir.bind(write, [stack, jnp.concatenate([layers, indices], -1), update], dimension_numbers=numbers)[0]
