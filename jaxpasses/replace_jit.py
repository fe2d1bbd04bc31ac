"""Make `jax.jit` mean `optimize`, for code in which a library calls jit."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxpasses import pipeline
from jaxpasses.optimize import JIT_OPTIONS, optimize
from jaxpasses.pipeline import AnyPass, Pipeline
from jaxpasses.report.summary import Summary

_JAX_JIT, _JAX_PMAP = jax.jit, jax.pmap
# JAX's own functions stay as they are, and ours need the real jit to build on and to compare with.
_EXEMPT = ("jax", "jaxpasses")
_in_force: list[Replacement] = []


def replace_jit(*, passes: Iterable[AnyPass] | None = None, strict: bool = False, verify: bool = False) -> Replacement:
    """From now on, let `jax.jit` and `jax.pmap` use `optimize` with these options.

    Functions that are already jitted stay so.

    Returns:
        A summary of the functions that are compiled from now on. It can undo the replacement, with `restore()` or
        as a context manager.
    """
    return Replacement(Pipeline.create(passes, strict, verify))


class Replacement(Summary):
    """A replacement of `jax.jit`, and what it has rewritten so far. Of several, the latest gives the options."""

    def __init__(
        self, options: Pipeline, *, keeps_programs: bool = True, watch: Callable[[Any], Any] = lambda fun: fun
    ) -> None:
        """`watch` is given each compiled function, and returns what stands for it."""
        super().__init__(keeps_programs=keeps_programs)
        self._options, self._watch = options, watch
        _in_force.append(self)
        pipeline.LISTENERS.append(self._record)
        jax.monitoring.register_event_duration_secs_listener(self._record_missed)
        _rebind({"jit": (_JAX_JIT, jit), "pmap": (_JAX_PMAP, pmap)})

    def restore(self) -> None:
        """Give `jax.jit` its own meaning again. Functions that were jitted in the meantime stay optimized."""
        if self in _in_force:
            _in_force.remove(self)
            pipeline.LISTENERS.remove(self._record)
            jax.monitoring.unregister_event_duration_listener(self._record_missed)
        if not _in_force:
            _rebind({"jit": (jit, _JAX_JIT), "pmap": (pmap, _JAX_PMAP)})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore()


@functools.wraps(_JAX_JIT, assigned=["__doc__"])
def jit(*fun: Any, **options: Any) -> Any:
    is_valid = len(fun) <= 1 and all(map(callable, fun)) and options.keys() <= {*JIT_OPTIONS}
    if not _in_force or not is_valid or _is_exempt(sys._getframe(1).f_globals.get("__name__")):
        return _JAX_JIT(*fun, **options)
    own, watch = _in_force[-1]._options, _in_force[-1]._watch
    decorate = optimize(passes=own.passes, strict=own.strict, verify=own.verify, **options)
    return watch(decorate(*fun)) if fun else lambda fun: watch(decorate(fun))


@functools.wraps(_JAX_PMAP, assigned=["__doc__"])
def pmap(fun: Any, *args: Any, **options: Any) -> Any:
    if not _in_force or not callable(fun) or _is_exempt(sys._getframe(1).f_globals.get("__name__")):
        return _JAX_PMAP(fun, *args, **options)
    own, static = _in_force[-1]._options, options.get("static_broadcasted_argnums", ())
    if np.iterable(static):  # It is read twice.
        static = options["static_broadcasted_argnums"] = tuple(static)
    optimized = optimize(fun, passes=own.passes, strict=own.strict, verify=own.verify, static_argnums=static)

    @functools.wraps(fun)
    def on_each_device(*args: Any, **kwargs: Any) -> Any:
        return optimized(*args, **kwargs)

    return _in_force[-1]._watch(_JAX_PMAP(on_each_device, *args, **options))


def _is_exempt(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _EXEMPT


def _rebind(changes: Mapping[str, tuple[Any, Any]]) -> None:
    """By name, the old function and the new. Also in each module that has run `from jax import jit`."""
    vars(jax).update({name: new for name, (_, new) in changes.items()})
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), type(sys)) and not _is_exempt(name):
            # Any other way of reading a module that is imported lazily would load it.
            names = object.__getattribute__(module, "__dict__")
            names.update({key: new for key, (old, new) in changes.items() if names.get(key) is old})
    # Equinox keeps one jit for all functions of the same name. It may be in the middle of its own import.
    if clear_caches := getattr(sys.modules.get("equinox"), "clear_caches", None):
        clear_caches()
