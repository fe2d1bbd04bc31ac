"""Whether two programs gave the same results."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpasses import ir

_TIMES_A_NUDGE = 4
# Results that are further apart say nothing, whatever the cause.
_MOST_ROUNDING = 0.1


def difference(results: Any, under_jit: Any) -> str:
    """How the results differ, in a line. Empty if they agree."""
    try:
        assert_same_results(results, under_jit)
    except AssertionError as error:
        return " ".join(str(error).split())[:200]
    return ""


def is_rounding(results: Any, under_jit: Any, nudged: Any) -> bool:
    """Whether they differ no more than jit's own results do for `nudged` arguments."""
    return _distance(results, under_jit) <= min(_TIMES_A_NUDGE * _distance(nudged, under_jit), _MOST_ROUNDING)


def nudged(argument: Any) -> Any:
    """With each float but zero changed in its last bit."""
    if not jnp.issubdtype(argument.dtype, jnp.floating):
        return argument
    return argument * (1 + float(jnp.finfo(argument.dtype).eps))


def _distance(results: Any, others: Any) -> float:
    """The largest difference, as a share of its array's largest value. Only finite floats can be near each other."""
    largest = 0.0
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(others)):
        if not difference(got, want):
            continue
        if not jnp.issubdtype(want.dtype, jnp.floating) or not jnp.isfinite(got - want).all():
            return np.inf
        largest = max(largest, float(jnp.abs(got - want).max() / jnp.abs(want).max()))
    return largest


def assert_same_results(results: Any, under_jit: Any, rtol: float | None = None, atol: float | None = None) -> None:
    """Trees and types must match, floats must be close, and all else must be equal."""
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
