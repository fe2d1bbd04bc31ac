"""The code that `CompactLanes` puts in the place of per-lane selects."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.axes import Axes, Slicing
from jaxpasses.analysis.choices import Choice
from jaxpasses.analysis.compaction import Tier
from jaxpasses.analysis.lanes import Lanes
from jaxpasses.analysis.marks import ALL_LANES, FLAGGED_LANES
from jaxpasses.analysis.regions import Region, expansion
from jaxpasses.passes._branching import case_number


@dataclasses.dataclass(frozen=True)
class Arm:
    """One case of a region's selects, with its tiers from the smallest chunk up."""

    case: int
    time: float
    slicing: Slicing
    tiers: Sequence[Tier]

    @property
    def code_size(self) -> int:
        return sum(map(ir.code_size, self.slicing.sliced_eqns()))


@dataclasses.dataclass(frozen=True)
class Compaction:
    """Start from the cheap arms on all lanes, then let each dear arm overwrite the lanes that take it."""

    region: Region
    lanes: dict[int, Lanes]
    arms: Sequence[Arm]
    differentiable: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return self.lanes[self.region.choices[0].node].shape

    @property
    def _axes(self) -> list[tuple[int, ...]]:
        return [self.lanes[choice.node].axes for choice in self.region.choices]

    def emit(self, builder: ir.Builder) -> None:
        region, first = self.region, self.region.choices[0]
        outputs = [choice.eqn.outvars[0] for choice in region.choices]
        eqns = self._with_expansions(region.nodes)
        inputs = [first.selector, *ir.free_variables(eqns), *(v for arm in self.arms for v in arm.slicing.inputs())]
        inputs = [var for var in dict.fromkeys(inputs) if region.graph.producer.get(var) not in region.cases]

        def original(values: ir.Values) -> list[Any]:
            with ALL_LANES.scope():
                values.replay(eqns)
            return values.read_all(outputs)

        # A loop with a run-time number of trips has no reverse derivative.
        build = ir.with_derivative_of(original, self._build) if self.differentiable else self._build
        builder.emit(outputs, inputs, build, first.eqn)

    def _with_expansions(self, nodes: Sequence[int], extra: Sequence[ir.Atom] = ()) -> list[ir.Eqn]:
        graph = self.region.graph
        free = ir.free_variables([graph.eqns[node] for node in nodes], extra)
        return [graph.eqns[n] for n in sorted({*nodes, *(n for var in free for n in expansion(var, graph))})]

    def _build(self, values: ir.Values) -> list[Any]:
        region, first = self.region, self.region.choices[0]
        which = case_number(jnp.reshape(values[first.selector], self.shape), region.case_count)
        which = 1 - which if first.terms[first.selector].polarity()[1] else which
        cheap = [case for case in range(region.case_count) if all(arm.case != case for arm in self.arms)]

        def start() -> list[Any]:
            if not cheap:
                return [ir.with_weak_type(ir.full_like(c.eqn.outvars[0], 0), False) for c in region.choices]
            results = self._all_lanes(cheap[0], values)
            for case in cheap[1:]:
                results = self._merge(which == case, case, values, results)
            return results

        # XLA copies what a branch passes through, so each branch makes a short start for itself.
        work = [region.graph.eqns[node] for node in region.skippable if not region.cases[node].isdisjoint(cheap)]
        is_short = len(work) <= 32 and all(eqn.primitive.name in families.FUSIBLE for eqn in work)
        so_far = start if is_short else start().copy
        for arm in self.arms:
            so_far = self._overwrite(arm, which == arm.case, values, so_far).copy
        return so_far()

    def _all_lanes(self, case: int, outer: ir.Values) -> list[Any]:
        region, values = self.region, outer.fork()
        arms = [atom for choice in region.choices for atom in choice.needs[case]]
        values.replay(self._with_expansions([n for n in region.skippable if case in region.cases[n]], arms))
        return [
            ir.with_weak_type(
                values.read(*c.needs[case]) if c.needs[case] else ir.full_like(c.eqn.outvars[0], 0), False
            )
            for c in region.choices
        ]

    def _merge(self, flags: jax.Array, case: int, values: ir.Values, results: Sequence[Any]) -> list[Any]:
        fresh = self._all_lanes(case, values)
        with ALL_LANES.scope():
            return [
                lax.select(spread(flags, old.shape, axes), new, ir.with_weak_type(old, False))
                for new, old, axes in zip(fresh, results, self._axes)
            ]

    def _overwrite(self, arm: Arm, flags: jax.Array, values: ir.Values, so_far: Callable[[], list[Any]]) -> list[Any]:
        count = flags.sum(dtype=jnp.int32)
        limits = [0, *(tier.most for tier in arm.tiers)]
        paths = [so_far]
        paths += [lambda t=tier: self._flagged_lanes(arm, t, flags, values, so_far()) for tier in arm.tiers]  # type: ignore[misc]
        if limits[-1] < flags.size:
            paths.append(lambda: self._merge(flags, arm.case, values, so_far()))
        return lax.switch(sum((count > limit).astype(jnp.int32) for limit in limits), paths)

    @FLAGGED_LANES.scope()
    def _flagged_lanes(self, arm: Arm, tier: Tier, flags: jax.Array, outer: ir.Values, results: Any) -> list[Any]:
        values, chunk = outer.fork(), tier.chunk
        values.replay(arm.slicing.whole_eqns())
        flagged = _list_flagged(flags.ravel(), math.ceil(tier.most / chunk) * chunk)

        def one_chunk(i: jax.Array, results: Sequence[Any]) -> list[Any]:
            lanes = lax.dynamic_slice_in_dim(flagged, i * chunk, chunk, allow_negative_indices=False)
            index = (lanes,) if len(self.shape) == 1 else jnp.unravel_index(lanes, self.shape)
            fresh = self._run_on(arm, index, values)
            return [_put(old, axes, index, new) for old, new, axes in zip(results, fresh, self._axes)]

        trips = (flags.sum(dtype=jnp.int32) + (chunk - 1)) // chunk
        return lax.fori_loop(jnp.int32(0), trips, one_chunk, results)

    def _run_on(self, arm: Arm, index: Sequence[jax.Array], values: ir.Values) -> list[Any]:
        """The arm's values on some lanes, each with the lanes as its first axis."""
        taken = [_take(values[var], axes, self.shape, index) for var, axes in arm.slicing.taken]

        def run(blocks: Sequence[Any], lanes: int) -> list[Any]:
            part = arm.slicing.run(values, blocks, [Fraction(lanes, size) for size in self.shape])
            return [
                part(choice.needs[arm.case][0], axes) if choice.needs[arm.case] else _shut(choice, axes, lanes)
                for choice, axes in zip(self.region.choices, self._axes)
            ]

        if len(self.shape) > 1:
            # Flagged lanes form no rectangle, so the arm is cut down to one lane and batched again.
            fresh = jax.vmap(lambda *blocks: run(blocks, 1), axis_size=len(index[0]))(*taken)
            return [lax.squeeze(new, [axis + 1 for axis in axes]) for new, axes in zip(fresh, self._axes)]
        joined = [_join_blocks(blocks, axes[0] or 0) for blocks, (_, axes) in zip(taken, arm.slicing.taken)]
        return [jnp.moveaxis(new, axes[0], 0) for new, axes in zip(run(joined, len(index[0])), self._axes)]


