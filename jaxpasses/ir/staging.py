"""Trace a user's function into a deferred call, from inside the jit that stands for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxpasses.ir import build, read, transforms
from jaxpasses.ir.bodies import bodies
from jaxpasses.ir.deferred import Rewriter, defer, optimized_p


def is_staging() -> bool:
    """Whether jit is tracing its function. Under `disable_jit`, and to find a NaN, it runs the function instead."""
    is_tracing = type(core.find_top_trace(())).__name__ == "DynamicJaxprTrace"
    return is_tracing and not jax.config.jax_disable_jit  # type: ignore[attr-defined]


def stage(fun: Callable[[list[Any]], Any], leaves: Sequence[Any], rewriter: Rewriter, names: Any = None) -> Any:
    """`fun(leaves)`, held in one deferred call.

    Args:
        names: The `DebugInfo` with which errors name the function and its arguments.
    """
    transforms.teach_imported_tools()
    passed = [i for i, leaf in enumerate(leaves) if _can_be_passed(leaf)]
    trees: list[Any] = []
    # They go round the call, so that jit rejects them in its own words.
    invalid: dict[int, Any] = {}

    def flat(*args: Any) -> list[Any]:
        given = dict(zip(passed, args))
        results, tree = jax.tree.flatten(fun([given.get(i, leaf) for i, leaf in enumerate(leaves)]))
        trees.append(tree)
        invalid.update({i: result for i, result in enumerate(results) if not _has_type(result)})
        return [0 if i in invalid else result for i, result in enumerate(results)]

    if names is not None:
        names_each_leaf = len(names.arg_names or ()) == len(leaves)
        names = names._replace(arg_names=tuple(names.arg_names[i] for i in passed) if names_each_leaf else None)
    operands = [leaves[i] for i in passed]
    results = defer(build.trace(flat, list(map(jax.typeof, operands)), names=names), operands, rewriter)
    return jax.tree.unflatten(trees[0], [invalid.get(i, result) for i, result in enumerate(results)])


def first_interpreted(jaxpr: read.Jaxpr) -> read.Eqn | None:
    """An equation that `stage` traced and that no deferred call holds any more, as after the derivative of effects."""
    for eqn in jaxpr.eqns:
        codes: Sequence[Any] = eqn.source_info.traceback.raw_frames()[0] if eqn.source_info.traceback else []
        if eqn.primitive is optimized_p:
            continue
        if any(code.co_filename == __file__ for code in codes):
            return eqn
        for body in bodies(eqn):
            if inner := first_interpreted(body.jaxpr):
                return inner
    return None


def _has_type(value: Any) -> bool:
    try:
        jax.typeof(value)
    except TypeError:
        return False
    return True


def _can_be_passed(leaf: Any) -> bool:
    """A view of a ref is closed over. So is state whose type can change, which is how a trace learns that type."""
    return isinstance(leaf, jax.core.Tracer) and not read.has_changing_type(core.Var(jax.typeof(leaf)))
