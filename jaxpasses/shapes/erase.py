"""Turn a program on symbolic sizes into one on padded arrays, with the true sizes as run-time scalars.

    sum(x: f32[n])   ->   sum(where(iota < n, x: f32[64], 0))

Padding is masked just before an operation that mixes positions, with that operation's identity.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses import ir
from jaxpasses.shapes import expressions, rules
from jaxpasses.shapes.padding import Dim, NoExactRule, Sizes, fit, is_dynamic


def erase_shapes(jaxpr: ir.Jaxpr, buckets: Mapping[str, int]) -> ir.Jaxpr:
    """Make a jaxpr with static shapes that serves every size from 1 up to `buckets`.

    Take derivatives before erasing: the result does not keep custom derivative rules.

    Args:
        jaxpr: A closed jaxpr that was traced on `jax.export.symbolic_shape`s.
        buckets: The largest size of each named dimension.

    Returns:
        A jaxpr that takes each true size as an integer scalar, in the order of `buckets`, and then the
        arguments, padded at the end of each dynamic axis with anything. Its results are padded with zeros.

    Raises:
        NoExactRule: If an operation cannot run on a padded axis.
    """
    buckets = {name: operator.index(size) for name, size in buckets.items()}
    named = {name for dim in dynamic_dimensions(jaxpr.jaxpr) for name in expressions.of(dim).names}
    if missing := sorted(name for name in named if buckets.get(name, 0) < 1):
        raise ValueError(f"buckets needs a size of 1 or more for the dimension {missing[0]!r}, but is {buckets}")
    return erase(jaxpr, buckets)


def erase(jaxpr: ir.Jaxpr, buckets: Mapping[str, int], supplied: Sequence[ir.Var] = (), multiple: int = 1) -> ir.Jaxpr:
    """`erase_shapes`, where the scalars `supplied` are not computed but follow the sizes as arguments."""
    scalars: dict[Any, Any] = dict.fromkeys(buckets, jax.core.ShapedArray((), jnp.result_type(int)))
    scalars |= {var: jax.core.ShapedArray((), ir.dtype(var)) for var in supplied}
    types = Sizes(buckets, scalars, multiple)

    def erased(*args: Any) -> list[Any]:
        sizes = types.with_scalars(args)
        results = _run(jaxpr, sizes, args[len(scalars) :])
        return [
            _typed(sizes.mask(result, ir.shape(atom), jnp.zeros((), ir.dtype(atom))), atom)
            for result, atom in zip(results, jaxpr.outvars)
        ]

    with ir.standard_settings(jaxpr):
        return ir.trace(erased, [*scalars.values(), *map(types.aval, jaxpr.invars)])


@ir.per_jaxpr
def dynamic_dimensions(jaxpr: Any) -> frozenset[Dim]:
    """Every symbolic size in a jaxpr's types and parameters."""
    given = (dim for var in jaxpr.invars for dim in ir.shape(var))
    return frozenset(filter(is_dynamic, given)).union(*map(_dimensions_of, jaxpr.eqns))


def _dimensions_of(eqn: ir.Eqn) -> frozenset[Dim]:
    typed = [dim for atom in (*eqn.invars, *eqn.outvars) for dim in ir.shape(atom)]
    own = frozenset(filter(is_dynamic, [*typed, *jax.tree.leaves(list(eqn.params.values()))]))
    return own.union(*map(dynamic_dimensions, ir.nested_jaxprs(eqn)))


def _run(jaxpr: ir.Jaxpr, sizes: Sizes, operands: Sequence[Any]) -> list[Any]:
    values = ir.Values.entering(jaxpr, list(map(_typed, operands, jaxpr.invars)))

    def rule(eqn: ir.Eqn) -> list[Any] | None:
        if eqn.outvars and eqn.outvars[0] in sizes.scalars:
            return [_typed(sizes.scalars[eqn.outvars[0]], eqn.outvars[0])]
        if not _dimensions_of(eqn):
            return None
        if any(not ir.is_array(atom) and not ir.has_static_shape(atom) for atom in (*eqn.invars, *eqn.outvars)):
            raise NoExactRule.of(eqn, "of a ref")
        try:
            results = _NESTED.get(eqn.primitive.name, rules.apply)(eqn, sizes, values.read_all(eqn.invars))
        except NoExactRule as refusal:
            # Inside one of JAX's own functions, only the call knows the user's line.
            is_unplaced = ir.calls_into_jax(eqn) or refusal.source == "unknown"
            raise NoExactRule(refusal.operation, ir.source(eqn)) if is_unplaced else refusal from None
        return [
            _typed(fit(result, sizes.shape(var)), var) if ir.is_array(var) else result
            for result, var in zip(results, eqn.outvars, strict=True)
        ]

    values.replay(jaxpr.eqns, rule)
    return values.read_all(jaxpr.outvars)


