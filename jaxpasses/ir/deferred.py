"""A call whose body is rewritten when it is lowered, after every outer transformation.

A `cond` made too early can be batched by an outer `vmap`, and is then far slower than the `where` it
replaced. So `optimize` stages the user's program unchanged, inside the primitive defined here:

- `vmap` batches the body, `checkify` instruments it, and both wrap it again;
- derivatives, and interpreters that we do not know, get the body's own equations;
- lowering, which knows the platform and the devices, rewrites the body.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxpasses.ir import build, private, read
from jaxpasses.ir.flatten import inline_calls
from jaxpasses.ir.read import Eqn, Jaxpr


class Rewriter(Protocol):
    """What a deferred call does to its body. It must be hashable."""

    def for_lowering(self, jaxpr: Jaxpr, platform: str, device_count: int) -> Jaxpr: ...

    def for_interpreter(self, jaxpr: Jaxpr) -> Jaxpr: ...


def deferring(jitted: Callable[..., Any], rewriter: Rewriter) -> Callable[..., Any]:
    """Wrap a jitted function so that its equations are held in one deferred call, in the jit's place."""

    def deferred(*args: Any, **kwargs: Any) -> Any:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return jitted(*args, **kwargs)
        traced, tree = build.trace_tree(lambda: jitted(*args, **kwargs), [], lower=False)
        return jax.tree.unflatten(tree, _defer(_without_jit(traced), rewriter))

    return deferred


def _without_jit(traced: Jaxpr) -> Jaxpr:
    """JAX's own `inline=True` would lose the source locations."""
    if [eqn.primitive.name for eqn in traced.eqns] != ["jit"]:
        return traced
    (call,) = traced.eqns
    body = call.params["jaxpr"]
    consts = build.constants(traced) | build.constants(body)
    builder = build.Builder(build.assemble([], traced.outvars, traced.eqns, traced, consts=consts))
    builder.inline(call, body, call.invars)
    return builder.finish()


def _call_deferred(fun: Callable[[], Sequence[Any]], rewriter: Rewriter, *, lower: bool = False) -> list[Any]:
    return _defer(build.trace(fun, [], lower=lower), rewriter)


def _defer(traced: Jaxpr, rewriter: Rewriter) -> list[Any]:
    """Evaluate a jaxpr whose inputs are among its constants, as one deferred call."""
    consts = build.constants(traced)
    inputs = [var for var, value in consts.items() if isinstance(value, jax.core.Tracer) or read.is_ref(var)]
    operands = [consts.pop(var) for var in inputs]
    body = build.assemble(inputs, traced.outvars, traced.eqns, traced, consts=consts)
    return optimized_p.bind(*operands, call_jaxpr=body, rewriter=rewriter)


def open_deferred_call(jaxpr: Jaxpr) -> tuple[Jaxpr, Rewriter | None]:
    """What would be rewritten in a traced function, and by which rewriter if the function has its own."""
    eqns = [eqn for eqn in read.walk(jaxpr) if _rewriter_of(eqn) is not None]
    rewriter = _rewriter_of(eqns[0]) if eqns and _only_calls(jaxpr, eqns[0]) else None
    jaxpr = inline_calls(jaxpr, lambda eqn: eqn.params["call_jaxpr"] if rewriter and eqn is eqns[0] else None)
    if jaxpr.jaxpr.is_high and all(read.is_array(atom) for atom in (*jaxpr.invars, *jaxpr.outvars)):
        jaxpr = build.trace(core.jaxpr_as_fun(jaxpr), jaxpr.in_avals, lower=True)
    return jaxpr, rewriter


def _only_calls(jaxpr: Jaxpr, call: Eqn) -> bool:
    """Whether `jaxpr` is `call` under nothing but jits and what `vmap` puts around them."""
    eqns = [eqn for eqn in jaxpr.eqns if eqn.primitive.name not in ("transpose", "broadcast_in_dim")]
    if len(eqns) != 1:
        return False
    return eqns[0] is call or (eqns[0].primitive.name == "jit" and _only_calls(eqns[0].params["jaxpr"], call))


def replace_deferred_calls(jaxpr: Jaxpr, body_of: Callable[[Jaxpr, Any], Jaxpr | None]) -> Jaxpr:
    """Inline, for each nested call, what `body_of` makes of its body and its rewriter. None keeps the call."""

    def replacement(eqn: Eqn) -> Jaxpr | None:
        return body_of(eqn.params["call_jaxpr"], eqn.params["rewriter"]) if eqn.primitive is optimized_p else None

    return inline_calls(jaxpr, replacement)


def _rewriter_of(eqn: Eqn) -> Rewriter | None:
    return eqn.params["rewriter"] if eqn.primitive is optimized_p else None


def absorb_deferred_calls(jaxpr: Jaxpr, absorbs: Callable[[Rewriter], bool]) -> Jaxpr:
    """Inline the nested calls whose rewriter `absorbs` accepts. The others keep their own options."""
    return replace_deferred_calls(jaxpr, lambda body, rewriter: body if absorbs(rewriter) else None)


class _DeferredCall(core.Primitive):
    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        # JAX exports neither class. They only stage or batch; every other trace interprets.
        if type(trace).__name__ in ("DynamicJaxprTrace", "BatchTrace"):
            return super().bind_with_trace(trace, args, avals, params)
        with core.set_current_trace(trace):
            return _interpret(*args, **params)

    def is_high(self, *avals: Any, **params: Any) -> bool:
        return bool(params["call_jaxpr"].jaxpr.is_high)

    def to_lojax(self, *args: Any, **params: Any) -> Any:
        body = params["call_jaxpr"]
        if not all(read.is_array(atom) or read.is_ref(atom) for atom in (*body.invars, *body.outvars)):
            return _interpret(*args, **params)
        return _call_deferred(lambda: build.evaluate(body, args), params["rewriter"], lower=True)


