"""The deferred call's rules for derivatives. Like jit's, they wrap each part again, so the passes still run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxpasses.ir import build, read
from jaxpasses.ir.deferred import Linear, Rewriter, defer, interpret, optimized_p
from jaxpasses.ir.read import Jaxpr


def _jvp(primals: Any, tangents: Any, *, call_jaxpr: Jaxpr, rewriter: Rewriter, splits: bool) -> tuple[Any, Any]:
    """With `splits`, the tangents get a call of their own, which can be transposed."""
    body, later = rewriter.for_interpreter(call_jaxpr), rewriter.for_derivative()
    assert later is not None
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    points, directions = [primals[i] for i in moving], [tangents[i] for i in moving]
    floats = [i for i, atom in enumerate(body.outvars) if read.has_dtype(atom, jnp.inexact)]

    def fun(*moved: Any) -> tuple[list[Any], list[Any]]:
        given = dict(zip(moving, moved))
        results = build.evaluate(body, [given.get(i, primal) for i, primal in enumerate(primals)])
        return [results[i] for i in floats], results

    def forward(*_: Any) -> Any:
        return jax.linearize(fun, *points, has_aux=True)[1:]

    def both(*directions: Any) -> Any:
        return jax.jvp(fun, points, list(directions), has_aux=True)[1:]

    if splits:
        linear, results = _as_call(forward, [], later)
        changes = _as_call(linear, directions, Linear(later), linear_results=len(floats))
    else:
        changes, results = _as_call(both, directions, later, linear_results=len(floats))
    found = dict(zip(floats, changes))
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in body.out_avals]
    return results, [zero if found.get(i) is None else found[i] for i, zero in enumerate(zeros)]


def _transpose(cotangents: Any, *args: Any, call_jaxpr: Jaxpr, rewriter: Rewriter) -> list[Any]:
    nonzero = [i for i, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    unknown = [arg for arg in args if ad.is_undefined_primal(arg)]

    def linear(*inputs: Any) -> list[Any]:
        given = iter(inputs)
        operands = [next(given) if ad.is_undefined_primal(arg) else arg for arg in args]
        results = interpret(*operands, call_jaxpr=call_jaxpr, rewriter=rewriter)
        return [results[i] for i in nonzero]

    def backward(*given: Any) -> Any:
        return jax.linear_transpose(linear, *(ad.zeros_like_aval(arg.aval) for arg in unknown))(list(given))

    given, later = [cotangents[i] for i in nonzero], rewriter.for_derivative()
    results = iter(_as_call(backward, given, later, linear_results=len(unknown)) if later else backward(*given))
    return [next(results) if ad.is_undefined_primal(arg) else None for arg in args]


def _as_call(fun: Callable[..., Any], operands: Sequence[Any], rewriter: Rewriter, linear_results: int = 0) -> Any:
    """`fun(*operands)` as one deferred call.

    A result that it only passes on goes round the call, so that a scan around it does not stack its weights.

    Args:
        linear_results: So many of the first are linear in `operands`. One that follows from none of them is None,
            since a zero that was made an array could meet an infinity.
    """
    traced, tree = build.trace_tree(fun, list(map(jax.typeof, operands)), lower=False)
    at_hand, reached = build.Values.entering(traced, operands), set(traced.invars)
    for eqn in traced.eqns:
        if not reached.isdisjoint(read.variables(eqn.invars)):
            reached.update(eqn.outvars)
    is_zero = [i < linear_results and reached.isdisjoint(read.variables([x])) for i, x in enumerate(traced.outvars)]
    needed = read.variables(atom for atom, zero in zip(traced.outvars, is_zero) if not zero)
    made = [var for var in dict.fromkeys(needed) if var not in at_hand]
    body = build.assemble(traced.invars, made, traced.eqns, traced, consts=build.constants(traced))
    at_hand.update(zip(made, defer(body, operands, rewriter)))
    return jax.tree.unflatten(tree, [None if zero else at_hand.read(x) for x, zero in zip(traced.outvars, is_zero)])


ad.primitive_jvps[optimized_p] = _jvp
ad.primitive_transposes[optimized_p] = _transpose
