"""The decorator."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any, overload

import jax

from jaxpasses import ir
from jaxpasses.pipeline import Pass, Pipeline

_JIT_OPTIONS = [name for name in inspect.signature(jax.jit).parameters if name != "fun"]


@overload
def optimize(
    fun: Callable[..., Any],
    /,
    *,
    passes: Iterable[Pass] | None = None,
    strict: bool = False,
    verify: bool = False,
    **jit_options: Any,
) -> jax.stages.Wrapped: ...


@overload
def optimize(
    *, passes: Iterable[Pass] | None = None, strict: bool = False, verify: bool = False, **jit_options: Any
) -> Callable[[Callable[..., Any]], jax.stages.Wrapped]: ...


def optimize(
    *fun: Any, passes: Iterable[Pass] | None = None, strict: bool = False, verify: bool = False, **jit_options: Any
) -> Any:
    """Compile a function as `jax.jit` does, without the work that it would throw away.

    Use it as `@optimize`, `@optimize(...)` or `optimize(fun, ...)`. If the environment variable
    `JAXPASSES_DISABLE` is 1 at that moment, the result is plain `jax.jit`.

    Args:
        fun: The function.
        passes: The rewrites to run, in order. The default is `passes.DEFAULT`.
        strict: Keep a NaN or infinity that reaches a result only by being multiplied by zero.
        verify: Check the jaxpr after every pass, and raise if a pass fails.
        **jit_options: Any keyword of `jax.jit`.

    Returns:
        A jitted function, with `lower`, `trace` and `eval_shape`.
    """
    pipeline = Pipeline.create(passes, strict, verify)
    if unknown := sorted(jit_options.keys() - _JIT_OPTIONS):
        known = ", ".join(["passes", "strict", "verify", *_JIT_OPTIONS])
        raise TypeError(f"optimize() has no option {unknown[0]!r}. Its options are {known}.")
    if len(fun) > 1:
        raise TypeError("optimize() takes one function; give its options as keywords")

    def decorate(fun: Callable[..., Any]) -> Any:
        if not callable(fun):
            raise TypeError(f"optimize() needs a function, not {fun!r}")
        if os.environ.get("JAXPASSES_DISABLE", "").strip().lower() in ("1", "true", "yes", "on"):
            return jax.jit(fun, **jit_options)
        shardings = jit_options.get("in_shardings"), jit_options.get("out_shardings")
        located = Pipeline(pipeline.passes, pipeline.strict, pipeline.verify, _origin(fun), shardings)
        return jax.jit(_defer(fun, located, jit_options), **jit_options)

    return decorate(*fun) if fun else decorate


def _defer(fun: Callable[..., Any], pipeline: Pipeline, jit_options: dict[str, Any]) -> Callable[..., Any]:
    # The user's code is traced by a jit of its own, so its errors name its own arguments.
    static = {name: jit_options[name] for name in ("static_argnums", "static_argnames") if name in jit_options}
    deferred = ir.deferring(jax.jit(fun, **static), pipeline)
    functools.update_wrapper(deferred, fun, updated=())
    if inspect.isfunction(fun):
        vars(deferred).update({**vars(fun), **vars(deferred)})
    if not hasattr(fun, "__name__"):
        deferred.__name__ = deferred.__qualname__ = getattr(_innermost(fun), "__name__", type(fun).__name__)
    return deferred


def _innermost(fun: Any) -> Any:
    fun = inspect.unwrap(fun)
    return _innermost(fun.func) if isinstance(fun, functools.partial) else fun


def _origin(fun: Any) -> str:
    fun = _innermost(fun)
    code = getattr(fun, "__code__", None) or getattr(type(fun).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(fun)
