"""Check that passes keep a function's meaning. For this project's tests, and for yours."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.deferring import Deferring
from jaxpasses.dynamic import DynamicFunction
from jaxpasses.optimize import unbind, unwrap
from jaxpasses.pipeline import Pass, Pipeline

__all__ = ["assert_equivalent"]


def assert_equivalent(
    fun: Callable[..., Any],
    *args: Any,
    passes: Iterable[Pass] | None = None,
    strict: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    dynamic: Any = None,
    **kwargs: Any,
) -> None:
    """Assert that `fun(*args, **kwargs)` gives under `optimize` what it gives under `jax.jit`.

    Trees, shapes, dtypes and weak types must match, and integers, booleans and keys must be equal.
    The jaxpr is checked after every pass. `JAXPASSES_DISABLE` has no effect here.

    Args:
        passes: As for `optimize`.
        strict: As for `optimize`.
        rtol: The relative tolerance for floats. The default depends on their precision.
        atol: Their absolute tolerance. The default is `rtol` times the array's largest finite value.
        dynamic: Specs as for `optimize`. The call then runs padded, and it is an error if it cannot.
    """
    pipeline = Pipeline.create(passes, strict, verify=True)
    fun, args = unbind(fun, args)
    plain, own = unwrap(fun)
    static = {name: value for name, value in own.items() if name.startswith("static_")}
    if dynamic is True:
        raise ValueError("one call cannot show which axes change, so dynamic needs specs such as {'x': 'n, _'}")
    expected = jax.jit(fun, **static)(*args, **kwargs)
    if dynamic is None or dynamic is False:
        results = jax.jit(Deferring(lambda: fun, pipeline, static), **static)(*args, **kwargs)
    else:
        exact = jax.jit(Deferring(lambda: plain, pipeline, static), **static)
        limits = (own["constraints"], own["buckets"]) if own.get("dynamic") == dynamic else (None, None)
        padded = DynamicFunction(plain, exact, pipeline, static, (dynamic, *limits))
        program, remark, _ = padded.describe(args, kwargs)
        if program is None:
            raise AssertionError(f"nothing is padded, since the call {remark.message}")
        results = padded(*args, **kwargs)
    assert_same_results(results, expected, rtol, atol)


def assert_same_results(results: Any, under_jit: Any, rtol: float | None = None, atol: float | None = None) -> None:
    """The comparison of `assert_equivalent`, for results that are already there."""
    (got, got_tree), (want, tree) = jax.tree.flatten(results), jax.tree.flatten_with_path(under_jit)
    if got_tree != tree:  # type: ignore[operator]
        raise AssertionError(f"the results have the structure {got_tree}, but under jit {tree}")
    for (path, expected), actual in zip(want, got):
        _assert_close(actual, expected, rtol, atol, f"result{jax.tree_util.keystr(path)}")


def _assert_close(got: jax.Array, want: jax.Array, rtol: float | None, atol: float | None, name: str) -> None:
    if not ir.same_type(jax.typeof(got), jax.typeof(want)):
        raise AssertionError(f"{name} has the type {jax.typeof(got)}, but under jit {jax.typeof(want)}")
    message = f"{name} differs from jit's"
    if jnp.issubdtype(want.dtype, jax.dtypes.prng_key):
        got, want = jax.random.key_data(got), jax.random.key_data(want)
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        np.testing.assert_array_equal(got, want, err_msg=message)
        return
    wide = np.complex128 if jnp.iscomplexobj(want) else np.float64
    actual, expected = np.asarray(got).astype(wide), np.asarray(want).astype(wide)
    if rtol is None:
        rtol = float(jnp.finfo(want.dtype).eps) ** 0.7
    if atol is None:
        atol = rtol * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol, err_msg=message)
