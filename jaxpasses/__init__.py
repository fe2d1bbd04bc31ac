"""A drop-in for `jax.jit` that skips the work your program throws away."""

from jaxpasses import passes, shapes, testing
from jaxpasses.context import Context, Remark
from jaxpasses.explain import explain
from jaxpasses.optimize import optimize
from jaxpasses.tune import tune

__all__ = ["Context", "Remark", "explain", "optimize", "passes", "shapes", "testing", "tune"]
