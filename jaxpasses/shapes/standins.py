"""Forms of some of JAX's functions that can be traced with a symbolic size. JAX's own ask for a number.

Both traces that confirm a size use them. Their results equal those of the originals, which the tests check.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir

_FUNCTIONS = frozenset({"_conv", "_convolve_nd", "_interp", "_searchsorted_impl", "choice", "searchsorted"})
# It is local to a thread and part of jit's key, so nothing that is traced with it on serves other code.
_IS_ON: Any = jax.make_user_context(False)
_LOCK = threading.RLock()


def could_help(error: Exception) -> bool:
    """Whether a trace failed inside one of those functions."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(
        frame.f_code.co_name in _FUNCTIONS and frame.f_globals["__name__"].startswith("jax.") for frame, _ in frames
    )


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    numpy, search, convolution = ir.numpy_internals()
    ours: dict[tuple[Any, str], Callable[..., Any]] = {
        search: _search,
        convolution: _convolve,
        (jax.random, "choice"): _choice,
    }
    with _LOCK, _IS_ON(True), contextlib.ExitStack() as stack:
        for (module, name), standin in ours.items():
            if original := getattr(module, name, None):
                stack.enter_context(mock.patch.object(module, name, functools.partial(_either, original, standin)))
        if numpy:
            stack.enter_context(mock.patch.object(numpy, "len", functools.partial(_either, len, _len), create=True))
        yield


def _either(original: Callable[..., Any], ours: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return ours(original, *args, **kwargs) if _IS_ON.value else original(*args, **kwargs)


def _len(original: Any, value: Any) -> Any:
    return value.shape[0] if isinstance(value, jax.core.Tracer) and value.ndim else original(value)


def _convolve(original: Any, *args: Any, **options: Any) -> Any:
    """The padding that `jnp.convolve` asks for follows from a size, which only `lax.pad` takes."""
    if len(args) != 4 or isinstance(args[3], str) or not options.keys() <= {"precision", "preferred_element_type"}:
        return original(*args, **options)
    x, y, strides, padding = args
    padded = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0)] * 2 + [(low, high, 0) for low, high in padding])
    return original(padded, y, strides, [(0, 0)] * len(padding), **options)


def _choice(
    original: Any, key: Any, a: Any, shape: Any = (), replace: bool = True, p: Any = None, *args: Any, **kwargs: Any
) -> Any:
    is_count = isinstance(a, int) or jax.export.is_symbolic_dim(a)
    return original(key, jnp.arange(a) if is_count and p is not None else a, shape, replace, p, *args, **kwargs)


def _search(original: Any, items: Any, queries: Any, *, side: str, method: str, **options: Any) -> Any:
    """A bisection with a run-time number of steps. It tries the same places as JAX's, for items out of order."""
    is_known = side in ("left", "right") and method in ("compare_all", "scan", "scan_unrolled", "sort")
    if not is_known or jnp.iscomplexobj(items) or items.shape[0] == 0:
        return original(items, queries, side=side, method=method, **options)
    items, queries = lax.stop_gradient(items), lax.stop_gradient(queries)
    # The other two methods count the smaller items, in any order.
    items = items if method.startswith("scan") else jnp.sort(items)
    count = jnp.full(queries.shape, jnp.asarray(items.shape[0], jnp.int32))

    def halve(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        low, high, left = state
        middle = low + ((high - low) >> 1)
        item = items.at[middle].get(mode="clip", wrap_negative_indices=False)
        # A NaN comes after all numbers.
        is_before = (
            (queries <= item) | jnp.isnan(item)
            if side == "left"
            else (queries < item) | (jnp.isnan(item) & ~jnp.isnan(queries))
        )
        return jnp.where(is_before, low, middle), jnp.where(is_before, middle, high), left >> 1

    start = jnp.zeros_like(count), count, jnp.asarray(items.shape[0], jnp.int32)
    return lax.while_loop(lambda state: state[2] > 0, halve, start)[1]
