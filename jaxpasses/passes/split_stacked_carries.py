"""Carry the pieces of a stack, so that each is updated in place.

    loop(c: stack([f(c[0]), g(c[1])]))   ->   loop(a, b: f(a), g(b))

Legal when the loop only ever reads and writes single pieces, at constant indices. A cache that is stacked
over layers and scanned over them becomes a carry of that scan, for the same reason.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import cost, effects
from jaxpasses.context import Context
from jaxpasses.passes._base import Pass
from jaxpasses.passes._layer_scan import carry_scanned_buffers
from jaxpasses.passes._pieces import Pieces

_MOST_PIECES = 256


@dataclasses.dataclass(frozen=True)
class SplitStackedCarries(Pass):
    """Split a carry that each iteration slices apart and stacks again.

    Attributes:
        min_gain: Copying a piece must take this many times what starting an operation does.
    """

    min_gain: float = 1.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")

    def rewrite(self, jaxpr: ir.Jaxpr, context: Context) -> ir.Jaxpr:
        machine = cost.machine(context.platform)
        least_bytes = self.min_gain * machine.kernel / machine.byte

        def rewrite_body(jaxpr: ir.Jaxpr, _: ir.Scope) -> ir.Jaxpr:
            # A piece may be a stack in its turn.
            while (split := _split_loops(jaxpr, least_bytes, context)) is not jaxpr:
                jaxpr = ir.drop_dead_code(split)
            return carry_scanned_buffers(jaxpr, least_bytes, context)

        return ir.rewrite_everywhere(jaxpr, rewrite_body)


def _split_loops(jaxpr: ir.Jaxpr, least_bytes: float, context: Context) -> ir.Jaxpr:
    builder = ir.Builder(jaxpr)
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in ("scan", "while") and (plan := _plan(eqn, least_bytes, context)):
            builder.emit(eqn.outvars, eqn.invars, functools.partial(_split_loop, eqn, *plan), eqn)
        else:
            builder.keep(eqn)
    return builder.finish()


def _plan(eqn: ir.Eqn, least_bytes: float, context: Context) -> tuple[dict[int, int], list[Pieces]] | None:
    """The axis along which to split each of some carries, and how each body then runs."""
    bodies = ir.bodies(eqn)
    is_vmapped_while = len(bodies) > 1 and ir.shape(bodies[0].jaxpr.outvars[0])
    # XLA drops a piece that nothing reads, and with it a callback that makes that piece.
    if is_vmapped_while or effects.has_undeclared_effect(eqn):
        return None
    axes: dict[int, int] = {}
    plans = [Pieces(body.jaxpr) for body in bodies]
    for position, carry in ir.carries(eqn).items():
        var, result = eqn.outvars[carry], bodies[-1].jaxpr.outvars[carry]
        if not (ir.is_unsharded(var) and ir.has_static_shape(var)) or ir.nbytes(var) < 2 * least_bytes:
            continue
        for axis, maker, _ in plans[-1].makers(result):
            count = ir.shape(var)[axis]
            if not 1 < count <= _MOST_PIECES or ir.nbytes(var) < count * least_bytes:
                continue
            inputs = [body.jaxpr.invars[body.sources.index(position)] for body in bodies]
            trials = [
                plan.splitting(var, axis, result if plan is plans[-1] else None, carry)
                for plan, var in zip(plans, inputs)
            ]
            if obstacle := next((trial for trial in trials if not isinstance(trial, Pieces)), None):
                if maker.primitive.name in ("stack", "concatenate"):
                    use = f"{obstacle.primitive.name} at {ir.short_source(obstacle)}"
                    context.missed(maker, f"this carry is copied on every iteration, because {use} needs it whole")
                continue
            axes[carry], plans = axis, [trial for trial in trials if isinstance(trial, Pieces)]
            context.applied(maker, f"the carry {list(ir.shape(var))} became {count} carries, updated in place")
            break
    return (axes, plans) if axes else None


def _split_loop(eqn: ir.Eqn, axes: dict[int, int], plans: Sequence[Pieces], values: ir.Values) -> list[Any]:
    """Between iterations a split carry is a list of pieces without the axis; within one they keep it."""

    def enter(carry: Sequence[Any]) -> list[Any]:
        return [[jnp.expand_dims(piece, axes[i]) for piece in x] if i in axes else x for i, x in enumerate(carry)]

    def leave(results: Sequence[Any]) -> list[Any]:
        return [[jnp.squeeze(piece, axes[i]) for piece in x] if i in axes else x for i, x in enumerate(results)]

    def split(carry: Sequence[Any]) -> list[Any]:
        return [list(jnp.unstack(x, axis=axes[i])) if i in axes else x for i, x in enumerate(carry)]

    operands = values.read_all(eqn.invars)
    with ir.located_at(eqn):
        if eqn.primitive.name == "while":
            test_consts, body_consts, start = ir.while_operands(eqn, operands)
            results = lax.while_loop(
                lambda carry: plans[0].run([*test_consts, *enter(carry)])[0],
                lambda carry: leave(plans[1].run([*body_consts, *enter(carry)])),
                split(start),
            )
        else:
            consts, start, xs = ir.scan_operands(eqn, operands)

            def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
                results = leave(plans[0].run([*consts, *enter(carry), *x]))
                return results[: len(start)], results[len(start) :]

            carry, ys = ir.scan_like(eqn, step, split(start), xs)
            results = [*carry, *ys]
        return [jnp.stack(x, axes[i]) if i in axes else x for i, x in enumerate(results)]
