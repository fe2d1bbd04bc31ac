"""The function that an optimized jit traces: the user's own, held back for the passes."""

from __future__ import annotations

import collections
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar

import jax

from jaxpasses import ir
from jaxpasses.pipeline import Pipeline
from jaxpasses.staging import unchecked
from jaxpasses.staging.calls import Parameters
from jaxpasses.staging.tracebacks import drop_own_frames

_MOST_VARIANTS = 8


class Deferring:
    """Calls a function inside a deferred call.

    JAX caches compiled code by function, for as long as the function lives. So that optimizing a function
    again hits that cache, this wrapper is kept for as long as the user's function is, and refers to it weakly.
    """

    # jit copies a function's `__dict__`, so ours holds nothing but the name.
    __slots__ = ("__dict__", "__weakref__", "_fun", "_options", "_parameters", "pipeline")
    _made: ClassVar[dict[int, collections.deque[tuple[Hashable, Deferring]]]] = {}

    def __init__(self, fun: Callable[[], Any], pipeline: Pipeline, options: Mapping[str, Any]) -> None:
        self._fun, self._options, self._parameters = fun, options, Parameters(fun(), options)
        self.__name__ = getattr(fun(), "__name__", getattr(_innermost(fun()), "__name__", type(fun()).__name__))
        about = _origin(fun()), (options.get("in_shardings"), options.get("out_shardings")), str(self.__name__)
        self.pipeline = Pipeline(pipeline.passes, pipeline.strict, pipeline.verify, *about)

    @classmethod
    def of(cls, fun: Callable[..., Any], pipeline: Pipeline, jit_options: Mapping[str, Any]) -> Deferring:
        """The caller must keep `fun` alive."""
        new = cls(weakref.ref(fun), pipeline, jit_options)
        try:
            state = hash(fun)
        except TypeError:  # Nothing would tell that it had changed, so it is traced again.
            return new
        if id(fun) not in cls._made:
            weakref.finalize(fun, cls._made.pop, id(fun), None)
        made = cls._made.setdefault(id(fun), collections.deque(maxlen=_MOST_VARIANTS))
        for old_state, old in tuple(made):
            # No finalizer runs once the interpreter exits, so the id may be a dead function's.
            is_same_function = old._fun() is fun and old_state == state
            if is_same_function and old.pipeline.has_options_of(pipeline) and old._options == jit_options:
                return old
        made.append((state, new))
        return new

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._fun()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        unchecked.require_allowed(self.pipeline)
        fun = self._fun()
        try:
            if not ir.is_staging():
                return fun(*args, **kwargs)
            form, _, leaves = self._parameters.flatten(args, kwargs)
            static = [place for place, _, _ in form.static]
            numbers = [place for place in static if isinstance(place, int)]
            keywords = [place for place in static if isinstance(place, str)]
            names = jax.api_util.debug_info("jit", fun, args, kwargs, static_argnums=numbers, static_argnames=keywords)
            return ir.stage(functools.partial(form.apply, fun), leaves, self.pipeline, names)
        except Exception as error:
            drop_own_frames(error)
            raise

    def __repr__(self) -> str:
        return repr(self._fun())

    def __reduce__(self) -> Any:
        return Deferring, (functools.partial(_identity, self._fun()), self.pipeline, self._options)


def _identity(value: Any) -> Any:
    return value


def _innermost(fun: Any) -> Any:
    fun = inspect.unwrap(fun)
    return _innermost(fun.func) if isinstance(fun, functools.partial) else fun


def _origin(fun: Any) -> str:
    fun = _innermost(fun)
    code = getattr(fun, "__code__", None) or getattr(type(fun).__call__, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(fun)
