"""The only uses of what JAX keeps private.

JAX turns refs into values before it lowers a function. `checkify`, the check for reused keys and Pallas'
estimate of costs each read one equation by equation. A primitive that holds a body needs a rule in each of
their tables. Without that primitive, passes would have to run before an outer `vmap`, which can make their
result many times slower than jit.
"""

import traceback
from typing import Any

from jax._src.checkify import error_checks as checkify_rules
from jax._src.state.discharge import register_discharge_rule
from jax.experimental.key_reuse._core import key_reuse_signatures

__all__ = ["PALLAS_COSTS", "argument_options", "checkify_rules", "key_reuse_signatures", "register_discharge_rule"]

PALLAS_COSTS = "jax._src.pallas.cost_estimate"


def argument_options(jitted: Any) -> dict[str, Any]:
    """The static and donated arguments of a jitted function, which has no public way to tell them."""
    names = "static_argnums", "static_argnames", "donate_argnums", "donate_argnames"
    return {name: getattr(jitted._jit_info, name) for name in names}


def is_lowering_a_loop() -> bool:
    """Whether JAX is lowering the body of a scan or a while loop. A lowering rule is told nothing of its callers."""
    return any(frame.f_code.co_name == "_while_lowering" for frame, _ in traceback.walk_stack(None))