optimized_p = _DeferredCall("optimized")


def _interpret(*args: Any, call_jaxpr: Jaxpr, rewriter: Rewriter) -> list[Any]:
    return build.evaluate(rewriter.for_interpreter(call_jaxpr), args)


@optimized_p.def_effectful_abstract_eval
def _abstract_eval(*_: Any, call_jaxpr: Jaxpr, rewriter: Rewriter) -> tuple[list[Any], set[Any]]:
    position = {var: i for i, var in enumerate(call_jaxpr.invars)}
    declared: Any = call_jaxpr.effects
    effects = {
        effect.replace(position[effect.input]) if hasattr(effect, "input") else effect
        for effect in declared
        # The body's own refs are turned into values when it is lowered.
        if type(effect).__name__ != "InternalMutableArrayEffect"
    }
    return call_jaxpr.out_avals, effects


def _lower(ctx: Any, *args: Any, call_jaxpr: Jaxpr, rewriter: Rewriter, platform: str = "unknown") -> Any:
    axes = ctx.module_context.axis_context
    devices = axes.mesh.size if isinstance(axes, mlir.SPMDAxisContext) else axes.num_devices

    def rewritten(*operands: Any) -> list[Any]:
        return build.evaluate(rewriter.for_lowering(call_jaxpr, platform, devices), operands)

    return mlir.lower_fun(rewritten, multiple_results=True)(ctx, *args)


def _batch(axis: Any, args: Any, dims: Any, *, call_jaxpr: Jaxpr, rewriter: Rewriter) -> Any:
    found: dict[str, Any] = {}

    def one_lane(*operands: Any) -> None:
        _reveal_p.bind(*build.evaluate(call_jaxpr, operands), report=found.update)

    def all_lanes() -> Sequence[Any]:
        options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
        jax.vmap(one_lane, in_axes=tuple(dims), **options)(*args)
        return found.pop("values")

    return _call_deferred(all_lanes, rewriter), found["dims"]


def _reveal(_: Any, values: Any, dims: Any, *, report: Callable[..., None]) -> tuple[list[Any], list[Any]]:
    """Hand over results with their batch axes as they are. `vmap` would broadcast the unbatched ones."""
    report(values=values, dims=dims)
    return [], []


def _transpose(cotangents: Any, *args: Any, call_jaxpr: Jaxpr, rewriter: Rewriter) -> list[Any]:
    def linear(*inputs: Any) -> list[Any]:
        given = iter(inputs)
        operands = [next(given) if ad.is_undefined_primal(arg) else arg for arg in args]
        return _interpret(*operands, call_jaxpr=call_jaxpr, rewriter=rewriter)

    like = [ad.zeros_like_aval(arg.aval) for arg in args if ad.is_undefined_primal(arg)]
    results = iter(jax.linear_transpose(linear, *like)([ad.instantiate_zeros(c) for c in cotangents]))
    return [next(results) if ad.is_undefined_primal(arg) else None for arg in args]


def _discharge(*args: Any, call_jaxpr: Jaxpr, rewriter: Rewriter) -> tuple[list[Any], list[Any]]:
    """Take each ref's value and give back its last one. What precedes the operands varies by release."""
    operands = args[len(args) - len(call_jaxpr.invars) :]
    as_value = [
        read.is_ref(var) and not isinstance(jax.typeof(operand), jax.ref.AbstractRef)
        for var, operand in zip(call_jaxpr.invars, operands)
    ]
    written = {e.input for e in call_jaxpr.effects if hasattr(e, "input") and type(e).__name__ != "ReadEffect"}
    returned = [own and var in written for own, var in zip(as_value, call_jaxpr.invars)]

    def with_own_refs() -> list[Any]:
        inputs = [jax.new_ref(operand) if own else operand for own, operand in zip(as_value, operands)]
        results = build.evaluate(call_jaxpr, inputs)
        return results + [jax.freeze(ref) for back, ref in zip(returned, inputs) if back]

    results = _call_deferred(with_own_refs, rewriter)
    last_values = iter(results[len(call_jaxpr.outvars) :])
    return [next(last_values) if back else None for back in returned], results[: len(call_jaxpr.outvars)]


def _checkify(*args: Any, call_jaxpr: Jaxpr, rewriter: Rewriter) -> Any:
    """Borrow jit's rule. What precedes the operands varies by release, and is passed on as it is."""
    split = len(args) - len(call_jaxpr.invars)

    def checked() -> Any:
        as_jit = build.trace(jax.jit(core.jaxpr_as_fun(call_jaxpr)), call_jaxpr.in_avals)
        (call,) = as_jit.eqns
        operands = build.Values.entering(as_jit, args[split:]).read_all(call.invars)
        return private.checkify_rules[call.primitive](*args[:split], *operands, **call.params)

    traced, tree = build.trace_tree(checked, [], lower=False)
    return jax.tree.unflatten(tree, _defer(_without_jit(traced), rewriter))


_reveal_p = core.Primitive("reveal")
_reveal_p.multiple_results = True
batching.fancy_primitive_batchers[_reveal_p] = _reveal

mlir.register_lowering(optimized_p, _lower)
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(optimized_p, functools.partial(_lower, platform=_platform), _platform)
batching.fancy_primitive_batchers[optimized_p] = _batch
ad.primitive_transposes[optimized_p] = _transpose
partial_eval.dce_rules[optimized_p] = partial_eval.dce_jaxpr_closed_call_rule
private.register_discharge_rule(optimized_p)(_discharge)
private.checkify_rules[optimized_p] = _checkify
