"""Carry the pieces of a stack, so that each is updated in place.

    loop(c: stack([f(c[0]), g(c[1])]))   ->   loop(a, b: f(a), g(b))

Legal when the loop only ever reads and writes single pieces, at constant indices. A cache that is stacked
over layers and scanned over them becomes a carry of that scan, for the same reason.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import effects
from jaxpasses.passes.loops.pieces import Pieces
from jaxpasses.passes.loops.scanned_stacks import carry_scanned_stacks
from jaxpasses.rewriting import Miss, Note, Offer, Pass, Rule, Site
from jaxpasses.rewriting.wording import named
from jaxpasses.targets import Target
from jaxpasses.targets.prices import buffers


@dataclasses.dataclass(frozen=True)
class SplitStackedCarries(Pass):
    """Split a carry that each iteration slices apart and stacks again.

    Attributes:
        min_gain: Copying a piece must take this many times what starting an operation does.
    """

    min_gain: float = 1.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")

    def _rules(self, target: Target) -> Sequence[Rule]:
        return [
            Rule(ir.LOOPS, _propose, self.min_gain, repeats=True),  # A piece may be a stack in its turn.
            Rule.for_each({"scan"}, carry_scanned_stacks, min_gain=self.min_gain),
        ]


def _propose(site: Site) -> Iterator[Offer | Miss]:
    for loop in map(ir.Loop, site.matches):
        # XLA drops a piece that nothing reads, and with it a callback that makes that piece.
        if not loop.lanes and not effects.has_undeclared_effect(loop.eqn):
            yield from _split_carries(loop, site)


def _split_carries(loop: ir.Loop, site: Site) -> Iterator[Offer | Miss]:
    bodies = [Pieces(site.graph.enter(body)) for body in ir.bodies(loop.eqn)]
    axes: dict[int, int] = {}
    notes = []
    for carry in loop.carries:
        for axis, maker in _ways_to_split(loop, carry, bodies[-1], site):
            extended = _extended(bodies, carry, axis)
            if isinstance(extended, list):
                axes[carry.number], bodies, shape = axis, extended, list(ir.shape(carry.old))
                notes.append(Note(maker, f"the carry {shape} became {shape[axis]} carries, updated in place"))
                break
            if maker.primitive.name in ("stack", "concatenate"):
                reason = f"this carry is copied on every iteration, because {named(extended)} needs it whole"
                yield Miss(reason, at=maker)
    if axes:
        yield Offer(functools.partial(_split_loop, loop, axes, bodies), loop.eqn.invars, at=loop.eqn, notes=notes)


def _ways_to_split(loop: ir.Loop, carry: ir.Carry, body: Pieces, site: Site) -> Iterator[tuple[int, ir.Eqn]]:
    """Each axis that is worth splitting, with the equation that puts the pieces together."""
    if not ir.is_unsharded(carry.old) or not ir.has_static_shape(carry.old):
        return
    for axis, maker, _ in body.makers(carry.new):
        count = ir.shape(carry.old)[axis]
        gain = buffers.splitting(carry.old, count, loop.body, site.target)
        if 1 < count <= buffers.MOST_PIECES and site.pays(gain):
            yield axis, maker


def _extended(bodies: Sequence[Pieces], carry: ir.Carry, axis: int) -> list[Pieces] | ir.Eqn:
    """The loop's bodies with one more carry split, or the equation that needs it whole."""
    trials = [bodies[-1].splitting(carry.old, axis, result=carry.number)]
    if carry.tested is not None:
        trials.insert(0, bodies[0].splitting(carry.tested, axis))
    obstacles = [trial for trial in trials if not isinstance(trial, Pieces)]
    return obstacles[0] if obstacles else [trial for trial in trials if isinstance(trial, Pieces)]


def _split_loop(loop: ir.Loop, axes: dict[int, int], bodies: Sequence[Pieces], *operands: Any) -> list[Any]:
    """Between iterations a split carry is a list of pieces without the axis; within one they keep it."""
    test_constants, constants, start, stacked = loop.split(operands)

    def enter(carry: Sequence[Any]) -> list[Any]:
        return [[jnp.expand_dims(piece, axes[i]) for piece in x] if i in axes else x for i, x in enumerate(carry)]

    def leave(results: Sequence[Any]) -> list[Any]:
        return [[jnp.squeeze(piece, axes[i]) for piece in x] if i in axes else x for i, x in enumerate(results)]

    def test(carry: list[Any]) -> Any:
        return bodies[0].run([*test_constants, *enter(carry)])[0]

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        results = leave(bodies[-1].run([*constants, *enter(carry), *slices]))
        return results[: len(start)], results[len(start) :]

    with ir.located_at(loop.eqn):
        pieces = [list(jnp.unstack(x, axis=axes[i])) if i in axes else x for i, x in enumerate(start)]
        carry, rows = loop.rebuild(step, pieces, stacked, test)
        return [jnp.stack(x, axes[i]) if i in axes else x for i, x in enumerate(carry)] + rows
