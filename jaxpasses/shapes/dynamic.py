"""What `optimize(dynamic=...)` returns: it pads a call's arguments, runs its bucket's program, and trims."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import threading
import types
import warnings
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
from absl import logging

from jaxpasses import ir
from jaxpasses.context import Remark
from jaxpasses.pipeline import Pipeline
from jaxpasses.shapes import specs
from jaxpasses.shapes.buckets import Limits
from jaxpasses.shapes.frequent import Frequent, Started
from jaxpasses.shapes.obstacles import PaddingObstacle
from jaxpasses.shapes.planning import Family
from jaxpasses.shapes.programs import CallPlan, Launch, Program, listed
from jaxpasses.shapes.shortcuts import Shortcuts
from jaxpasses.staging.calls import Call, Parameters
from jaxpasses.staging.tracebacks import drop_own_frames
from jaxpasses.staging.unchecked import OtherCall, call_without_tracing, checked

ERASE_SHAPES = "EraseShapes"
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
        self._plans: dict[Hashable, CallPlan] = {}
        self._families: dict[Hashable, Family] = {}
        self._shortcuts, self._frequent = Shortcuts(self._parameters, _MOST_PLANS), Frequent()
        self._warned: set[str] = set()
        self._compilations: collections.deque[Remark] = collections.deque(maxlen=100)

    # These three speak of one call at its true size, as they do for `jax.jit`.
    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        return self._exact.lower(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._exact.trace(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._exact.eval_shape(*args, **kwargs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._call(args, kwargs)
        except Exception as error:
            drop_own_frames(error)
            raise

    def _call(self, args: Any, kwargs: Any) -> Any:
        if not ir.is_eager():  # A transformation fixes the sizes.
            return self._exact(*args, **kwargs)
        if jax.debug_nans.value or jax.debug_infs.value:
            # The search for the operation at fault must not stop at one in the padding.
            with contextlib.suppress(FloatingPointError), checked():
                return self._call_checked(args, kwargs)
            return self._exact(*args, **kwargs)
        if known := self._shortcuts.find(args, kwargs):
            key, plan, arguments = known
            try:
                if plan.launch is None:
                    return call_without_tracing(self._pipeline, self._exact, args, kwargs)
                return self._run(plan, arguments, args, kwargs)
            except (OtherCall, TypeError):  # Both come before anything runs.
                self._shortcuts.drop(key)
        with checked():
            return self._call_checked(args, kwargs)

    def _call_checked(self, args: Any, kwargs: Any) -> Any:
        try:
            call = self._parameters.split(args, kwargs)
        except TypeError:  # jit rejects such arguments in its own words.
            return self._exact(*args, **kwargs)
        key = _key_of(call)
        plan, results = self._plans.get(key), None
        if plan is None:
            with self._lock:
                plan, results = self._plan(call, runs=True)
                if plan.obstacle:
                    self.trace(*args, **kwargs)  # so that the user's own errors are raised by jit, with no warning
                    self._warn(plan.obstacle, stacklevel=5)
                self._announce(plan)
                _keep(self._plans, key, plan, _MOST_PLANS)
        with self._lock:
            self._shortcuts.add(args, kwargs, plan)
        if plan.launch is None:
            return self._exact(*args, **kwargs)
        arguments = list(call.arguments.values())
        return self._run(plan, arguments, args, kwargs) if results is None else plan.run(arguments, results)

    def _run(self, plan: CallPlan, arguments: list[Any], args: Any, kwargs: Any) -> Any:
        if (account := plan.account) is None:
            return plan.run(arguments)
        if self._frequent.is_due(account):
            with self._lock, checked():
                self._frequent.settle(account, lambda: self._start_exact(plan, args, kwargs))
        return (account.exact or plan).run(arguments)

    def _start_exact(self, plan: CallPlan, args: Any, kwargs: Any) -> Started:
        call = self._parameters.split(args, kwargs)
        family, sizes = self._solve(call, remember=False)
        if family.is_precompiled or not family.serves(plan) or not (started := family.start_exact(call, sizes, plan)):
            return None
        self._record(Remark(ERASE_SHAPES, True, f"compiled again: {started[0].summary}", self._pipeline.origin))
        return started

    def _solve(self, call: Call, *, remember: bool) -> tuple[Family, dict[str, int]]:
        layout = self._axes.layout(call, remember=remember)
        solution = specs.Solution(layout, call)
        self._limits.check(solution)
        family = self._new_family(call, layout, self._limits)
        if family.key not in self._families:
            _keep(self._families, family.key, family, _MOST_FAMILIES)
        family = self._families[family.key]
        family.forget_if_stale()
        return family, solution.sizes

    def _plan(self, call: Call, *, runs: bool) -> tuple[CallPlan, list[Any] | None]:
        """The plan for a new size and, if they were computed meanwhile, the padded results."""
        family, sizes = self._solve(call, remember=runs)
        if not sizes:
            is_waiting = isinstance(self._axes, specs.Discovered)
            return CallPlan(
                "no axis has changed its size yet" if is_waiting else "no argument has a dynamic axis"
            ), None
        if 0 in sizes.values():
            return CallPlan(f"{listed(sizes)} leaves nothing to pad"), None
        with contextlib.ExitStack() as stack:
            launch, results = family.launch(call, sizes, runs=runs), None
            if runs and family.last_was_confirmed and isinstance(launch, Launch):
                results = stack.enter_context(launch.head_start(list(call.arguments.values())))
            return family.plan(call, sizes, launch), results

    def _announce(self, plan: CallPlan) -> None:
        if plan.launch:
            self._note_compiled(plan.launch.program, f"compiled a new bucket: {plan.summary}")
        else:
            self._record(self._remark(f"compiled for the exact size: {plan.summary}", plan))

    def _note_compiled(self, program: Program, message: str) -> None:
        if not program.is_compiled:
            program.is_compiled = True
            self._record(Remark(ERASE_SHAPES, True, message, self._pipeline.origin))

    def _warn(self, obstacle: PaddingObstacle, stacklevel: int) -> None:
        if obstacle.source not in self._warned:
            self._warned.add(obstacle.source)
            message = f"jaxpasses: {self.__name__} compiles for each exact size where, {obstacle}."
            warnings.warn(message, stacklevel=stacklevel)

    def _record(self, remark: Remark) -> None:
        logging.info("jaxpasses: %s %s", self.__name__, remark.message)
        self._compilations.append(remark)

    def _remark(self, message: str, plan: CallPlan) -> Remark:
        source = plan.obstacle.source if plan.obstacle else self._pipeline.origin
        return Remark(ERASE_SHAPES, plan.launch is not None, message, source)

    def precompile(self, /, *args: Any, **kwargs: Any) -> list[dict[str, int]]:
        """Compile the buckets for calls like this one, without running anything, and return their sizes.

        A dimension with given buckets or an upper bound gets all its buckets. Another gets those up to its
        size here. Arguments may be `jax.ShapeDtypeStruct`s.
        """
        call, compiled = self._parameters.split(args, kwargs), []
        with self._lock, checked():
            family, sizes = self._solve(call, remember=True)
            family.is_precompiled = True
            if not sizes:
                raise ValueError("no axis is dynamic yet: name one in a spec, or first call with two different sizes")
            choices = [self._limits.ranges_to_compile(name, n) for name, n in sizes.items()]
            for choice in itertools.product(*choices):
                program = family.program(dict(zip(sizes, choice)))
                if isinstance(program, PaddingObstacle):
                    self.trace(*args, **kwargs)
                    self._warn(program, stacklevel=3)
                    continue
                program.lower(list(call.arguments.values())).compile()
                compiled.append(dict(program.buckets))
                self._note_compiled(program, f"compiled the bucket {listed(program.buckets)} ahead of time")
        return compiled

    def describe(self, args: Any, kwargs: Any) -> tuple[ir.Jaxpr | None, Remark, list[Remark]]:
        """The padded program that a call would run, if any, a remark on that call, and one on each past compilation."""
        with self._lock:
            call = self._parameters.split(args, kwargs)
            plan = self._plans.get(_key_of(call)) or self._plan(call, runs=False)[0]
            if plan.account and plan.account.exact:
                return None, self._remark(plan.account.exact.summary, plan), list(self._compilations)
            this_call = plan.summary if plan.launch else f"runs at its exact size: {plan.summary}"
            erased = plan.launch.program.erased if plan.launch else None
            return erased, self._remark(this_call, plan), list(self._compilations)

    def clear_cache(self) -> None:
        """Forget every compiled program."""
        with self._lock:
            self._plans.clear()
            self._families.clear()
            self._shortcuts, self._frequent = Shortcuts(self._parameters, _MOST_PLANS), Frequent()
            self._exact.clear_cache()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return DynamicFunction, self._arguments

    def __repr__(self) -> str:
        return f"<optimized function {self.__name__} with dynamic shapes>"


def _key_of(call: Call) -> Hashable:
    return call.form, call.avals, tuple(map(call.sharding, range(len(call.leaves)))), ir.trace_settings()


def _keep(cache: dict[Hashable, Any], key: Hashable, value: Any, most: int) -> None:
    cache[key] = value
    if len(cache) > most:
        del cache[next(iter(cache))]
