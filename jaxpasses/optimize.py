"""The decorator."""

from __future__ import annotations

import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, overload

import jax
import numpy as np

from jaxpasses import ir
from jaxpasses.pipeline import AnyPass, Pipeline
from jaxpasses.shapes.dynamic import DynamicFunction
from jaxpasses.staging.deferring import Deferring
from jaxpasses.staging.protocols import Optimized, OptimizedDynamic, P, R

_OWN_OPTIONS = ["passes", "strict", "verify", "dynamic", "constraints", "buckets"]
JIT_OPTIONS = [name for name in inspect.signature(jax.jit).parameters if name != "fun"]
_JITTED: Any = type(jax.jit(lambda: None))
# For each optimized function, a weak reference to the user's, and its options.
_GIVEN: weakref.WeakKeyDictionary[Any, tuple[Any, dict[str, Any]]] = weakref.WeakKeyDictionary()

Specs = Literal[True] | str | Mapping[Any, Any] | Sequence[Any]
Buckets = Mapping[str, Iterable[int]] | Iterable[int] | None


@overload
def optimize(fun: Callable[P, R], /, *, dynamic: Specs, **options: Any) -> OptimizedDynamic[P, R]: ...


@overload
def optimize(
    fun: Callable[P, R],
    /,
    *,
    passes: Iterable[AnyPass] | None = None,
    strict: bool = False,
    verify: bool = False,
    **options: Any,
) -> Optimized[P, R]: ...


@overload
def optimize(*, dynamic: Specs, **options: Any) -> Callable[[Callable[P, R]], OptimizedDynamic[P, R]]: ...


@overload
def optimize(
    *, passes: Iterable[AnyPass] | None = None, strict: bool = False, verify: bool = False, **options: Any
) -> Callable[[Callable[P, R]], Optimized[P, R]]: ...


def optimize(
    *fun: Any,
    passes: Iterable[AnyPass] | None = None,
    strict: bool = False,
    verify: bool = False,
    dynamic: Specs | bool | None = None,
    constraints: Iterable[str] | None = None,
    buckets: Buckets = None,
    **jit_options: Any,
) -> Any:
    """Compile a function as `jax.jit` does, without the work that it would throw away.

    Use it as `@optimize`, `@optimize(...)` or `optimize(fun, ...)`. If the environment variable
    `JAXPASSES_DISABLE` is 1 at that moment, nothing is rewritten or padded.

    Args:
        fun: The function.
        passes: The rewrites to run, in order. The default is `passes.DEFAULT`.
        strict: Keep a NaN or infinity that reaches a result only by being multiplied by zero.
        verify: Check the jaxpr after every pass, and raise if a pass fails.
        dynamic: The axes whose sizes change between calls, such as `{"x": "n, _"}`, or True to find them.
            A few programs on padded arrays then serve all sizes.
        constraints: What holds for those sizes, such as `["n <= 1024"]`.
        buckets: The sizes to pad to, such as `{"n": [64, 256, 1024]}`.
        **jit_options: Any keyword of `jax.jit`.

    Returns:
        A jitted function, with `lower`, `trace` and `eval_shape`. With `dynamic` it also has `precompile`.
    """
    pipeline = Pipeline.create(passes, strict, verify)
    if unknown := sorted(jit_options.keys() - JIT_OPTIONS):
        known = ", ".join([*_OWN_OPTIONS, *JIT_OPTIONS])
        raise TypeError(f"optimize() has no option {unknown[0]!r}. Its options are {known}.")
    if len(fun) > 1:
        raise TypeError("optimize() takes one function; give its options as keywords")
    # These are read and compared more than once, which a generator or a NumPy array would not survive.
    for name, value in jit_options.items():
        if name.startswith(("static_", "donate_")) and np.iterable(value) and not isinstance(value, str):
            jit_options[name] = tuple(value)
    is_static = dynamic is None or dynamic is False
    if is_static and (constraints is not None or buckets is not None):
        raise TypeError("constraints and buckets need dynamic, which names the dimensions that they speak of")

    def decorate(fun: Callable[..., Any]) -> Any:
        if not callable(fun):
            raise TypeError(f"optimize() needs a function, not {fun!r}")
        if _is_disabled() or not _is_jittable(fun):
            plain: Any = jax.jit(fun, **jit_options)
            if not is_static:
                plain.precompile = lambda *args, **kwargs: []
            return plain
        deferring = Deferring.of(fun, pipeline, jit_options)
        jitted: Any = jax.jit(deferring, **jit_options)
        _take_identity(jitted, fun)
        if not is_static:
            jitted = DynamicFunction(fun, jitted, deferring.pipeline, jit_options, (dynamic, constraints, buckets))
        own = pipeline.passes, strict, verify, dynamic, constraints, buckets
        _GIVEN[jitted] = weakref.ref(fun), dict(zip(_OWN_OPTIONS, own)) | jit_options
        return jitted

    return decorate(*fun) if fun else decorate


def _is_disabled() -> bool:
    return os.environ.get("JAXPASSES_DISABLE", "").strip().lower() in ("1", "true", "yes", "on")


def _is_jittable(fun: Any) -> bool:
    """jit refuses the others, in its own words."""
    try:
        weakref.ref(fun)
    except TypeError:
        return False
    return not inspect.isgeneratorfunction(fun)


def _take_identity(jitted: Any, fun: Callable[..., Any]) -> None:
    """Give `jitted` the name and the attributes of `fun`, as jit would, and let it keep `fun` alive."""
    # Around a jitted function, the attributes include that jit's own state, which must not replace ours.
    vars(jitted).update({**getattr(fun, "__dict__", {}), **vars(jitted)})
    functools.update_wrapper(jitted, fun, updated=())
    # `functools.wraps` overwrites `__wrapped__`, and any name that another optimized function has too.
    setattr(jitted, f"_optimizes_{id(fun)}", fun)


def unbind(fun: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Turn the call of a jitted or optimized method into a call of its function."""
    if inspect.ismethod(fun) and isinstance(fun.__func__, jax.stages.Wrapped):
        return fun.__func__, (fun.__self__, *args)
    return fun, args


def unwrap(fun: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function and the options that were given to `optimize`.

    A jitted function stays as it is, with the options that a jit around it needs. Any other has no options.
    """
    if isinstance(fun, _JITTED | DynamicFunction) and fun in _GIVEN:
        plain, options = _GIVEN[fun]
        return plain(), dict(options)
    return fun, ir.argument_options(fun) if isinstance(fun, _JITTED) else {}
