"""From a call to the compiled program of its bucket: trace symbolically, confirm the size, erase, and jit."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format, Layout

from jaxpasses import ir
from jaxpasses.analysis.devices import device_count
from jaxpasses.calls import Call
from jaxpasses.pipeline import Pipeline
from jaxpasses.shapes import confirm, expressions, obstacles, specs, transfer
from jaxpasses.shapes.buckets import Limits
from jaxpasses.shapes.erase import dynamic_dimensions, erase
from jaxpasses.shapes.obstacles import Obstacle
from jaxpasses.shapes.programs import Launch, Plan, Program, listed

# For each name, the least size of its bucket and the bucket.
Ranges = Mapping[str, tuple[int, int]]

_MOST_KEPT_TRACES = 256


class Family:
    """The calls that differ only in their dynamic sizes."""

    def __init__(
        self,
        fun: Callable[..., Any],
        pipeline: Pipeline,
        jit_options: Mapping[str, Any],
        call: Call,
        layout: specs.Layout,
        limits: Limits,
    ) -> None:
        self._fun, self._pipeline, self._options, self._limits = fun, pipeline, jit_options, limits
        self._form, self._avals, self._layout = call.form, call.avals, layout
        self._donated = frozenset(i for i, at in enumerate(call.form.leaf_places()) if at in call.parameters.donated)
        self._shardings = tuple(map(call.sharding, range(len(call.leaves))))
        self._traces: dict[tuple[str, ...], ir.Jaxpr | Obstacle] = {}
        self._programs: dict[tuple[Any, ...], Program | Obstacle] = {}
        self._snapshots: list[confirm.Snapshot] = []
        self.last_was_confirmed = False
        self._traced_sizes = 0
        types = tuple(
            (layout[leaf], aval.dtype, aval.weak_type, self._spread(leaf)) if leaf in layout else aval
            for leaf, aval in enumerate(call.avals)
        )
        self.key = call.form, types, ir.trace_settings()

    def _spread(self, leaf: int) -> Any:
        sharding = self._shardings[leaf]
        return sharding if sharding and sharding.num_devices > 1 else None

    def forget_if_stale(self) -> None:
        """jit reads a closed-over NumPy array again at each new size, so programs must not outlive its contents."""
        if not all(snapshot.is_current for snapshot in self._snapshots):
            self._traces, self._programs, self._snapshots = {}, {}, []

    def launch(self, call: Call, sizes: Mapping[str, int]) -> Launch | Obstacle:
        """The way into the program that should serve `sizes`. It is not yet confirmed."""
        program = self.program({name: self._limits.range_of(name, n) for name, n in sizes.items()})
        if isinstance(program, Obstacle):
            return program
        avals = program.erased.in_avals
        pads = {
            leaf: (specs.true_shape(dims, call.avals[leaf].shape), *[avals[program.scalar_count + leaf].shape] * 2)
            for leaf, dims in self._layout.items()
        }
        return Launch(program, [np.asarray(sizes[name], avals[0].dtype) for name in program.buckets], pads)

    def plan(self, call: Call, sizes: Mapping[str, int], launch: Launch | Obstacle) -> Plan:
        if isinstance(launch, Obstacle):
            return Plan(f"{listed(sizes)}; {launch}", launch)
        symbolic, erased = launch.program.symbolic, launch.program.erased
        with ir.collector_paused():
            concrete, tree, floats = self._trace_and_confirm(launch.program, call, sizes)
        self.last_was_confirmed = not isinstance(floats, Obstacle)
        if isinstance(floats, Obstacle):
            # JAX's own code takes other paths for empty arrays, which is no news to the user.
            if min(_at(dynamic_dimensions(symbolic.jaxpr), sizes)) <= 0:
                return Plan(f"{listed(sizes)} makes an array empty")
            return Plan(f"{listed(sizes)}; {floats}", floats)
        launch = dataclasses.replace(launch, scalars=[*launch.scalars, *floats])
        trims = {
            leaf: (padded.shape, _at(dims.shape, sizes), true.shape)
            for leaf, (padded, dims, true) in enumerate(zip(erased.out_avals, symbolic.out_avals, concrete.out_avals))
            if padded.shape != true.shape
        }
        bucket = listed(launch.program.buckets)
        summary = f"{listed(sizes)} runs as {bucket}, where {launch.padding:.0%} of the input is padding"
        return Plan(summary, None, launch, trims, tree, self._result_layouts(concrete, tree))

    def _result_layouts(self, concrete: ir.Jaxpr, tree: Any) -> dict[int, Layout]:
        layouts = {leaf: eqn.params.get("layout") for leaf, eqn in ir.layout_constraints(concrete).items()}
        for leaf, entry in enumerate(_per_leaf(self._options.get("out_shardings"), tree)):
            if isinstance(entry, Format):
                layouts[leaf] = entry.layout
        return {leaf: layout for leaf, layout in layouts.items() if isinstance(layout, Layout)}

    def _trace_and_confirm(self, program: Program, call: Call, sizes: Mapping[str, int]) -> tuple[Any, Any, Any]:
        """JAX keeps for ever what its inner jits trace at each size. After many sizes, trace without them."""
        self._traced_sizes += 1
        # Without jit, a scan is unrolled.
        if self._traced_sizes > _MOST_KEPT_TRACES and all(
            e.primitive.name != "scan" for e in ir.walk(program.symbolic)
        ):
            with contextlib.suppress(Exception), jax.disable_jit():
                concrete, tree = self._trace(call.avals)
                if not isinstance(floats := self._confirm(program, sizes, concrete), Obstacle):
                    return concrete, tree, floats
        try:
            concrete, tree = self._trace(call.avals)
        except Exception as error:
            return None, None, obstacles.from_error(error, self._pipeline.origin)
        return concrete, tree, self._confirm(program, sizes, concrete)

    def _confirm(self, program: Program, sizes: Mapping[str, int], concrete: ir.Jaxpr) -> Sequence[Any] | Obstacle:
        """The values of the program's floats, if it is the right program at these sizes."""

        def types(jaxpr: ir.Jaxpr) -> list[Any]:
            return [(math.prod(_at(aval.shape, sizes)), aval.dtype, aval.weak_type) for aval in jaxpr.out_avals]

        try:
            with jax.transfer_guard("allow"):
                found = confirm.compare(program.symbolic, sizes, concrete, program.floats)
            if found.same and types(program.symbolic) == types(concrete):
                return found.floats
        except Exception as error:
            return self._failed(error)
        return obstacles.from_difference(found.difference, self._pipeline.origin)

    def _failed(self, error: Exception) -> Obstacle:
        if self._pipeline.verify and not isinstance(error, NotImplementedError):
            raise error
        return obstacles.from_error(error, self._pipeline.origin)

    def program(self, ranges: Ranges) -> Program | Obstacle:
        key = tuple(ranges.items())
        if key not in self._programs:
            with ir.collector_paused():
                self._programs[key] = self._build(ranges)
        return self._programs[key]

    def _build(self, ranges: Ranges) -> Program | Obstacle:
        # An axis whose type is sharded must be known to divide among its devices.
        divisible = [
            f"mod({dim}, {parts}) == 0"
            for leaf, dims in self._layout.items()
            for axis, dim in enumerate(dims)
            if dim.names and (parts := transfer.shards(self._avals[leaf].sharding, axis)) > 1
        ]
        given = tuple(dict.fromkeys([*map(str, self._limits.constraints(ranges)), *divisible]))
        symbolic = self._symbolic(given)
        if isinstance(symbolic, Obstacle):
            # The bucket's own bounds may settle what failed, as in `table[:n]` or `top_k(x, 5)`.
            bounds = [text for name, (a, b) in ranges.items() for text in (f"{name} >= {a}", f"{name} <= {b}")]
            if isinstance(symbolic := self._symbolic((*given, *bounds)), Obstacle):
                return symbolic
        buckets = {name: bucket for name, (_, bucket) in ranges.items()}
        floats = confirm.floats_from_sizes(symbolic)
        multiple = device_count(symbolic, (self._shardings, self._pipeline.shardings))
        try:
            erased = erase(ir.drop_dead_code(symbolic), buckets, floats, multiple)
            if self._pipeline.verify:
                ir.check_well_formed(erased)
        except Exception as error:
            return self._failed(error)
        return Program(buckets, floats, symbolic, erased, self._jit(erased, len(buckets) + len(floats)), self._donated)

    def _symbolic(self, constraints: tuple[str, ...]) -> ir.Jaxpr | Obstacle:
        if constraints not in self._traces:
            try:
                scope, avals = jax.export.SymbolicScope(constraints), list(self._avals)
                for leaf, dims in self._layout.items():
                    shape: Any = jax.export.symbolic_shape(", ".join(map(str, dims)), scope=scope)
                    same_rank = len(shape) == avals[leaf].ndim
                    avals[leaf] = (
                        avals[leaf].update(shape=shape) if same_rank else ir.with_shape(ir.Var(avals[leaf]), shape)
                    )
                traced = ir.absorb_deferred_calls(self._trace(avals)[0], self._pipeline.absorbs)
                self._traces[constraints] = ir.inline_calls(traced, ir.plain_body)
                self._snapshots.append(confirm.Snapshot(traced))
            except Exception as error:
                self._traces[constraints] = obstacles.from_error(error, self._pipeline.origin)
        return self._traces[constraints]

    def _trace(self, avals: Sequence[Any]) -> tuple[ir.Jaxpr, Any]:
        return ir.trace_arrays(lambda *leaves: self._form.apply(self._fun, leaves), avals)

    def _jit(self, erased: ir.Jaxpr, count: int) -> Any:
        """The user's jit options, for flat arguments that follow `count` scalars."""
        options = {key: value for key, value in self._options.items() if not key.startswith(("static_", "donate_"))}
        if "in_shardings" in options:
            given = options["in_shardings"]
            prefix = list(given) if isinstance(given, (tuple, list)) else given
            # Padding copies an argument, in no particular layout.
            options["in_shardings"] = (None,) * count + tuple(
                entry.sharding if isinstance(entry, Format) and leaf in self._layout else entry
                for leaf, entry in enumerate(_per_leaf(prefix, self._form.tree))
            )
        if "out_shardings" in options:
            options["out_shardings"] = list(_per_leaf(options["out_shardings"], self._result_tree))

        def padded(*args: Any) -> list[Any]:
            with ir.standard_settings(erased):
                return ir.stage(functools.partial(ir.evaluate, erased), args, self._pipeline)

        padded.__name__ = getattr(self._fun, "__name__", "padded")
        return jax.jit(padded, donate_argnums=[count + leaf for leaf in sorted(self._donated)], **options)

    @functools.cached_property
    def _result_tree(self) -> Any:
        return self._trace(self._avals)[1]


def _per_leaf(prefix: Any, tree: Any) -> tuple[Any, ...]:
    """One entry of `prefix`, None included, for each leaf of `tree`."""
    shallow: Any
    entries, shallow = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    parts = shallow.flatten_up_to(tree.unflatten([object()] * tree.num_leaves))
    return tuple(entry for entry, part in zip(entries, parts) for _ in jax.tree.leaves(part))


def _at(shape: Iterable[Any], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(expressions.of(dim).at(sizes) for dim in shape)