def _shut(gate: Choice, axes: Sequence[int], lanes: int) -> Any:
    zeros = ir.full_like(gate.eqn.outvars[0], 0)
    return lax.slice(zeros, [0] * zeros.ndim, [lanes if axis in axes else n for axis, n in enumerate(zeros.shape)])


def spread(flags: Any, shape: Sequence[int], axes: Sequence[int]) -> Any:
    """Broadcast `flags` so that its dimensions lie at `axes`."""
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return lax.broadcast_in_dim(lax.transpose(flags, order), shape, sorted(axes))


def _list_flagged(flags: jax.Array, length: int) -> jax.Array:
    """The indices of the set flags. Spare places repeat the first, so the arm never sees another lane."""
    lanes = lax.iota(jnp.int32, flags.size)
    with ALL_LANES.scope():
        places = jnp.where(flags, lax.cumsum(flags.astype(jnp.int32)) - 1, length)
    first = jnp.full(length, lax.argmax(flags, 0, jnp.int32))
    return first.at[places].set(lanes, mode="drop", wrap_negative_indices=False)


def _take(value: Any, axes: Axes, counts: Sequence[int], index: Sequence[jax.Array]) -> Any:
    """Stack the blocks that belong to each of some lanes."""
    sizes, starts = list(value.shape), {}
    for axis, count, positions in zip(axes, counts, index):
        if axis is not None:
            sizes[axis] //= count
            starts[axis] = positions * sizes[axis]
    numbers = lax.GatherDimensionNumbers(tuple(range(1, value.ndim + 1)), (), tuple(starts))
    return lax.gather(value, jnp.stack(list(starts.values()), 1), numbers, sizes, mode="promise_in_bounds")


def _join_blocks(blocks: Any, axis: int) -> Any:
    return lax.collapse(jnp.moveaxis(blocks, 0, axis), axis, axis + 2)


def _put(old: Any, axes: Sequence[int], index: Sequence[jax.Array], new: Any) -> Any:
    numbers = lax.ScatterDimensionNumbers(tuple(range(1, new.ndim)), tuple(sorted(axes)), tuple(axes))
    return ir.with_weak_type(lax.scatter(old, jnp.stack(index, 1), new, numbers, mode="promise_in_bounds"), False)
