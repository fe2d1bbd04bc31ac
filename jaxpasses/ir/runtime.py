"""What code that runs outside `jax.jit`, and calls it, must know about JAX's state."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import jax
from jax.extend import core, linear_util
from jax.extend.random import threefry_prng_impl

from jaxpasses.ir import private

with jax.core.eval_context():
    _EAGER = core.get_opaque_trace_state()

# The default generator's functions, which work on a key's data.
THREEFRY = threefry_prng_impl


def is_eager() -> bool:
    """Whether no transformation is tracing, so that calls give arrays."""
    return bool(core.get_opaque_trace_state() == _EAGER) and not jax.config.jax_disable_jit  # type: ignore[attr-defined]


def checks_nans() -> bool:
    return bool(jax.debug_nans.value or jax.debug_infs.value)


def forget_when_nans_are_checked() -> None:
    """Have JAX compile anew once `debug_nans` or `debug_infs` is set, since a cached program may hide a NaN."""
    _MAY_HIDE_NANS.set()


def _forget_if_checking() -> None:
    if _MAY_HIDE_NANS.is_set() and checks_nans():
        _MAY_HIDE_NANS.clear()
        jax.clear_caches()


_MAY_HIDE_NANS = threading.Event()
private.on_nan_checks_changing(_forget_if_checking)


def trace_settings() -> Hashable:
    """A token for the settings that jit's cache depends on, such as x64. `jax.clear_caches` makes a new one."""
    return _token(_NOTHING)


# JAX adds those settings to the key of this cache.
_token = linear_util.cache(lambda _: object())
_NOTHING = linear_util.wrap_init(is_eager, debug_info=core.DebugInfo("jaxpasses", "settings", None, None))


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Tracing makes many objects and few cycles, and each full collection that they set off walks the whole heap."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def weakly_typed(array: Any) -> Any:
    """The same buffers with a weak type. Every JAX function that does this compiles for each shape."""
    shards = [shard.data for shard in array.addressable_shards]
    return type(array)(jax.typeof(array).update(weak_type=True), array.sharding, shards, committed=array.committed)
