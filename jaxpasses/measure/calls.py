"""Watch the calls of a script's compiled functions, and keep a sample of each function's arguments."""

from __future__ import annotations

import dataclasses
import time
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxpasses import ir
from jaxpasses.optimize import unwrap
from jaxpasses.pipeline import name_of
from jaxpasses.staging.calls import Parameters

_COMPILING = "jaxpr_trace_duration", "jaxpr_to_mlir_module_duration", "backend_compile_duration"


@dataclasses.dataclass(eq=False)
class Calls:
    """The calls of one function with one kind of arguments.

    Attributes:
        seconds: The time that they ran, without compiling.
        traced: None for a function that cannot be run again by itself, such as one from `pmap`.
        sample: Copies of the arrays of a recent call.
    """

    name: str
    called_at: str
    count: int = 0
    seconds: float = 0.0
    compiling: float = 0.0
    traced: Any = None
    sample: list[Any] = dataclasses.field(default_factory=list)


class Stopwatch:
    """Divides a run's time among compiling, running compiled functions, and its own work."""

    def __init__(self) -> None:
        self.calls: list[Calls] = []
        self.start, self.own_seconds = time.perf_counter(), 0.0
        self._spans: list[tuple[float, float]] = []
        jax.monitoring.register_event_duration_secs_listener(self._on_event)

    def watch(self, compiled: Any) -> Any:
        return _Watched(compiled, self)

    def stop(self) -> None:
        jax.monitoring.unregister_event_duration_listener(self._on_event)

    @property
    def compiling(self) -> float:
        return self.compiling_since(self.start)

    def compiling_since(self, start: float) -> float:
        """Traces nest, so the spans overlap. They are listed by their ends."""
        total, earliest = 0.0, float("inf")
        for begin, end in reversed(self._spans):
            if end < start:
                break
            total += max(min(end, earliest) - begin, 0.0)
            earliest = min(earliest, begin)
        return total

    def _on_event(self, event: str, duration_secs: float, **_: object) -> None:
        if event.endswith(_COMPILING):
            now = time.perf_counter()
            self._spans.append((now - duration_secs, now))


class _Watched:
    """Stands for a compiled function. It waits for each call's results, and so knows their time."""

    def __init__(self, compiled: Any, stopwatch: Stopwatch) -> None:
        self.__dict__.update(_compiled=compiled, _stopwatch=stopwatch, _calls={}, __wrapped__=compiled)
        self.__doc__ = compiled.__doc__

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_compiled"), name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return repr(self._compiled)

    def __reduce__(self) -> Any:
        return _as_it_is, (self._compiled,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        entered, stopwatch = time.perf_counter(), self._stopwatch
        flat = self._flatten(args, kwargs) if ir.is_eager() else None
        if flat is None:
            return self._compiled(*args, **kwargs)
        key, leaves = flat
        calls = self._calls.get(key) or Calls(name_of(self._compiled), ir.running_line())
        # Calls 1, 2, 4, 8 and so on are sampled, before they can donate their arguments.
        is_sampled = isinstance(self._compiled, jax.stages.Wrapped) and calls.count & (calls.count + 1) == 0
        sample = [x.copy() if isinstance(x, jax.Array | np.ndarray) else x for x in leaves] if is_sampled else []
        jax.block_until_ready(sample)

        start = time.perf_counter()
        results = self._compiled(*args, **kwargs)
        jax.block_until_ready([x for x in jax.tree.leaves(results) if isinstance(x, jax.Array)])
        end, compiling = time.perf_counter(), stopwatch.compiling_since(start)
        if not calls.count:
            self._calls[key] = calls
            stopwatch.calls.append(calls)
            # The trace is in jit's cache, so none of the script's code runs again.
            calls.traced = self._compiled.trace(*args, **kwargs) if is_sampled else None
        calls.count += 1
        calls.compiling += compiling
        calls.seconds += max(end - start - compiling, 0.0)
        calls.sample = sample or calls.sample
        stopwatch.own_seconds += start - entered + time.perf_counter() - end
        return results

    def _flatten(self, args: Any, kwargs: Any) -> tuple[Hashable, list[Any]] | None:
        """What tells one compiled program from another, and the arrays. None for arguments that jit will refuse."""
        try:
            form, _, leaves = Parameters(*unwrap(self._compiled)).flatten(args, kwargs)
            is_gone = any(isinstance(x, jax.Array) and x.is_deleted() for x in leaves)
            key = form, *(jax.typeof(x) if isinstance(self._compiled, jax.stages.Wrapped) else 0 for x in leaves)
            hash(key)
        except (TypeError, ValueError, OverflowError):
            return None
        return None if is_gone else (key, leaves)


def _as_it_is(compiled: Any) -> Any:
    return compiled
