"""Update a stack in place while scanning over it. A part of `SplitStackedCarries`.

    scan(lambda layer: layer.at[i].set(x), xs=cache)   ->   scan(lambda cache, n: cache.at[n, i].set(x), carry=cache)

A scan writes all of its stacked results afresh. Legal when each is the matching input after some writes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.families import WRITES
from jaxpasses.rewriting import Note, Offer, Site
from jaxpasses.targets.prices import buffers


class _Chain(NamedTuple):
    """The writes that make a stacked result out of a stacked input, with the places of both among their kind."""

    source: int
    writes: list[ir.Eqn]
    result: int


def carry_scanned_stacks(scan: ir.Eqn, site: Site) -> Offer | None:
    loop = ir.Loop(scan)
    if not all(map(ir.has_static_shape, scan.outvars)) or loop.length == 0:
        return None
    chains = _written_inputs(loop, site)
    if not chains:
        return None
    remark = "the stack that this scan steps through is written in place, not rebuilt"
    notes = [Note(chain.writes[0], remark) for chain in chains]
    return Offer(functools.partial(_carry_stacks, loop, chains), scan.invars, notes=notes)


def _written_inputs(loop: ir.Loop, site: Site) -> list[_Chain]:
    """The stacked results that are a stacked input with a small part changed."""
    graph = site.graph.enter(ir.bodies(loop.eqn)[0])
    chains: dict[ir.Atom, _Chain] = {}
    for position, atom in enumerate(loop.rows):
        writes: list[ir.Eqn] = []
        while (write := graph.producer(atom)) and write.primitive.name in WRITES:
            atom, writes = write.invars[0], [write, *writes]
        if not writes or atom not in loop.slices or atom in chains or not ir.is_unsharded(atom):
            continue
        if site.pays(buffers.carrying(atom, writes, site.target)):
            chains[atom] = _Chain(loop.slices.index(atom), writes, position)
    return list(chains.values())


def _carry_stacks(loop: ir.Loop, chains: Sequence[_Chain], *operands: Any) -> list[Any]:
    _, constants, start, stacked = loop.split(operands)
    source_of_write = {write: chain.source for chain in chains for write in chain.writes}
    source_of_result = {chain.result: chain.source for chain in chains}

    def step(state: tuple[list[Any], dict[int, Any]], x: tuple[Any, list[Any]]) -> Any:
        carry, stacks = state[0], dict(state[1])
        layer, slices = x

        def current(source: int) -> Any:
            return lax.dynamic_index_in_dim(stacks[source], layer, keepdims=False, allow_negative_indices=False)

        def write_in_place(write: ir.Eqn) -> list[Any] | None:
            if (source := source_of_write.get(write)) is None:
                return None
            stacks[source] = _write_layer(write, stacks[source], layer, values.read_all(write.invars[1:]))
            return [current(source)]

        slices = [current(i) if i in stacks else value for i, value in enumerate(slices)]
        values = ir.Values.entering(loop.body, [*constants, *carry, *slices])
        values.replay(loop.body.eqns, write_in_place)
        rows = [None if i in source_of_result else values.read(atom) for i, atom in enumerate(loop.rows)]
        return (values.read_all(carried.new for carried in loop.carries), stacks), rows

    stacks = {chain.source: jnp.asarray(stacked[chain.source]) for chain in chains}
    others = [None if i in stacks else x for i, x in enumerate(stacked)]
    with ir.located_at(loop.eqn):
        (carry, stacks), rows = loop.rebuild(step, (start, stacks), (lax.iota(jnp.int32, loop.length), others))
    return [*carry, *(stacks[source_of_result[i]] if i in source_of_result else y for i, y in enumerate(rows))]


def _write_layer(write: ir.Eqn, stack: Any, layer: Any, operands: Sequence[Any]) -> Any:
    def widened(index: Any) -> Any:
        """Wide enough for the layer's number too."""
        index = jnp.asarray(index)
        return index if index.dtype.itemsize >= 4 else index.astype(jnp.int32)

    if write.primitive.name == "dynamic_update_slice":
        update, starts = jnp.asarray(operands[0]), list(map(widened, operands[1:]))
        starts.insert(0, layer.astype(starts[0].dtype))
        return lax.dynamic_update_slice(stack, update[None], starts, allow_negative_indices=False)
    indices, update = widened(operands[0]), operands[1]
    layers = jnp.full((*indices.shape[:-1], 1), layer, indices.dtype)
    within = ir.Indexing.of(write).renumbered(lambda axis: axis + 1)
    indexing = dataclasses.replace(within, dropped=(0, *within.dropped), indexed=(0, *within.indexed))
    indices = jnp.concatenate([layers, indices], -1)
    return ir.bind(write, [stack, indices, update], dimension_numbers=indexing.for_scatter())[0]
