"""Elements of an array picked by an offset and strides: one form for slices, transposes and broadcasts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

# The length of a run of elements, and the distance between them.
Run = tuple[int, int]


class Elements(NamedTuple):
    """Elements of the flat array number `base`, in row-major order. It has no shape, so reshapes leave it alone."""

    base: int
    offset: int
    runs: tuple[Run, ...]

    @staticmethod
    def of(base: int, offset: int, runs: Iterable[Run]) -> Elements:
        merged: list[Run] = []
        for length, stride in runs:
            if merged and merged[-1][1] == length * stride:
                merged[-1] = merged[-1][0] * length, stride
            elif length != 1:
                merged.append((length, stride))
        return Elements(base, offset, tuple(merged))

    @staticmethod
    def whole(base: int, count: int) -> Elements:
        return Elements(base, 0, () if count == 1 else ((count, 1),))

    @property
    def is_uniform(self) -> bool:
        return not any(stride for _, stride in self.runs)

    def positions(self) -> np.ndarray:
        found = np.array([self.offset])
        for length, stride in self.runs:
            found = np.add.outer(found, np.arange(length) * stride).ravel()
        return found

    def strides(self, shape: Sequence[int]) -> list[int] | None:
        """The stride of each axis of `shape`, if each has one."""
        found, runs = [], list(self.runs)
        for size in reversed(shape):
            if size == 1:
                found.append(0)
                continue
            length, stride = runs.pop()
            if length % size:
                return None
            found.append(stride)
            if length > size:
                runs.append((length // size, stride * size))
        return found[::-1]


def row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class Picks(NamedTuple):
    """Which elements of an operand an equation picks: a first position, and a step per axis of what it gives."""

    start: Sequence[int]
    steps: Sequence[dict[int, int]]

    def of(self, base: int, offset: int, strides: Sequence[int], shape: Sequence[int]) -> Elements:
        offset += sum(at * stride for at, stride in zip(self.start, strides))
        moves = [sum(by * strides[axis] for axis, by in step.items()) for step in self.steps]
        return Elements.of(base, offset, zip(shape, moves))


def picks(name: str, params: dict[str, Any], shape: Sequence[int], result: Sequence[int]) -> Picks:
    """For a broadcast, transpose, reversal or slice."""
    start, axes = [0] * len(shape), range(len(shape))
    if name == "broadcast_in_dim":
        source = {to: axis for axis, to in enumerate(params["broadcast_dimensions"]) if shape[axis] != 1}
        return Picks(start, [{source[to]: 1} if to in source else {} for to in range(len(result))])
    if name == "transpose":
        return Picks(start, [{axis: 1} for axis in params["permutation"]])
    if name == "rev":
        flipped = params["dimensions"]
        return Picks([(shape[a] - 1) * (a in flipped) for a in axes], [{a: -1 if a in flipped else 1} for a in axes])
    strides = params.get("strides") or [1] * len(shape)
    return Picks(params["start_indices"], [{axis: strides[axis]} for axis in axes])


def indexed_picks(
    numbers: Sequence[Any], indices: np.ndarray, shape: Sequence[int], slices: Sequence[int]
) -> Picks | None:
    """For a gather or scatter whose indices are known, in bounds and evenly spaced."""
    window, dropped, indexed, batched, partners = numbers
    spans = dict(zip(window, (axis for axis in range(len(shape)) if axis not in (*dropped, *batched))))
    indices = indices.astype(np.int64)
    first, index_axes = indices[(0,) * (indices.ndim - 1)], iter(range(indices.ndim - 1))
    steps = []
    for axis in range(len(slices)):
        if axis in spans:
            steps.append({spans[axis]: 1})
            continue
        index_axis = next(index_axes)
        moves = np.diff(indices, axis=index_axis).reshape(-1, len(indexed)) if indexed else np.zeros((0, 0), int)
        if (moves != moves[:1]).any():
            return None
        steps.append(dict(zip(indexed, moves[0].tolist())) if len(moves) else {})
        steps[-1].update({own: 1 for own, partner in zip(batched, partners) if partner == index_axis})
    widths = {own: slices[axis] for axis, own in spans.items()}
    if (indices < 0).any() or (indices > [shape[axis] - widths.get(axis, 1) for axis in indexed]).any():
        return None
    start = dict(zip(indexed, first.tolist()))
    return Picks([start.get(axis, 0) for axis in range(len(shape))], steps)
