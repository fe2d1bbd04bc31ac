"""How an optimized function looks to a type checker."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

import jax

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)


class Optimized(Protocol[P, R_co]):
    """A jitted function with the signature of the one that it wraps."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered: ...

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced: ...

    def eval_shape(self, *args: Any, **kwargs: Any) -> Any: ...

    def clear_cache(self) -> None: ...

    @overload
    def __get__(self, instance: None, owner: Any = None, /) -> Self: ...

    @overload
    def __get__(self: Callable[Concatenate[Any, Q], R], instance: Any, owner: Any = None, /) -> Callable[Q, R]: ...


class OptimizedDynamic(Optimized[P, R_co], Protocol):
    def precompile(self, *args: Any, **kwargs: Any) -> list[dict[str, int]]: ...
