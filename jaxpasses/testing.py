"""Check that passes keep a function's meaning. For this project's tests, and for yours."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxpasses.measure.comparing import assert_same_results
from jaxpasses.optimize import unbind, unwrap
from jaxpasses.pipeline import AnyPass, Pipeline
from jaxpasses.shapes.dynamic import DynamicFunction
from jaxpasses.staging.deferring import Deferring

__all__ = ["assert_equivalent"]


def assert_equivalent(
    fun: Callable[..., Any],
    *args: Any,
    passes: Iterable[AnyPass] | None = None,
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
