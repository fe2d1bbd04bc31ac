"""From a call to the compiled program of its bucket: trace symbolically, confirm the size, erase, and jit."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format, Layout

from jaxpasses import ir
from jaxpasses.analysis.devices import device_count
from jaxpasses.pipeline import Pipeline
from jaxpasses.shapes import confirm, expressions, obstacles, specs, standins, transfer
from jaxpasses.shapes.buckets import Limits, Ranges
from jaxpasses.shapes.costs import Costs
from jaxpasses.shapes.erase import dynamic_dimensions, erase
from jaxpasses.shapes.frequent import Started
from jaxpasses.shapes.obstacles import PaddingObstacle
from jaxpasses.shapes.programs import Account, CallPlan, Launch, Program, listed
from jaxpasses.staging.calls import Call
from jaxpasses.staging.unchecked import require_checked
from jaxpasses.targets.prices import sized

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
        self._donated_arguments = [i for i, at in enumerate(call.form.places) if at in call.parameters.donated]
        edges = itertools.accumulate((tree.num_leaves for tree in call.form.tree.children()), initial=0)
        spans = enumerate(itertools.pairwise(edges))
        self._opened = {i: first for i, (first, end) in spans if any(first <= leaf < end for leaf in layout)}
        self._shardings = tuple(map(call.sharding, range(len(call.leaves))))
        self._traces: dict[tuple[str, ...], ir.Jaxpr | PaddingObstacle] = {}
        self._programs: dict[tuple[Any, ...], Program | PaddingObstacle] = {}
        self._snapshots: list[confirm.Snapshot] = []
        self.last_was_confirmed = False
        # Once its buckets are compiled ahead of time, no others are added.
        self.is_precompiled = False
        self._traced_sizes = 0
        self._costs: dict[int, Costs] = {}
        self._tracing: Callable[[], Any] = contextlib.nullcontext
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
            self._traces, self._programs, self._snapshots, self._costs = {}, {}, [], {}

    def launch(self, call: Call, sizes: Mapping[str, int], *, runs: bool) -> Launch | PaddingObstacle:
        """The way into the program that should serve `sizes`. It is not yet confirmed.

        Only calls that run affect later choices, so one process of a job may `explain` alone.
        """
        ranges: Ranges = {name: self._limits.range_of(name, n) for name, n in sizes.items()}
        if not self.is_precompiled and not isinstance(symbolic := self._symbolic_for(ranges), PaddingObstacle):
            names = [name for name in sizes if not self._limits.is_given(name)]
            costs = self._costs_of(symbolic)
            ranges = costs.narrowed(ranges, sizes, names)
            if ranges not in (compiled := self._compiled(symbolic)) and len(names) == len(sizes):
                ranges = costs.borrowed(compiled, sizes) or ranges
            if runs:
                costs.note(sizes)
        program = self.program(ranges)
        if isinstance(program, PaddingObstacle):
            return program
        avals = program.erased.in_avals
        pads = {
            leaf: (specs.true_shape(dims, call.avals[leaf].shape), *[avals[program.scalar_count + leaf].shape] * 2)
            for leaf, dims in self._layout.items()
        }
        return Launch(program, _at_hand(np.asarray(sizes[name], avals[0].dtype) for name in program.buckets), pads)

    def _compiled(self, symbolic: ir.Jaxpr) -> list[Ranges]:
        programs = self._programs.items()
        return [dict(key) for key, p in programs if isinstance(p, Program) and p.is_compiled and p.symbolic is symbolic]

    def _costs_of(self, symbolic: ir.Jaxpr) -> Costs:
        if id(symbolic) not in self._costs:
            self._costs[id(symbolic)] = Costs(symbolic)
        return self._costs[id(symbolic)]

    def plan(self, call: Call, sizes: Mapping[str, int], launch: Launch | PaddingObstacle) -> CallPlan:
        if isinstance(launch, PaddingObstacle):
            return CallPlan(f"{listed(sizes)}; {launch}", launch)
        symbolic, erased = launch.program.symbolic, launch.program.erased
        with ir.collector_paused():
            concrete, tree, floats = self._trace_and_confirm(launch.program, call, sizes)
        self.last_was_confirmed = not isinstance(floats, PaddingObstacle)
        if isinstance(floats, PaddingObstacle):
            # JAX's own code takes other paths for empty arrays, which is no news to the user.
            if min(_at(dynamic_dimensions(symbolic.jaxpr), sizes)) <= 0:
                return CallPlan(f"{listed(sizes)} makes an array empty")
            return CallPlan(f"{listed(sizes)}; {floats}", floats)
        launch = dataclasses.replace(launch, scalars=[*launch.scalars, *_at_hand(floats)])
        trims = {
            leaf: (padded.shape, _at(dims.shape, sizes), true.shape)
            for leaf, (padded, dims, true) in enumerate(zip(erased.out_avals, symbolic.out_avals, concrete.out_avals))
            if padded.shape != true.shape
        }
        bucket = listed(launch.program.buckets)
        summary = f"{listed(sizes)} runs as {bucket}, where {launch.padding:.0%} of the input is padding"
        account = None if any(map(self._limits.is_given, sizes)) else self._account(launch, sizes, call)
        return CallPlan(summary, None, launch, trims, tree, self._result_layouts(concrete, tree), account)

    def _account(self, launch: Launch, sizes: Mapping[str, int], call: Call) -> Account:
        costs = self._costs_of(launch.program.symbolic)
        copied = sum(ir.nbytes(ir.Var(call.avals[leaf])) for leaf in launch.pads)
        seconds = sized.padded_call(costs.seconds(launch.program.buckets), copied, costs.target)
        return Account(seconds, seconds - costs.seconds(sizes), costs.compiling)

    def serves(self, plan: CallPlan) -> bool:
        return plan.launch is not None and any(program is plan.launch.program for program in self._programs.values())

    def start_exact(self, call: Call, sizes: Mapping[str, int], padded: CallPlan) -> Started:
        """The size is confirmed again, since the function may by now read other globals than its bucket did."""
        assert padded.launch is not None
        with ir.collector_paused():
            concrete, tree, floats = self._trace_and_confirm(padded.launch.program, call, sizes)
        old = padded.launch.scalars[len(sizes) :]
        if isinstance(floats, PaddingObstacle) or not all(map(np.array_equal, floats, old)):
            return None
        program = self._program({}, [], concrete, ir.absorb_deferred_calls(concrete, self._pipeline.absorbs))
        summary = f"{listed(sizes)} is frequent, and has a program of its own"
        plan = CallPlan(summary, None, Launch(program, [], {}), {}, tree, padded.layouts)
        return plan, program.compile_aside(list(call.arguments.values()))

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
                if not isinstance(floats := self._confirm(program, sizes, concrete), PaddingObstacle):
                    return concrete, tree, floats
        try:
            concrete, tree = self._trace(call.avals)
        except Exception as error:
            return None, None, obstacles.from_error(error, self._pipeline.origin)
        return concrete, tree, self._confirm(program, sizes, concrete)

    def _confirm(
        self, program: Program, sizes: Mapping[str, int], concrete: ir.Jaxpr
    ) -> Sequence[Any] | PaddingObstacle:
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

    def _failed(self, error: Exception) -> PaddingObstacle:
        if self._pipeline.verify and not isinstance(error, NotImplementedError):
            raise error
        return obstacles.from_error(error, self._pipeline.origin)

    def program(self, ranges: Ranges) -> Program | PaddingObstacle:
        key = tuple(ranges.items())
        if key not in self._programs:
            with ir.collector_paused():
                self._programs[key] = self._build(ranges)
        return self._programs[key]

    def _symbolic_for(self, ranges: Ranges) -> ir.Jaxpr | PaddingObstacle:
        # An axis whose type is sharded must be known to divide among its devices.
        divisible = [
            f"mod({dim}, {parts}) == 0"
            for leaf, dims in self._layout.items()
            for axis, dim in enumerate(dims)
            if dim.names and (parts := transfer.shards(self._avals[leaf].sharding, axis)) > 1
        ]
        given = tuple(dict.fromkeys([*map(str, self._limits.constraints(ranges)), *divisible]))
        symbolic = self._symbolic(given)
        if isinstance(symbolic, PaddingObstacle) and min(least for least, _ in ranges.values()) >= 2:
            # JAX often asks only whether an axis is longer than 1. One trace then serves nearly all buckets.
            symbolic = self._symbolic((*given, *(f"{name} >= 2" for name in ranges)))
        if isinstance(symbolic, PaddingObstacle):
            # The bucket's own bounds may settle what failed, as in `table[:n]` or `top_k(x, 5)`.
            bounds = [text for name, (a, b) in ranges.items() for text in (f"{name} >= {a}", f"{name} <= {b}")]
            symbolic = self._symbolic((*given, *bounds))
        if isinstance(symbolic, PaddingObstacle) and self._tracing is standins.standing_in:
            # A convolution asks which operand is longer. A size with the other answer fails to be confirmed.
            longest = self._symbolic((*given, *(f"{name} >= {most}" for name, (_, most) in ranges.items())))
            return symbolic if isinstance(longest, PaddingObstacle) else longest
        return symbolic

    def _build(self, ranges: Ranges) -> Program | PaddingObstacle:
        if isinstance(symbolic := self._symbolic_for(ranges), PaddingObstacle):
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
        return self._program(buckets, floats, symbolic, erased)

    def _symbolic(self, constraints: tuple[str, ...]) -> ir.Jaxpr | PaddingObstacle:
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
                # Traces that have confirmed sizes must stay comparable with later ones.
                if self._tracing is contextlib.nullcontext and not self._snapshots and standins.could_help(error):
                    self._tracing = standins.standing_in
                    return self._symbolic(constraints)
                self._traces[constraints] = obstacles.from_error(error, self._pipeline.origin)
        return self._traces[constraints]

    def _trace(self, avals: Sequence[Any]) -> tuple[ir.Jaxpr, Any]:
        with self._tracing():
            return ir.trace_arrays(lambda *leaves: self._form.apply(self._fun, leaves), avals)

    def _program(
        self, buckets: Mapping[str, int], floats: Sequence[ir.Var], symbolic: ir.Jaxpr, erased: ir.Jaxpr
    ) -> Program:
        def padded(*args: Any) -> list[Any]:
            require_checked()
            with ir.standard_settings(erased):
                return ir.stage(functools.partial(ir.evaluate, erased), jax.tree.leaves(args), self._pipeline)

        padded.__name__ = getattr(self._fun, "__name__", "padded")
        jitted = jax.jit(padded, **self._jit_options(is_padded=bool(buckets)))
        return Program(buckets, floats, symbolic, erased, jitted, self._opened, self._donated)

    def _jit_options(self, *, is_padded: bool) -> dict[str, Any]:
        """The user's, for arguments that follow a list of scalars, and for flat results."""
        options = {key: value for key, value in self._options.items() if not key.startswith(("static_", "donate_"))}
        trees = self._form.tree.children()
        if "in_shardings" in options:
            given = options["in_shardings"]
            prefixes = list(given) if isinstance(given, (tuple, list)) else [given] * len(trees)
            for number, first in self._opened.items():
                # Padding copies an argument, in no particular layout.
                prefixes[number] = [
                    entry.sharding if isinstance(entry, Format) and is_padded and leaf in self._layout else entry
                    for leaf, entry in enumerate(_per_leaf(prefixes[number], trees[number]), first)
                ]
            options["in_shardings"] = (None, *prefixes)
        if "out_shardings" in options:
            options["out_shardings"] = list(_per_leaf(options["out_shardings"], self._result_tree))
        return options | {"donate_argnums": [1 + number for number in self._donated_arguments]}

    @functools.cached_property
    def _result_tree(self) -> Any:
        return self._trace(self._avals)[1]


def _at_hand(scalars: Iterable[Any]) -> list[Any]:
    """jit takes an array that is on a device faster than one of NumPy."""
    with jax.transfer_guard("allow"):
        return [jax.device_put(scalar) if jax.device_count() == 1 else scalar for scalar in scalars]


def _per_leaf(prefix: Any, tree: Any) -> tuple[Any, ...]:
    """One entry of `prefix`, None included, for each leaf of `tree`."""
    shallow: Any
    entries, shallow = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    parts = shallow.flatten_up_to(tree.unflatten([object()] * tree.num_leaves))
    return tuple(entry for entry, part in zip(entries, parts) for _ in jax.tree.leaves(part))


def _at(shape: Iterable[Any], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(expressions.of(dim).at(sizes) for dim in shape)
