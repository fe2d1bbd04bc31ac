"""A scan stacks only the rows of its outputs that are read. It carries them, and writes each on its own trip."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.spans import WHOLE, Part, Span
from jaxpasses.passes.parts import cuts
from jaxpasses.passes.parts.cuts import Cut, Request
from jaxpasses.passes.parts.taking import Places, first
from jaxpasses.targets import parts as prices


def fewer_rows(request: Request) -> Cut | None:
    eqn, loop = request.eqn, ir.Loop(request.eqn)
    carried = len(loop.carries)
    spans = {i: span for i in range(len(loop.rows)) if (span := _rows_read(request, carried + i))}
    if not spans:
        return cuts.along_labels(request)
    # The last row of what is also carried is the final carry.
    last = Span(loop.length, 0 if eqn.params["reverse"] else loop.length - 1, 1)
    news = [carry.new for carry in loop.carries]
    finals = {i: news.index(loop.rows[i]) for i, span in spans.items() if span == last and loop.rows[i] in news}
    kept = {i: span for i, span in spans.items() if i not in finals}
    branches = {i: prices.is_worth_a_branch(loop, i, request.target) for i in kept}

    def build(places: Places, *operands: Any) -> list[Any]:
        _, constants, start, stacked = loop.split(operands)

        def step(state: Any, inputs: Any) -> Any:
            (carry, buffers), (trip, slices) = state, inputs
            results = ir.evaluate(loop.body, [*constants, *carry, *slices])
            rows = results[carried:]
            buffers = {
                i: _write(buffers[i], rows[i], trip - first(span, places), span, branches[i])
                for i, span in kept.items()
            }
            return (results[:carried], buffers), {i: row for i, row in enumerate(rows) if i not in spans}

        empty = {i: lax.broadcast(ir.full_like(loop.rows[i], 0), [span.size]) for i, span in kept.items()}
        (carry, buffers), whole = loop.rebuild(step, (start, empty), (lax.iota(jnp.int32, loop.length), stacked))
        stacks = whole | buffers | {i: lax.expand_dims(carry[number], [0]) for i, number in finals.items()}
        results = [*carry, *(stacks[i] for i in range(len(loop.rows)))]
        return [result for result, part in zip(results, request.wanted) if part is not None]

    made = [None if part is None else Part.of({0: spans.get(i - carried)}) for i, part in enumerate(request.wanted)]
    count = max(span.size for span in spans.values())
    return Cut(
        made,
        [(atom, WHOLE) for atom in eqn.invars],
        build,
        saving=functools.partial(prices.not_stacking, loop, {i: span.size for i, span in spans.items()}, branches),
        remark=f"a scan stacks {count} of its {loop.length} rows",
    )


def _rows_read(request: Request, result: int) -> Span | None:
    span = request.plain_span(0, result)
    span = span and (span.fixed() if span.dims else span)
    return span if span and span.size < span.count else None


def _write(buffer: Any, row: Any, offset: Any, span: Span, branches: bool) -> Any:
    is_read = (offset >= 0) & (offset < span.extent) & (offset % span.step == 0)

    def written() -> Any:
        return lax.dynamic_update_index_in_dim(buffer, row, offset // span.step, 0, allow_negative_indices=False)

    return lax.cond(is_read, written, lambda: buffer) if branches else lax.select(is_read, written(), buffer)
