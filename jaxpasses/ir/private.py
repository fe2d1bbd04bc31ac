"""The only uses of what JAX keeps private.

JAX turns refs into values before it lowers a function. `checkify`, the check for reused keys and Pallas'
estimate of costs each read one equation by equation. A primitive that holds a body needs a rule in each of
their tables. Without that primitive, passes would have to run before an outer `vmap`, which can make their
result many times slower than jit.

Each function below gives its own reason.
"""

import functools
import traceback
from typing import Any

import jax
from jax._src.checkify import error_checks as checkify_rules
from jax._src.interpreters.pxla import batched_device_put
from jax._src.lax import convolution
from jax._src.numpy import hijax, lax_numpy
from jax._src.state.discharge import register_discharge_rule
from jax.experimental.key_reuse._core import key_reuse_signatures
from jaxlib import xla_client

__all__ = ["PALLAS_COSTS", "argument_options", "checkify_rules", "key_reuse_signatures", "register_discharge_rule"]

PALLAS_COSTS = "jax._src.pallas.cost_estimate"


def argument_options(jitted: Any) -> dict[str, Any]:
    """The static and donated arguments of a jitted function, which has no public way to tell them."""
    names = "static_argnums", "static_argnames", "donate_argnums", "donate_argnames"
    return {name: getattr(jitted._jit_info, name) for name in names}


def on_device_of(array: Any, host: Any) -> Any:
    """A NumPy array with the device and type of `array`, which has one device. `device_put` takes 20 times as long."""
    sharding = array.sharding
    return batched_device_put(
        _reshaped(array.aval, host.shape), sharding, [host], [*sharding.device_set], array.committed
    )


@functools.lru_cache(maxsize=1024)
def _reshaped(aval: Any, shape: tuple[int, ...]) -> Any:
    return aval.update(shape=shape)


def numpy_internals() -> tuple[Any, tuple[Any, str], tuple[Any, str]]:
    """The module of `jnp.interp`, and by module and name what `jnp.searchsorted` and `jnp.convolve` call.

    They refuse a symbolic size, and call each other where no public function can be put in between.
    """
    search = "searchsorted_via_expand" if hasattr(hijax, "searchsorted_via_expand") else "searchsorted"
    return lax_numpy, (hijax, search), (convolution, "conv_general_dilated")


def costs_without_a_device(compiled: Any) -> dict[str, float]:
    """XLA's counts for a program that was compiled for an absent GPU, of which `cost_analysis` gives None."""
    (module,) = compiled.runtime_executable().hlo_modules()
    return dict(xla_client._xla.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module))


def is_lowering_a_loop() -> bool:
    """Whether JAX is lowering the body of a scan or a while loop. A lowering rule is told nothing of its callers."""
    return any(frame.f_code.co_name == "_while_lowering" for frame, _ in traceback.walk_stack(None))
