"""The flat form that passes read: no plain calls and no dead code."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import jax
from jax.extend import core

from jaxpasses.ir import equinox, private, read
from jaxpasses.ir.bodies import CALLS, bodies, rewrite_everywhere
from jaxpasses.ir.build import Builder, assemble, constants, lowered, trace_at
from jaxpasses.ir.dead_code import drop_dead_code
from jaxpasses.ir.read import Eqn, Jaxpr

_SAMPLERS = frozenset({"random_gamma", "random_poisson"})
# Fewer draws leave no lanes to drop.
_LEAST_DRAWS = 4096
_SPARSE = frozenset({"bcoo_dot_general", "bcoo_dot_general_sampled", "bcoo_extract"})
_MAY_CALL = CALLS | {"cond", "custom_linear_solve", "optimized"} | equinox.EXPANDED | _SAMPLERS | _SPARSE

# Each pass asks again for the flat form, mostly of a program that the last one left alone.
_FLAT: dict[bool, weakref.WeakSet[Jaxpr]] = {False: weakref.WeakSet(), True: weakref.WeakSet()}


def flatten(jaxpr: Jaxpr, *, differentiable: bool) -> Jaxpr:
    """Inline plain calls and drop dead code. Returns `jaxpr` itself if it is already flat.

    Unless the result may be differentiated, calls that only steer derivatives count as plain.
    """
    if jaxpr not in _FLAT[differentiable]:
        jaxpr = drop_dead_code(inline_calls(jaxpr, lambda eqn: plain_body(eqn, differentiable=differentiable)))
        _FLAT[differentiable].add(jaxpr)
    return jaxpr


def plain_body(eqn: Eqn, *, differentiable: bool = False) -> Jaxpr | None:
    """The jaxpr that may stand in the place of a call."""
    if eqn.primitive.name == "custom_linear_solve" and not differentiable:
        return _solver(eqn)
    if eqn.primitive.name in equinox.EXPANDED and not differentiable:
        return equinox.expanded(eqn)
    if eqn.primitive.name in _SAMPLERS and not differentiable:
        return _sampling(eqn)
    if eqn.primitive.name in _SPARSE and not differentiable:
        product = private.sparse_product(eqn.primitive.name)
        return product and trace_at(eqn, lambda *args: [product(*args, **eqn.params)], eqn.invars, lower=True)
    if eqn.params.get("branches_platforms") == (("mosaic",), None) and not differentiable:
        return _outside_pallas(eqn)
    plain = _is_plain_call(eqn) or (not differentiable and _only_steers_derivatives(eqn))
    if not plain or _is_annotated(eqn):
        return None
    return bodies(eqn)[0].jaxpr if differentiable else lowered(bodies(eqn)[0].jaxpr, eqn)


def inline_calls(jaxpr: Jaxpr, body_of: Callable[[Eqn], Jaxpr | None]) -> Jaxpr:
    """Replace each equation for which `body_of` gives a jaxpr with that jaxpr's equations."""
    inlined: dict[Jaxpr, Jaxpr] = {}

    def inline(jaxpr: Jaxpr) -> Jaxpr:
        if _MAY_CALL.isdisjoint(read.nodes_by_primitive(jaxpr.jaxpr)):
            return jaxpr
        builder = Builder(jaxpr)
        for eqn in jaxpr.eqns:
            body = body_of(eqn)
            if body is None or not _fits(eqn, body):
                builder.keep(eqn)
                continue
            if body not in inlined:
                inlined[body] = inline(body)
            scope = f"jit({eqn.params['name']})" if eqn.primitive.name == "jit" else None
            builder.inline(eqn, inlined[body], eqn.invars, scope)
        return builder.finish()

    return rewrite_everywhere(jaxpr, inline, only_with=_MAY_CALL)


def _fits(eqn: Eqn, body: Jaxpr) -> bool:
    pairs = zip([*eqn.invars, *eqn.outvars], [*body.invars, *body.outvars], strict=True)
    return all(a.aval is b.aval or read.same_type(a.aval, b.aval) for a, b in pairs)


def _is_plain_call(eqn: Eqn) -> bool:
    if eqn.primitive.name != "jit":
        return eqn.primitive.name in ("closed_call", "eval_jaxpr")
    params = eqn.params
    shardings = *params["in_shardings"], *params["out_shardings"]
    return (
        not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
        and not getattr(params["inline"], "name", "").startswith("XLA")
    )


def _only_steers_derivatives(eqn: Eqn) -> bool:
    if eqn.primitive.name == "remat2":
        # In a backward pass the call is a barrier that keeps the recomputation from being shared.
        return not (eqn.params["differentiated"] and eqn.params["prevent_cse"])
    return eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")


def _solver(eqn: Eqn) -> Jaxpr:
    """What a `custom_linear_solve` runs. Its other jaxprs, and their constants, serve derivatives."""
    counts, solve = eqn.params["const_lengths"], eqn.params["jaxprs"].solve
    invars = [core.Var(atom.aval) for atom in eqn.invars]
    first = counts.matvec + counts.vecmat
    invars[first : first + counts.solve] = solve.invars[: counts.solve]
    invars[sum(counts) :] = solve.invars[counts.solve :]
    return lowered(assemble(invars, solve.outvars, solve.eqns, solve, consts=constants(solve)), eqn)


def _sampling(eqn: Eqn) -> Jaxpr | None:
    """The loops of a rejection sampler, which run on all draws until the last is accepted."""
    (key, parameter), sampler = eqn.invars, private.sampler(eqn.primitive.name)
    is_plain = all(read.is_unsharded(x) and read.has_static_shape(x) and not read.varying_axes(x) for x in eqn.invars)
    if not sampler or not is_plain or str(read.dtype(key)) != "key<fry>" or read.size(parameter) < _LEAST_DRAWS:
        return None
    options = {name: value for name, value in eqn.params.items() if name != "out_sharding"}
    return trace_at(eqn, lambda *args: [sampler(*args, **options)], eqn.invars, lower=True)


def _outside_pallas(eqn: Eqn) -> Jaxpr:
    """What XLA runs of code that has another form for Pallas kernels, as `jnp.diagonal` has."""
    usual = eqn.params["branches"][-1]
    invars = [core.Var(eqn.invars[0].aval), *usual.invars]
    return assemble(invars, usual.outvars, usual.eqns, usual, consts=constants(usual))


def _is_annotated(eqn: Eqn) -> bool:
    return bool(eqn.ctx.xla_metadata or getattr(eqn.ctx, "compute_type", None))
