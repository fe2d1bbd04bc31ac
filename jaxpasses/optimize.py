"""The decorator."""

from __future__ import annotations

import collections
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, overload

import jax
import numpy as np

from jaxpasses import ir
from jaxpasses.dynamic import DynamicFunction
from jaxpasses.pipeline import Pass, Pipeline
from jaxpasses.protocols import Optimized, OptimizedDynamic, P, R
from jaxpasses.tracebacks import drop_own_frames

_OWN_OPTIONS = ["passes", "strict", "verify", "dynamic", "constraints", "buckets"]
_JIT_OPTIONS = [name for name in inspect.signature(jax.jit).parameters if name != "fun"]
_OPTIONS: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()

Specs = Literal[True] | str | Mapping[Any, Any] | Sequence[Any]
Buckets = Mapping[str, Iterable[int]] | Iterable[int] | None


@overload
def optimize(fun: Callable[P, R], /, *, dynamic: Specs, **options: Any) -> OptimizedDynamic[P, R]: ...


@overload
def optimize(
    fun: Callable[P, R],
    /,
    *,
    passes: Iterable[Pass] | None = None,
    strict: bool = False,
    verify: bool = False,
    **options: Any,
) -> Optimized[P, R]: ...


@overload
def optimize(*, dynamic: Specs, **options: Any) -> Callable[[Callable[P, R]], OptimizedDynamic[P, R]]: ...


@overload
def optimize(
    *, passes: Iterable[Pass] | None = None, strict: bool = False, verify: bool = False, **options: Any
) -> Callable[[Callable[P, R]], Optimized[P, R]]: ...


def optimize(
    *fun: Any,
    passes: Iterable[Pass] | None = None,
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
    if unknown := sorted(jit_options.keys() - _JIT_OPTIONS):
        known = ", ".join([*_OWN_OPTIONS, *_JIT_OPTIONS])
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
        if os.environ.get("JAXPASSES_DISABLE", "").strip().lower() in ("1", "true", "yes", "on"):
            plain: Any = jax.jit(fun, **jit_options)
            if not is_static:
                plain.precompile = lambda *args, **kwargs: []
            return plain
        deferred = _Deferred.of(fun, pipeline, jit_options)
        jitted: Any = jax.jit(deferred, **jit_options)
        # This also keeps `fun` alive.
        functools.update_wrapper(jitted, fun, updated=["__dict__"] if inspect.isfunction(fun) else [])
        if not is_static:
            jitted = DynamicFunction(fun, jitted, deferred.pipeline, jit_options, (dynamic, constraints, buckets))
        own = pipeline.passes, strict, verify, dynamic, constraints, buckets
        _OPTIONS[jitted] = dict(zip(_OWN_OPTIONS, own)) | jit_options
        return jitted

    return decorate(*fun) if fun else decorate


def unbind(fun: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Turn the call of a jitted or optimized method into a call of its function."""
    if inspect.ismethod(fun) and isinstance(fun.__func__, jax.stages.Wrapped):
        return fun.__func__, (fun.__self__, *args)
    return fun, args


def unwrap(fun: Any) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function and the options that were given to `optimize`. Any other function has no options."""
    is_optimized = isinstance(fun, jax.stages.Wrapped) and fun in _OPTIONS
    return (fun.__wrapped__, dict(_OPTIONS[fun])) if is_optimized else (fun, {})


class _Deferred:
    """What the outer jit traces: the user's function, held back for the passes.

    JAX caches compiled code by function, for as long as the function lives. So that optimizing a function
    again hits that cache, this wrapper is kept for as long as the user's function is, and refers to it weakly.
    """

    _made: ClassVar[dict[int, collections.deque[_Deferred]]] = {}

    def __init__(self, fun: Callable[[], Any], pipeline: Pipeline, options: dict[str, Any]) -> None:
        self._fun, self._options = fun, options
        shardings = options.get("in_shardings"), options.get("out_shardings")
        self.pipeline = Pipeline(pipeline.passes, pipeline.strict, pipeline.verify, _origin(fun()), shardings)
        self.__name__ = getattr(fun(), "__name__", getattr(_innermost(fun()), "__name__", type(fun()).__name__))

    @classmethod
    def of(cls, fun: Callable[..., Any], pipeline: Pipeline, jit_options: dict[str, Any]) -> _Deferred:
        if id(fun) not in cls._made:
            weakref.finalize(fun, cls._made.pop, id(fun), None)
        made = cls._made.setdefault(id(fun), collections.deque(maxlen=8))
        new = cls(weakref.ref(fun), pipeline, jit_options)
        for old in tuple(made):
            if old.pipeline.has_options_of(pipeline) and old._options == jit_options:
                return old
        made.append(new)
        return new

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._fun()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A jit of its own makes errors name the user's arguments. It is new each time, so it caches nothing.
        fun = self._fun()
        fresh = functools.wraps(fun, updated=())(lambda *args, **kwargs: fun(*args, **kwargs))
        static = {name: value for name, value in self._options.items() if name.startswith("static_")}
        try:
            return ir.deferring(jax.jit(fresh, **static), self.pipeline)(*args, **kwargs)
        except Exception as error:
            drop_own_frames(error)
            raise

    def __repr__(self) -> str:
        return repr(self._fun())

    def __reduce__(self) -> Any:
        return _Deferred, (functools.partial(_identity, self._fun()), self.pipeline, self._options)


def _identity(value: Any) -> Any:
    return value


def _innermost(fun: Any) -> Any:
    fun = inspect.unwrap(fun)
    return _innermost(fun.func) if isinstance(fun, functools.partial) else fun


def _origin(fun: Any) -> str:
    fun = _innermost(fun)
    code = getattr(fun, "__code__", None) or getattr(type(fun).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(fun)