def _typed(value: Any, like: ir.Atom) -> Any:
    return ir.with_weak_type(value, ir.aval(like).weak_type) if ir.is_array(like) else value


def _with_sizes_as_operands(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    """A branch, loop or call that stays what it is, and hands the sizes to its bodies."""

    def erased(jaxpr: ir.Jaxpr, is_test: bool, *args: Any) -> list[Any]:
        inner = sizes.with_scalars(args)
        results = _run(jaxpr, inner, args[len(sizes.scalars) :])
        # Under vmap a loop's test has a flag for each lane, and padded lanes must not keep it running.
        return [inner.mask(results[0], ir.shape(jaxpr.outvars[0]), False)] if is_test else results

    scalars = list(sizes.scalars.values())
    bodies = [(body.jaxpr, not body.gives_results) for body in ir.bodies(eqn)] or [(eqn.params["call_jaxpr"], False)]
    jaxprs = [
        ir.trace(functools.partial(erased, jaxpr, is_test), [*map(jax.typeof, scalars), *map(sizes.aval, jaxpr.invars)])
        for jaxpr, is_test in bodies
    ]
    return ir.bind_with_leading(eqn, scalars, operands, jaxprs)


def _jit(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    def constrained(values: list[Any], shardings: Sequence[Any]) -> list[Any]:
        return [
            lax.with_sharding_constraint(value, sharding) if isinstance(sharding, jax.sharding.Sharding) else value
            for value, sharding in zip(values, shardings)
        ]

    with jax.named_scope(f"jit({eqn.params['name']})"):
        results = _run(eqn.params["jaxpr"], sizes, constrained(operands, eqn.params["in_shardings"]))
    return constrained(results, eqn.params["out_shardings"])


def _custom_derivative(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    """The rule was written for the true shapes. Without it a derivative would be silently wrong."""

    def refuse(*_: Any) -> Any:
        raise NotImplementedError(f"the custom derivative at {ir.source(eqn)} is lost; differentiate before erasing")

    def call(scalars: list[Any], *args: Any) -> list[Any]:
        return _run(ir.plain_body(eqn) or ir.bodies(eqn)[0].jaxpr, sizes.with_scalars(scalars), args)

    guarded = jax.custom_jvp(call)
    guarded.defjvp(refuse)
    return guarded(list(sizes.scalars.values()), *operands)


def _scan(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    loop = ir.Loop(eqn)
    _, consts, start, xs = loop.split(operands)

    def step(carry: list[Any], x: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _run(loop.body, sizes, [*consts, *carry, *x])
        return results[: len(start)], results[len(start) :]

    if not is_dynamic(loop.length):
        carry, ys = loop.rebuild(step, start, xs)
        return [*carry, *ys]

    # Over a dynamic axis it takes the true number of steps, so padding costs no time and has no effect.
    length = sizes.true(loop.length)

    def true_step(i: Any, state: tuple[list[Any], list[Any]]) -> tuple[list[Any], list[Any]]:
        at = length - 1 - i if eqn.params["reverse"] else i
        carry, y = step(state[0], [lax.dynamic_index_in_dim(x, at, keepdims=False) for x in xs])
        return carry, [lax.dynamic_update_index_in_dim(stack, row, at, 0) for stack, row in zip(state[1], y)]

    empty = [ir.full_like(ir.Var(sizes.aval(var)), 0) for var in eqn.outvars[len(start) :]]
    carry, ys = lax.fori_loop(0, length, true_step, (start, empty))
    return [*carry, *ys]


_NESTED = {
    **dict.fromkeys(["cond", "while", "remat2", "optimized"], _with_sizes_as_operands),
    **dict.fromkeys(["custom_jvp_call", "custom_vjp_call", "custom_linear_solve"], _custom_derivative),
    "jit": _jit,
    "scan": _scan,
}
