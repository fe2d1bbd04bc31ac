"""The settings under which our own code is traced, whatever the user's are."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxpasses.ir import read
from jaxpasses.ir.read import Jaxpr

_WIDE_DTYPES = frozenset(map(np.dtype, ["int64", "uint64", "float64", "complex128"]))


@contextlib.contextmanager
def standard_settings(jaxpr: Jaxpr) -> Iterator[None]:
    """For code that is added to `jaxpr`. The user's checks have seen the user's code, and are not about ours.

    A function may enable 64-bit types for a part of itself, and is lowered after that part has ended.
    """
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
        jax.debug_key_reuse(False),
        jax.check_tracer_leaks(False),
        jax.explain_cache_misses(False),
        jax.no_tracing(False),
        jax.disable_jit(False),
        jax.enable_x64(jax.enable_x64.value or _has_wide_types(jaxpr.jaxpr)),
    ):
        yield


@read.per_jaxpr
def _has_wide_types(jaxpr: Any) -> bool:
    made = (var for eqn in jaxpr.eqns for var in eqn.outvars)
    if any(getattr(var.aval, "dtype", None) in _WIDE_DTYPES for var in (*jaxpr.constvars, *jaxpr.invars, *made)):
        return True
    return any(_has_wide_types(inner) for eqn in jaxpr.eqns if eqn.params for inner in read.nested_jaxprs(eqn))
