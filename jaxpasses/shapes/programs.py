"""From a call to the compiled program of its bucket: trace symbolically, confirm the size, erase, and jit."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxpasses import ir
from jaxpasses.pipeline import Pipeline
from jaxpasses.shapes import confirm, expressions, obstacles, transfer
from jaxpasses.shapes.buckets import Limits
from jaxpasses.shapes.calls import Call
from jaxpasses.shapes.erase import dynamic_dimensions, erase_shapes
from jaxpasses.shapes.obstacles import Obstacle
from jaxpasses.shapes.specs import Layout, true_shape

# For each name, the least size of its bucket and the bucket.
Ranges = Mapping[str, tuple[int, int]]
# By the number of a leaf, the three shapes for `transfer.resize`.
Resizes = Mapping[int, tuple[transfer.Shape, ...]]


@dataclasses.dataclass
class Program:
    """One bucket's program. `jitted` takes the true sizes and then the padded leaves."""

    buckets: Mapping[str, int]
    symbolic: ir.Jaxpr
    erased: ir.Jaxpr
    jitted: Any
    announced: bool = False

    def __str__(self) -> str:
        return _listed(self.buckets)

    def compile(self, call: Call) -> None:
        def like(aval: Any, leaf: Any = None) -> Any:
            sharding = getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None
            return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)

        avals, count = self.erased.in_avals, len(self.buckets)
        self.jitted.lower(*map(like, avals[:count]), *map(like, avals[count:], call.leaves)).compile()


@dataclasses.dataclass(frozen=True, slots=True)
class Plan:
    """How calls of one size run. Without a program they run at that exact size."""

    summary: str
    obstacle: Obstacle | None = None
    program: Program | None = None
    sizes: Sequence[Any] = ()
    pads: Resizes = dataclasses.field(default_factory=dict)
    trims: Resizes = dataclasses.field(default_factory=dict)
    tree: Any = None

    def run(self, leaves: Sequence[Any]) -> Any:
        assert self.program
        padded = list(leaves)
        for leaf, shapes in self.pads.items():
            padded[leaf] = transfer.resize(leaves[leaf], *shapes)
        results = self.program.jitted(*self.sizes, *padded)
        for leaf in self.pads:
            # Donating the padded copy stands for donating the argument.
            if isinstance(leaves[leaf], jax.Array) and padded[leaf] is not leaves[leaf] and padded[leaf].is_deleted():
                leaves[leaf].delete()
        for leaf, shapes in self.trims.items():
            results[leaf] = transfer.resize(results[leaf], *shapes)
        return self.tree.unflatten(results)


