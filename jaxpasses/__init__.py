"""A drop-in for `jax.jit` that skips the work your program throws away."""

import sys as _sys

__version__ = "0.2.0"

# `python -m jaxpasses` imports this package first, and must leave it to the script to import JAX.
if _sys.argv[:1] != ["-m"] or _sys.orig_argv[-len(_sys.argv)] not in ("jaxpasses", "-mjaxpasses"):
    from jaxpasses import passes, shapes, testing
    from jaxpasses.context import Context, Remark
    from jaxpasses.explain import explain
    from jaxpasses.optimize import optimize
    from jaxpasses.replace_jit import replace_jit
    from jaxpasses.rewriting.answers import Refusal, Rewrite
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
    "replace_jit",
    "rule",
    "shapes",
    "testing",
    "tune",
]
