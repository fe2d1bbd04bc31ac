"""The code of a loop over blocks."""

from __future__ import annotations

from typing import Any

import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.emit.parts import Window
from jaxpasses.passes.tiling.planning import BlockLoop, Span


def run(loop: BlockLoop, size: int, values: ir.Values, graph: Graph) -> list[Any]:
    """A loop's outputs, from blocks of `size` positions and a last, shorter one."""
    cuts = {var: step.cut for step in loop.steps for var in step.cut.eqn.outvars}
    state = [
        cuts[var].first_total(values) if cuts[var].reduces else ir.with_weak_type(ir.full_like(var, 0), False)
        for var in loop.outputs
    ]
    state = [ir.varying_like(start, [var]) for start, var in zip(state, loop.outputs)]

    def one_block(state: list[Any], start: Any, size: int = size) -> list[Any]:
        return _block(loop, Window(start, size), dict(zip(loop.outputs, state)), values, graph)

    blocks, rest = divmod(loop.count, size)
    state = lax.fori_loop(np.int32(0), np.int32(blocks), lambda i, state: one_block(state, i * size), state)
    if rest:
        state = one_block(state, np.int32(blocks * size), rest)
    return [ir.with_weak_type(x.astype(ir.dtype(var)), ir.aval(var).weak_type) for x, var in zip(state, loop.outputs)]


def _block(loop: BlockLoop, block: Window, state: dict[ir.Var, Any], values: ir.Values, graph: Graph) -> list[Any]:
    # By value, axis and unit: a part, and how far its start lies from the block's.
    parts: dict[tuple[ir.Var, int, int], tuple[Any, int]] = {}

    def window(span: Span) -> Window:
        start = block.start * span.unit
        return Window(start + span.low if span.low else start, block.size * span.unit + span.high - span.low)

    def part(atom: ir.Atom, axis: int | None, span: Span | None) -> Any:
        if axis is None or span is None:
            return values.read(atom)
        if isinstance(atom, ir.Var) and (atom, axis, span.unit) in parts:
            made, low = parts[atom, axis, span.unit]
            return Window(span.low - low, window(span).size).take(made, axis, made.shape[axis])
        return window(span).take(values.read(atom), axis, ir.shape(atom)[axis])

    for cut, span, reads in loop.steps:
        with ir.located_at(cut.eqn):
            operands = list(map(part, cut.eqn.invars, cut.operands, reads))
            if cut.reduces:
                state[cut.eqn.outvars[0]] = cut.next_total(state[cut.eqn.outvars[0]], operands)
                continue
            for (var, axis), result in zip(cut.made, cut.apply(operands, window(span), graph)):
                parts[var, axis, span.unit] = result, span.low
                if var in state and span.unit * loop.count == ir.shape(var)[axis]:
                    own = Span(span.unit)
                    state[var] = window(own).put(state[var], axis, ir.with_weak_type(part(var, axis, own), False))
    return list(state.values())