class Family:
    """The calls that differ only in their dynamic sizes."""

    def __init__(
        self,
        fun: Callable[..., Any],
        pipeline: Pipeline,
        jit_options: Mapping[str, Any],
        call: Call,
        layout: Layout,
        limits: Limits,
    ) -> None:
        self._fun, self._pipeline, self._options, self._limits = fun, pipeline, jit_options, limits
        self._form, self._avals, self._layout = call.form, call.avals, layout
        self._donated = [place in call.parameters.donated for place in call.form.leaf_places()]
        self._shardings = tuple(map(call.sharding, range(len(call.leaves))))
        self._traces: dict[tuple[str, ...], ir.Jaxpr | Obstacle] = {}
        self._programs: dict[tuple[Any, ...], Program | Obstacle] = {}
        types = tuple(
            (layout[leaf], aval.dtype, aval.weak_type, self._spread(leaf)) if leaf in layout else aval
            for leaf, aval in enumerate(call.avals)
        )
        self.key = call.form, types, ir.trace_settings()

    def _spread(self, leaf: int) -> Any:
        sharding = self._shardings[leaf]
        return sharding if sharding and sharding.num_devices > 1 else None

    def multiple(self, name: str) -> int:
        """What a bucket must be a multiple of, so that the devices divide it."""
        given = jax.tree.leaves([self._options.get("in_shardings"), self._options.get("out_shardings")])
        counts = [
            transfer.shards(sharding, axis)
            for leaf, dims in self._layout.items()
            for axis, dim in enumerate(dims)
            if name in dim.names
            for sharding in (self._shardings[leaf], *given)
        ]
        return math.lcm(*counts)

    def plan(self, call: Call, sizes: Mapping[str, int]) -> Plan:
        if 0 in sizes.values():
            return Plan(f"{_listed(sizes)} leaves nothing to pad")
        ranges = {name: self._limits.range_of(name, size, self.multiple(name)) for name, size in sizes.items()}
        program = self.program(ranges)
        # This comes first so that the user's own errors are raised as under jit, with no warning.
        concrete, tree = self._trace(call.avals)
        if isinstance(program, Obstacle):
            return Plan(f"{_listed(sizes)}; {program}", program)
        if (obstacle := self._confirm(program.symbolic, sizes, concrete)) is not None:
            if any(_at([dim], sizes)[0] <= 0 for dim in dynamic_dimensions(program.symbolic.jaxpr)):
                return Plan(f"{_listed(sizes)} makes an array empty")
            return Plan(f"{_listed(sizes)}; {obstacle}", obstacle)

        padded = [aval.shape for aval in program.erased.in_avals[len(sizes) :]]
        pads = {
            leaf: (true_shape(dims, call.avals[leaf].shape), padded[leaf], padded[leaf])
            for leaf, dims in self._layout.items()
        }
        results = zip(program.erased.out_avals, program.symbolic.out_avals, concrete.out_avals)
        trims = {
            leaf: (erased.shape, _at(symbolic.shape, sizes), true.shape)
            for leaf, (erased, symbolic, true) in enumerate(results)
            if erased.shape != true.shape
        }
        used, held = (sum(math.prod(shapes[i]) for shapes in pads.values()) for i in (0, 1))
        summary = f"{_listed(sizes)} runs as {program}, where {1 - used / max(held, 1):.0%} of the input is padding"
        scalars = [
            jax.device_put(np.asarray(sizes[name], program.erased.in_avals[0].dtype)) for name in program.buckets
        ]
        return Plan(summary, None, program, scalars, pads, trims, tree)

    def _confirm(self, symbolic: ir.Jaxpr, sizes: Mapping[str, int], concrete: ir.Jaxpr) -> Obstacle | None:
        def types(jaxpr: ir.Jaxpr) -> list[Any]:
            return [(math.prod(_at(aval.shape, sizes)), aval.dtype, aval.weak_type) for aval in jaxpr.out_avals]

        try:
            same, eqn = confirm.compare(symbolic, sizes, concrete)
            if same and types(symbolic) == types(concrete):
                return None
        except Exception as error:
            return self._failed(error)
        return obstacles.from_difference(eqn, self._pipeline.origin)

    def _failed(self, error: Exception) -> Obstacle:
        if self._pipeline.verify and not isinstance(error, NotImplementedError):
            raise error
        return obstacles.from_error(error, self._pipeline.origin)

    def program(self, ranges: Ranges) -> Program | Obstacle:
        key = tuple(ranges.items())
        if key not in self._programs:
            self._programs[key] = self._build(ranges)
        return self._programs[key]

    def _build(self, ranges: Ranges) -> Program | Obstacle:
        given = tuple(map(str, self._limits.constraints(ranges)))
        symbolic = self._symbolic(given)
        if isinstance(symbolic, Obstacle):
            # The bucket's own bounds may settle what failed, as in `table[:n]` or `top_k(x, 5)`.
            bounds = [text for name, (a, b) in ranges.items() for text in (f"{name} >= {a}", f"{name} <= {b}")]
            if isinstance(symbolic := self._symbolic((*given, *bounds)), Obstacle):
                return symbolic
        buckets = {name: bucket for name, (_, bucket) in ranges.items()}
        try:
            flat = ir.flatten(ir.absorb_deferred_calls(symbolic, self._pipeline.absorbs), differentiable=False)
            erased = erase_shapes(flat, buckets)
            if self._pipeline.verify:
                ir.check_well_formed(erased)
        except Exception as error:
            return self._failed(error)
        return Program(buckets, symbolic, erased, self._jit(erased, len(buckets)))

    def _symbolic(self, constraints: tuple[str, ...]) -> ir.Jaxpr | Obstacle:
        if constraints not in self._traces:
            try:
                scope, avals = jax.export.SymbolicScope(constraints), list(self._avals)
                for leaf, dims in self._layout.items():
                    shape = jax.export.symbolic_shape(", ".join(map(str, dims)), scope=scope)
                    same_rank = len(shape) == avals[leaf].ndim
                    avals[leaf] = (
                        avals[leaf].update(shape=shape) if same_rank else ir.with_shape(ir.Var(avals[leaf]), shape)
                    )
                self._traces[constraints] = self._trace(avals)[0]
            except Exception as error:
                self._traces[constraints] = obstacles.from_error(error, self._pipeline.origin)
        return self._traces[constraints]

    def _trace(self, avals: Sequence[Any]) -> tuple[ir.Jaxpr, Any]:
        return ir.trace_tree(lambda *leaves: self._form.apply(self._fun, leaves), avals)

    def _jit(self, erased: ir.Jaxpr, count: int) -> Any:
        """The user's jit options, for flat arguments that follow `count` sizes."""
        options = {key: value for key, value in self._options.items() if not key.startswith(("static_", "donate_"))}
        if "in_shardings" in options:
            given = options["in_shardings"]
            prefix = list(given) if isinstance(given, (tuple, list)) else given
            options["in_shardings"] = (None,) * count + _per_leaf(prefix, self._form.tree)
        if "out_shardings" in options:
            options["out_shardings"] = list(_per_leaf(options["out_shardings"], self._result_tree))

        def padded(*args: Any) -> list[Any]:
            return ir.evaluate(erased, args)

        deferred = ir.deferring(jax.jit(padded), self._pipeline)
        deferred.__name__ = getattr(self._fun, "__name__", "padded")
        donated = [count + leaf for leaf, flag in enumerate(self._donated) if flag]
        return jax.jit(deferred, donate_argnums=donated, **options)

    @functools.cached_property
    def _result_tree(self) -> Any:
        return self._trace(self._avals)[1]


def _per_leaf(prefix: Any, tree: Any) -> tuple[Any, ...]:
    """One entry of `prefix`, None included, for each leaf of `tree`."""
    entries, shallow = jax.tree.flatten(prefix, is_leaf=lambda entry: entry is None)
    parts = shallow.flatten_up_to(tree.unflatten([object()] * tree.num_leaves))
    return tuple(entry for entry, part in zip(entries, parts) for _ in jax.tree.leaves(part))


def _at(shape: Sequence[Any], sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(expressions.of(dim).at(sizes) for dim in shape)


def _listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())
