"""Run the work of a `Restriction` on a window or on some rows."""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.axes import Axes
from jaxpasses.analysis.demand.restriction import Restriction, cut_axes, cut_operands
from jaxpasses.emit.moving import contract
from jaxpasses.emit.parts import Rows, Window
from jaxpasses.emit.resizing import resize


def on_window(work: Restriction, values: ir.Values, window: Window) -> list[Any]:
    """The wanted values within a window of the one cut axis. `values` holds the inputs and the whole nodes."""
    (count,) = work.counts
    blocks = [window.take(values[var], axis or 0, count) for var, (axis,) in work.taken]
    return _run(work, values, blocks, window.size)


def on_rows(work: Restriction, values: ir.Values, rows: Rows) -> list[Any]:
    """The wanted values on some rows. Each has the rows as its first axis, and lacks the cut axes."""
    blocks = [rows.take(values[var], axes, work.counts) for var, axes in work.taken]
    places: list[Any] = [axes for _, axes in work.wanted]
    if len(work.counts) > 1:
        # The rows form no rectangle, so the work is cut down to one of them and batched again.
        results = jax.vmap(lambda *blocks: _run(work, values, blocks, 1), axis_size=rows.size)(*blocks)
        return [lax.squeeze(result, [axis + 1 for axis in axes]) for result, axes in zip(results, places)]
    joined = [_join(stack, axis or 0) for stack, (_, (axis,)) in zip(blocks, work.taken)]
    results = _run(work, values, joined, rows.size)
    return [jnp.moveaxis(result, axis, 0) for result, (axis,) in zip(results, places)]


def _run(work: Restriction, values: ir.Values, blocks: Sequence[Any], size: int) -> list[Any]:
    parts: dict[tuple[Any, Axes], Any] = dict(zip(work.taken, blocks, strict=True))

    def part(atom: ir.Atom, axes: Axes) -> Any:
        is_cut = isinstance(atom, ir.Var) and (atom, axes) in parts
        return parts[atom, axes] if is_cut else values.read(atom)

    graph, rank = work.graph, len(work.counts)
    for node, cut in work.partial:
        eqn = graph.eqns[node]
        signature, reads = graph.axes[eqn], cut_operands(eqn, cut, graph)
        operands = [part(atom, cut_axes(labels, cut, rank)) for atom, labels in reads]
        scales = {label: Fraction(size, work.counts[i]) for label, i in cut.items()}
        with ir.located_at(eqn):
            if [atom for atom, _ in reads] == list(eqn.invars):
                results = resize(graph.axes, eqn, operands, scales)
            else:
                results = [contract(eqn, operands, [labels for _, labels in reads], signature.results[0])]
        for var, labels, result in zip(eqn.outvars, signature.results, results):
            parts[var, cut_axes(labels, cut, rank)] = result
    return [part(atom, axes) for atom, axes in work.wanted]


def _join(blocks: Any, axis: int) -> Any:
    return lax.collapse(jnp.moveaxis(blocks, 0, axis), axis, axis + 2)
