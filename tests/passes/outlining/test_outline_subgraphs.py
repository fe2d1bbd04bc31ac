"""`OutlineSubgraphs`, and the dependence graph and partitioner behind it."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import X, assert_agree, assert_close, call, count, find, names, refusal, rewritten, tower
from jax import lax
from jax.extend import core

from jaxpasses import Context, optimize
from jaxpasses.analysis.dependence import Dependences
from jaxpasses.passes import OutlineSubgraphs
from jaxpasses.passes.outlining.partition import partition


def all_but(*refused, **options):
    return OutlineSubgraphs(lambda eqn: eqn.primitive.name not in refused, **options)


def layout(jaxpr):
    """The top level, with each outlined call as the list of its primitives."""
    return [names(e.params["jaxpr"]) if e.primitive.name == "jit" else e.primitive.name for e in jaxpr.eqns]


CASES = {
    "chain": (lambda x: lax.cos(lax.sin(x)), [["sin", "cos"]]),
    "cycle": (lambda x: (y := lax.sin(x)) + lax.tanh(y), [["sin"], "tanh", ["add"]]),
    "siblings": (lambda x: (lax.sin(x), lax.tanh(x), lax.cos(x)), ["tanh", ["sin", "cos"]]),
    "unrelated": (lambda x: (lax.sin(x), lax.cos(lax.tanh(x))), ["tanh", ["sin", "cos"]]),
    "user_put_off": (lambda x: (lax.tanh(lax.sin(x)), lax.cos(x)), [["sin", "cos"], "tanh"]),
    "producer_joins_consumer": (
        lambda x: lax.exp(x) + lax.tanh(lax.sin(x)),
        [["sin"], "tanh", ["exp", "add"]],
    ),
    "producer_brings_its_other_user": (
        lambda x: ((y := lax.exp(x)) + lax.tanh(lax.sin(x)), lax.cos(y)),
        [["sin"], "tanh", ["exp", "add", "cos"]],
    ),
    "sibling_before_unrelated": (
        lambda x: (lax.exp(y := lax.tanh(x)), y + lax.tanh(lax.sin(x))),
        ["tanh", ["sin"], "tanh", ["exp", "add"]],
    ),
    "crossed": (
        lambda x: (a := lax.sin(x), b := lax.cos(x), lax.tanh(a) + b, lax.tanh(b) * a),
        [["sin", "cos"], "tanh", "tanh", ["add", "mul"]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_groups(name):
    fun, expected = CASES[name]
    assert layout(rewritten(all_but("tanh"), fun, X)) == expected
    assert_agree(all_but("tanh"), fun, (X,))


def test_nothing_supported_changes_nothing():
    refusal(OutlineSubgraphs(lambda eqn: False), tower, X)


def test_names_calls_and_descends_into_refused_loops():
    def fun(x):
        return lax.scan(lambda x, _: (jnp.sin(x), None), jnp.cos(x), length=2)[0]

    after = rewritten(all_but("scan", name="kernel"), fun, X)
    assert [eqn.params["name"] for eqn in find(after, "jit")] == ["kernel_0", "kernel_1"]
    assert layout(rewritten(all_but(), fun, X)) == [["cos", "scan"]]


def test_a_read_stays_on_its_side_of_each_write():
    def fun(x):
        ref = jax.new_ref(x)
        before = ref[...]
        ref[...] = x + 1
        after = ref[...]
        ref[...] = x + 2
        return before, after, jax.freeze(ref)

    for outline in (all_but("swap"), all_but("get"), all_but()):
        assert call(rewritten(outline, fun, 1), 1) == [1, 2, 3]


def test_two_reads_need_no_order():
    def fun(x):
        ref = jax.new_ref(x)
        return lax.sin(ref[...]), lax.cos(ref[...])

    graph = Dependences(jax.make_jaxpr(fun)(1.0))
    assert [graph.before[node] for node, eqn in enumerate(graph.eqns) if eqn.primitive.name == "get"] == [{0}, {0}]


def test_refs_from_outside_may_be_one_ref():
    def fun(a, b):
        seen = a[...]
        lax.fori_loop(0, 2, lambda i, _: b.set(i), None)
        return seen + a[...]

    graph = Dependences(jax.make_jaxpr(fun)(jax.new_ref(0), jax.new_ref(0)))
    assert graph.between([0, 2]) == {1}


@pytest.mark.parametrize(
    "effect",
    [
        lambda x: jax.debug.print("{}", x),
        lambda x: jax.pure_callback(np.sin, x, x),
        lambda x: lax.rng_uniform(x, x, ()),
        lax.optimization_barrier,
        lambda x: lax.ppermute(x, "i", [(0, 0)]),
        lambda x: lax.psum(x, "i"),
        lambda x: jax.jit(lambda x: jax.pure_callback(np.sin, x, x))(x),
    ],
)
def test_effects_are_ordered_even_when_hidden(effect):
    graph = Dependences(jax.make_jaxpr(lambda x: [effect(x), effect(x)], axis_env=[("i", 1)])(np.float32(1)))
    assert graph.before[-1] and not any(graph.pure)


def test_wrap_rematerializes_under_an_outer_grad():
    def fun(x):
        return tower(x).sum()

    fast = optimize(fun, passes=[all_but("reduce_sum", wrap=jax.checkpoint)], verify=True)
    assert count(jax.make_jaxpr(jax.grad(fast))(X), "remat2") == 1
    assert_close(jax.grad(fast)(X), jax.grad(fun)(X))


def test_wrap_changes_precision():
    def coarse(group):
        return lambda *args: group(*(x.astype(jnp.bfloat16).astype(x.dtype) for x in args))

    fast = optimize(lambda x: x * 1, passes=[all_but(wrap=lambda f: lambda x: f(lax.reduce_precision(x, 8, 7)))])
    assert fast(1 + 2.0**-10) == 1
    assert count(rewritten(all_but(wrap=coarse), lax.sin, X), "convert_element_type") == 2


def test_clear_errors():
    with pytest.raises(TypeError, match="supported must be a function"):
        OutlineSubgraphs({"sin"})
    with pytest.raises(TypeError, match="wrap changed the results of outlined_0"):
        all_but(wrap=lambda f: lambda x: f(x)[0].sum())(jax.make_jaxpr(lax.sin)(X), Context())


def test_fifty_thousand_equations():
    """Two long chains, one after the other, so that every group spans half the program."""
    sin, tanh = jax.make_jaxpr(lambda x: lax.tanh(lax.sin(x)))(1.0).eqns
    start, eqns, ends = core.Var(sin.invars[0].aval), [], []
    for _ in range(2):
        value = start
        for template in [sin, tanh] * 12_500:
            eqns.append(template.replace(invars=[value], outvars=[value := core.Var(start.aval)]))
        ends.append(value)
    debug_info = core.DebugInfo("test", "chains", None, None)
    graph = Dependences(core.ClosedJaxpr(core.Jaxpr([], [start], ends, eqns, debug_info=debug_info), []))
    groups = partition(graph, [eqn.primitive is sin.primitive for eqn in eqns])
    assert groups == [[node, node + 25_000] for node in range(0, 25_000, 2)]
    assert len(graph.schedule(groups)) == 37_500


def test_every_process_builds_the_same_program():
    script = """
import jax, jax.numpy as jnp, jaxpasses
from jaxpasses import passes
def fun(n, xs):
    ys = [jnp.where(n > i % 3, jnp.sin(x @ xs[i - 1]), jnp.tanh(x)) for i, x in enumerate(xs)]
    return [jax.lax.cond(n > 0, jnp.cos, jnp.exp, y + ys[i - 2]) for i, y in enumerate(ys)]
chosen = [*passes.DEFAULT, passes.OutlineSubgraphs(lambda eqn: eqn.primitive.name not in ("cond", "tanh"))]
print(jaxpasses.optimize(fun, passes=chosen, verify=True).lower(0, [jnp.ones((99, 99))] * 9).as_text())
"""
    outputs = {
        subprocess.check_output([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}, text=True)
        for seed in "12"
    }
    assert len(outputs) == 1 and "stablehlo.case" in outputs.pop()
