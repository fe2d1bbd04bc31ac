"""Pad arguments and trim results. JAX's own `pad` and slicing would compile for every size."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxpasses import ir
from jaxpasses.shapes.padding import fit

Shape = tuple[int, ...]

# Up to here, an accelerator's array crosses the bus and back in far less time than a compilation takes.
_MOST_BYTES_THROUGH_HOST = 2**20


def is_guarded() -> bool:
    """Whether the user has a transfer guard, which is not meant for padding."""
    guards = jax.transfer_guard_host_to_device, jax.transfer_guard_device_to_host, jax.transfer_guard_device_to_device
    return not {guard.value for guard in guards} <= {None, "allow"}


def resize(value: Any, read_as: Shape, fitted: Shape, result: Shape, *, may_stay_on_host: bool = False) -> Any:
    """Reshape to `read_as`, pad or cut to `fitted`, and reshape to `result`, keeping the type and the sharding.

    Args:
        may_stay_on_host: Give a NumPy array where jit would read it as it reads `value`, which is quicker.
    """
    if read_as == fitted == result == np.shape(value):
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        return _on_host(value, read_as, fitted).reshape(result)
    if not isinstance(value, jax.Array):
        value = jax.device_put(value)
    if _is_one_cpu(value.sharding) and isinstance(value.dtype, np.dtype) and value.ndim == len(result):
        host = _on_host(np.asarray(value), read_as, fitted).reshape(result)
        is_alike = may_stay_on_host and not value.committed and not value.weak_type
        if (resized := host if is_alike else ir.on_device_of(value, host)) is not None:
            return resized
    sharding = _sharding_for(value.sharding, result) if value.committed else None
    on_cpu = next(iter(value.sharding.device_set)).platform == "cpu"
    is_unsummed = isinstance(sharding, NamedSharding) and sharding.spec.unreduced
    if is_unsummed or not value.is_fully_addressable or not (on_cpu or value.nbytes <= _MOST_BYTES_THROUGH_HOST):
        return _on_device(sharding)(value, read_as, fitted, result)
    if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(value)
        shapes = [shape + data.shape[value.ndim :] for shape in (read_as, fitted, result)]
        return jax.random.wrap_key_data(resize(data, *shapes), impl=jax.random.key_impl(value))
    host = _on_host(np.asarray(value) if on_cpu else jax.device_get(value), read_as, fitted).reshape(result)
    if may_stay_on_host and not sharding and not value.weak_type:
        return host
    resized = jax.device_put(host, sharding)
    return ir.weakly_typed(resized) if value.weak_type else resized


@functools.lru_cache(maxsize=64)
def _is_one_cpu(sharding: Any) -> bool:
    """Most arrays are there, and take the shortest way."""
    is_single = sharding.num_devices == 1 and not isinstance(sharding, NamedSharding) and sharding.is_fully_addressable
    return is_single and next(iter(sharding.device_set)).platform == "cpu"


def _on_host(value: Any, read_as: Shape, fitted: Shape) -> np.ndarray:
    common = _common_part(read_as, fitted)
    kept = value.reshape(read_as)[common]
    if kept.shape == fitted:
        return kept
    padded = np.zeros(fitted, value.dtype)
    padded[common] = kept
    return padded


@functools.lru_cache(maxsize=1024)
def _common_part(*shapes: Shape) -> tuple[slice, ...]:
    return tuple(map(slice, map(min, *shapes)))


@functools.lru_cache(maxsize=64)
def _on_device(sharding: Any) -> Any:
    def resize(value: Any, read_as: Shape, fitted: Shape, result: Shape) -> Any:
        return fit(value.reshape(read_as), fitted).reshape(result)

    return jax.jit(resize, static_argnums=(1, 2, 3), out_shardings=sharding)


def shards(sharding: Any, axis: int) -> int:
    """Into how many parts a sharding cuts one axis."""
    if not isinstance(sharding, NamedSharding) or axis >= len(sharding.spec.partitions):
        return 1
    return int(np.prod([sharding.mesh.shape[name] for name in jax.tree.leaves(sharding.spec.partitions[axis])]))


def _sharding_for(sharding: Any, shape: Shape) -> Any:
    """As under jit, an axis that its devices do not divide is replicated."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    old = tuple(sharding.spec.partitions)
    new = tuple(None if size % shards(sharding, i) else part for i, (size, part) in enumerate(zip(shape, old)))
    return sharding if new == old else sharding.update(spec=sharding.spec.update(partitions=new))
