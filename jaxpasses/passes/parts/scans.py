"""A scan stacks only the rows of its outputs that are read. It carries them, and writes each on its own trip."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.demand.spans import WHOLE, Part, Span
from jaxpasses.passes.parts import cuts, taking
from jaxpasses.passes.parts.cuts import Cut, Request
from jaxpasses.passes.parts.taking import Places, first
from jaxpasses.targets.prices import parts as prices


def fewer_rows(request: Request) -> Cut | None:
    eqn, loop = request.eqn, ir.Loop(request.eqn)
    carried = len(loop.carries)
    parts = {i: part for i in range(len(loop.rows)) if (part := _rows_read(request, carried + i))}
    if not parts:
        return cuts.along_labels(request)
    # The last row of what is also carried is the final carry.
    last = Part.of({0: Span(loop.length, 0 if eqn.params["reverse"] else loop.length - 1, 1)})
    news = [carry.new for carry in loop.carries]
    finals = {i: news.index(loop.rows[i]) for i, part in parts.items() if part == last and loop.rows[i] in news}
    kept = {i: part for i, part in parts.items() if i not in finals}
    branches = {i: not part.rows and prices.is_worth_a_branch(loop, i, request.target) for i, part in kept.items()}

    def build(places: Places, *operands: Any) -> list[Any]:
        _, constants, start, stacked = loop.split(operands)

        def keep(i: int, buffer: Any, row: Any, trip: Any) -> Any:
            if kept[i].rows:
                return _pick(buffer, row, trip, kept[i], places)
            span = kept[i].by_axis[0]
            return _write(buffer, row, trip - first(span, places), span, branches[i])

        def step(state: Any, inputs: Any) -> Any:
            (carry, buffers), (trip, slices) = state, inputs
            results = ir.evaluate(loop.body, [*constants, *carry, *slices])
            rows = results[carried:]
            buffers = {i: keep(i, buffer, rows[i], trip) for i, buffer in buffers.items()}
            return (results[:carried], buffers), {i: row for i, row in enumerate(rows) if i not in parts}

        empty = {i: _zeros(eqn.outvars[carried + i], part) for i, part in kept.items()}
        (carry, buffers), whole = loop.rebuild(step, (start, empty), (lax.iota(jnp.int32, loop.length), stacked))
        stacks = whole | buffers | {i: lax.expand_dims(carry[number], [0]) for i, number in finals.items()}
        results = [*carry, *(stacks[i] for i in range(len(loop.rows)))]
        return [result for result, part in zip(results, request.wanted) if part is not None]

    sizes = {i: round(part.share * loop.length) for i, part in parts.items()}
    return Cut(
        [None if part is None else parts.get(i - carried, WHOLE) for i, part in enumerate(request.wanted)],
        [(atom, WHOLE) for atom in eqn.invars],
        build,
        takes_rows=True,
        saving=functools.partial(prices.not_stacking, loop, sizes, branches),
        remark=f"a scan keeps {max(*sizes.values(), 1)} of its {loop.length} rows",
    )


def _rows_read(request: Request, result: int) -> Part | None:
    span, part = request.plain_span(0, result), request.wanted[result]
    if span is None or part is None:
        return None
    # One trip for each lane, as with sequences of different lengths, takes no more room than one row.
    if span.dims and span.size == 1 and not span.overhangs and round(part.share * span.count) <= 1:
        return part
    return Part.of({0: span.fixed() if span.dims else span})


def _zeros(stack: ir.Var, part: Part) -> Any:
    return lax.full_like(ir.full_like(stack, 0), 0, shape=[*part.rows.values(), *cuts.shape_of(stack, part)])


def _pick(buffer: Any, row: Any, trip: Any, part: Part, places: Places) -> Any:
    """Each of the rows of the part keeps what its own trip gives."""
    span, within_row = part.by_axis[0], part.having({0: None})
    fresh = taking.take(lax.expand_dims(row, [0]), within_row, places)

    def pick(places: Places, old: Any, new: Any) -> list[Any]:
        return [lax.select(first(span, places) == trip, new, old)]

    return taking.for_each_row(pick, [(buffer, part.rows), (fresh, within_row.rows)], [part], part.origins, places)[0]


def _write(buffer: Any, row: Any, offset: Any, span: Span, branches: bool) -> Any:
    is_read = (offset >= 0) & (offset < span.extent) & (offset % span.step == 0)

    def written() -> Any:
        return lax.dynamic_update_index_in_dim(buffer, row, offset // span.step, 0, allow_negative_indices=False)

    return lax.cond(is_read, written, lambda: buffer) if branches else lax.select(is_read, written(), buffer)
