"""A drop-in for `jax.jit` that skips the work your program throws away."""

from jaxpasses import passes, shapes, testing
from jaxpasses.context import Context, Remark
from jaxpasses.explain import explain
from jaxpasses.optimize import optimize
from jaxpasses.rewriting import Refusal, Rewrite
from jaxpasses.rewriting.user_rules import rule
from jaxpasses.tune import tune

__all__ = [
    "Context",
    "Refusal",
    "Remark",
    "Rewrite",
    "explain",
    "optimize",
    "passes",
    "rule",
    "shapes",
    "testing",
    "tune",
]
