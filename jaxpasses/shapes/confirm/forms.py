"""What is left of an equation once the ways in which JAX may spell it are taken out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.shapes.confirm import views

Shape = tuple[int, ...]

NOTHING_TO_REDUCE = "nothing to reduce"

# Parameters that a normal form spells in its own way, and hints that change no element.
_ACCOUNTED_FOR = frozenset(
    "axes dimension_numbers slice_sizes indices_are_sorted unique_indices weak_type sharding out_sharding".split()
)


def other_parameters(params: dict[str, Any]) -> list[str]:
    return sorted(params.keys() - _ACCOUNTED_FOR)


def known_picks(
    name: str, operands: Sequence[Any], params: dict[str, Any], shapes: Sequence[Shape]
) -> views.Picks | None:
    """The evenly spaced places that an equation reads or writes, if the sizes alone decide them."""
    if name == "pad" and all(low >= 0 and high >= 0 for low, high, _ in params["padding_config"]):
        config = params["padding_config"]
        return views.Picks([low for low, _, _ in config], [{axis: entry[2] + 1} for axis, entry in enumerate(config)])
    if name in ("dynamic_slice", "dynamic_update_slice"):
        starts, window = (operands[1:], shapes[-1]) if name == "dynamic_slice" else (operands[2:], shapes[1])
        if all(isinstance(start, np.ndarray) for start in starts):
            clamped = [min(max(at.item(), 0), size - width) for at, size, width in zip(starts, shapes[0], window)]
            return views.Picks(clamped, [{axis: 1} for axis in range(len(window))])
    if (name == "gather" or name in families.SCATTERS) and isinstance(operands[1], np.ndarray):
        slices = shapes[-1] if name == "gather" else shapes[2]
        if math.prod(slices):
            return views.indexed_picks(params["dimension_numbers"], operands[1].reshape(shapes[1]), shapes[0], slices)
    return None


def are_distinct(places: views.Elements) -> bool:
    reach = 0
    for length, stride in sorted(places.runs, key=lambda run: abs(run[1])):
        if abs(stride) <= reach:
            return False
        reach += (length - 1) * abs(stride)
    return True


def without_unit_axes(name: str, params: dict[str, Any], shapes: Sequence[Shape]) -> Hashable:
    """How a reduction, product, gather or scatter treats its axes of other sizes than 1. None for other kinds."""
    wide = [[axis for axis, size in enumerate(shape) if size != 1] for shape in shapes]
    sizes = tuple(tuple(size for size in shape if size != 1) for shape in shapes)

    def places(operand: int, axes: Sequence[int]) -> tuple[int | None, ...]:
        return tuple(wide[operand].index(axis) if axis in wide[operand] else None for axis in axes)

    def pairs(left: Sequence[int], right: Sequence[int]) -> tuple[Any, ...]:
        return tuple(pair for pair in zip(places(0, left), places(1, right)) if pair[0] is not None)

    if name in families.REDUCTIONS:
        runs = itertools.groupby(wide[0], lambda axis: axis in params["axes"])
        merged = tuple((reduced, math.prod(shapes[0][axis] for axis in axes)) for reduced, axes in runs)
        return (name, merged) if name.startswith("arg") or any(dict(merged)) else NOTHING_TO_REDUCE
    if name == "dot_general":
        summed, batched = params["dimension_numbers"]
        return sizes, tuple(sorted(pairs(*summed))), pairs(*batched)
    if name == "gather" or name in families.SCATTERS:
        indexing = ir.Indexing(*params["dimension_numbers"])
        spans = zip(places(2, indexing.window), places(0, list(indexing.spans())))
        wide_spans = tuple(span for span in spans if span[0] is not None)
        return sizes, wide_spans, places(0, indexing.indexed), pairs(indexing.batched, indexing.partners)
    return None


def counted_trips(eqn: ir.Eqn, operands: Sequence[Any]) -> int | None:
    """The number of trips of a while loop that counts by one between known bounds."""
    test, body = (body.jaxpr for body in ir.bodies(eqn))
    test_consts, body_consts, carries, _ = ir.Loop(eqn).split(operands)
    if [one.primitive.name for one in test.eqns] != ["lt"] or test.outvars[0] is not test.eqns[0].outvars[0]:
        return None
    counter, limit = test.eqns[0].invars
    if test_consts or len(carries) < 2 or counter is not test.invars[0] or limit is not test.invars[1]:
        return None
    inputs = body.invars[len(body_consts) :]
    step = next((one for one in body.eqns if body.outvars[0] in one.outvars), None)
    if step is None or step.primitive.name != "add" or step.invars[0] is not inputs[0] or ir.shape(counter):
        return None
    counts = isinstance(step.invars[1], ir.Literal) and step.invars[1].val == 1 and body.outvars[1] is inputs[1]
    if not counts or not all(isinstance(x, np.ndarray) and x.dtype.kind in "iu" for x in carries[:2]):
        return None
    return max(0, carries[1].item() - carries[0].item())
