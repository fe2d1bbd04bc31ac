"""What `optimize(dynamic=...)` returns: it pads a call's arguments, runs its bucket's program, and trims."""

from __future__ import annotations

import collections
import functools
import itertools
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from absl import logging

from jaxpasses import ir
from jaxpasses.context import Remark
from jaxpasses.pipeline import Pipeline
from jaxpasses.shapes import specs
from jaxpasses.shapes.buckets import Limits
from jaxpasses.shapes.calls import Call, Parameters
from jaxpasses.shapes.obstacles import Obstacle
from jaxpasses.shapes.programs import Family, Plan

_PASS_NAME = "EraseShapes"
_MOST_PLANS = 4096
_MOST_FAMILIES = 256


class DynamicFunction:
    """A function that is compiled for a few padded sizes, and gives jit's results at all others."""

    def __init__(
        self,
        fun: Callable[..., Any],
        exact: Any,
        pipeline: Pipeline,
        jit_options: Mapping[str, Any],
        shape_options: tuple[Any, Any, Any],
    ) -> None:
        functools.update_wrapper(self, exact, updated=())
        self.__wrapped__, self.__name__ = fun, getattr(exact, "__name__", type(fun).__name__)
        self._arguments = fun, exact, pipeline, jit_options, shape_options
        self._exact, self._pipeline = exact, pipeline
        self._new_family = functools.partial(Family, fun, pipeline, jit_options)
        dynamic, constraints, buckets = shape_options
        self._parameters = Parameters(fun, jit_options)
        self._axes = specs.Discovered() if dynamic is True else specs.Declared(dynamic, self._parameters)
        self._limits = Limits(constraints, buckets, self._axes.names)

        self._lock = threading.RLock()
        self._plans: dict[Hashable, Plan] = {}
        self._families: dict[Hashable, Family] = {}
        self._warned: set[str] = set()
        self._compilations: collections.deque[Remark] = collections.deque(maxlen=100)
        # These speak of one call at its true size, as they do for `jax.jit`.
        self.lower, self.trace, self.eval_shape = exact.lower, exact.trace, exact.eval_shape

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._split(args, kwargs)
        if call is None:
            return self._exact(*args, **kwargs)
        key = call.form, call.avals, tuple(map(call.sharding, range(len(call.leaves)))), ir.trace_settings()
        if (plan := self._plans.get(key)) is None:
            with self._lock:
                plan = self._plan(call, remember=True)
                self._announce(plan)
                _keep(self._plans, key, plan, _MOST_PLANS)
        return plan.run(call.leaves) if plan.program else self._exact(*args, **kwargs)

    def _split(self, args: Any, kwargs: Any) -> Call | None:
        """None under a transformation, which fixes the sizes, and for arguments that jit should reject itself."""
        try:
            return self._parameters.split(args, kwargs) if ir.is_eager() else None
        except TypeError:
            return None

    def _solve(self, call: Call, *, remember: bool) -> tuple[Family, dict[str, int]]:
        layout = self._axes.layout(call, remember=remember)
        solution = specs.Solution(layout, call)
        self._limits.check(solution)
        family = self._new_family(call, layout, self._limits)
        if family.key not in self._families:
            _keep(self._families, family.key, family, _MOST_FAMILIES)
        return self._families[family.key], solution.sizes

    def _plan(self, call: Call, *, remember: bool) -> Plan:
        family, sizes = self._solve(call, remember=remember)
        if not sizes:
            first = isinstance(self._axes, specs.Discovered)
            return Plan("no axis has changed its size yet" if first else "no argument has a dynamic axis")
        return family.plan(call, sizes)

    def _announce(self, plan: Plan) -> None:
        if plan.obstacle:
            self._warn(plan.obstacle)
        if not plan.program:
            self._record(f"compiled for the exact size: {plan.summary}", plan)
        elif not plan.program.announced:
            plan.program.announced = True
            self._record(f"compiled a new bucket: {plan.summary}", plan)

    def _warn(self, obstacle: Obstacle) -> None:
        if obstacle.source not in self._warned:
            self._warned.add(obstacle.source)
            warnings.warn(f"jaxpasses: {self.__name__} compiles for each exact size where, {obstacle}.", stacklevel=4)

    def _record(self, message: str, plan: Plan) -> None:
        logging.info("jaxpasses: %s %s", self.__name__, message)
        self._compilations.append(self._remark(message, plan))

    def _remark(self, message: str, plan: Plan) -> Remark:
        source = plan.obstacle.source if plan.obstacle else self._pipeline.origin
        return Remark(_PASS_NAME, plan.program is not None, message, source)

    def precompile(self, /, *args: Any, **kwargs: Any) -> list[dict[str, int]]:
        """Compile the buckets for calls like this one, without running anything, and return their sizes.

        A dimension with given buckets or an upper bound gets all its buckets. Another gets those up to its
        size here. Arguments may be `jax.ShapeDtypeStruct`s.
        """
        call, compiled = self._parameters.split(args, kwargs), []
        with self._lock:
            family, sizes = self._solve(call, remember=True)
            if not sizes:
                raise ValueError("no axis is dynamic yet: name one in a spec, or first call with two different sizes")
            choices = [self._limits.ranges_to_compile(name, n, family.multiple(name)) for name, n in sizes.items()]
            for choice in itertools.product(*choices):
                program = family.program(dict(zip(sizes, choice)))
                if isinstance(program, Obstacle):
                    self._warn(program)
                    continue
                program.compile(call)
                compiled.append(dict(program.buckets))
                if not program.announced:
                    program.announced = True
                    self._record(f"compiled the bucket {program} ahead of time", Plan("", program=program))
        return compiled

    def _explained(self, args: Any, kwargs: Any) -> tuple[ir.Jaxpr | None, list[Remark]]:
        """The padded program that a call would run, if any, with remarks on it and on past compilations."""
        with self._lock:
            plan = self._plan(self._parameters.split(args, kwargs), remember=False)
            this_call = plan.summary if plan.program else f"runs at its exact size: {plan.summary}"
            remarks = [self._remark(this_call, plan), *self._compilations]
        return plan.program.erased if plan.program else None, remarks

    def clear_cache(self) -> None:
        """Forget every compiled program."""
        with self._lock:
            self._plans.clear()
            self._families.clear()
            self._exact.clear_cache()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return DynamicFunction, self._arguments

    def __repr__(self) -> str:
        return f"<optimized function {self.__name__} with dynamic shapes>"


def _keep(cache: dict[Hashable, Any], key: Hashable, value: Any, most: int) -> None:
    cache[key] = value
    if len(cache) > most:
        del cache[next(iter(cache))]
