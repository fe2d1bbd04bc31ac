"""The only imports from `jax._src`.

Before it lowers a function that takes refs, JAX turns the refs into values, and every primitive that
touches one needs a rule for that. The table of those rules has no public name. Without a rule, passes
would have to run before an outer `vmap`, which can make their result many times slower than jit.
"""

from jax._src.state.discharge import register_discharge_rule

__all__ = ["register_discharge_rule"]
