"""The only imports from `jax._src`: two tables of rules that have no public name.

JAX turns refs into values before it lowers a function, and `checkify` instruments one, equation by
equation. A primitive that holds a body needs a rule in each table. Without that primitive, passes would
have to run before an outer `vmap`, which can make their result many times slower than jit.
"""

from jax._src.checkify import error_checks as checkify_rules
from jax._src.state.discharge import register_discharge_rule

__all__ = ["checkify_rules", "register_discharge_rule"]
