"""Small programs and structural checks that the tests share."""

import collections
import contextlib
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

from jaxpasses import Context, ir


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


X = normal(0, 64, 128)
W = normal(1, 128, 128) / 11
COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\(")


def tower(x, weight=W):
    """Work that is worth skipping: four products."""
    for _ in range(4):
        x = jnp.tanh(x @ weight)
    return x


def mesh(kind=AxisType.Auto, shape=(4,), names=("i",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape), devices=jax.devices("cpu")[: np.prod(shape)])


def collectives(compiled):
    return collections.Counter(COLLECTIVE.findall(compiled.as_text()))


def names(jaxpr):
    """The primitives at the top level."""
    return [eqn.primitive.name for eqn in jaxpr.eqns]


def find(jaxpr, name):
    """The equations of one primitive, at any depth."""
    return [eqn for eqn in ir.walk(jaxpr) if eqn.primitive.name == name]


def count(jaxpr, name):
    return len(find(jaxpr, name))


def per_branch(cond, name):
    return [count(branch, name) for branch in cond.params["branches"]]


def run_pass(one, fun, *args, **options):
    """Run a pass alone. Returns the jaxpr before, the jaxpr after, and the remarks."""
    before, context = jax.make_jaxpr(fun)(*args), Context(**{"platform": "cpu", **options})
    after = one(before, context)
    ir.check_same_type(before, after)
    ir.check_well_formed(after)
    return before, after, context.remarks


def rewritten(one, fun, *args, **options):
    before, after, _ = run_pass(one, fun, *args, **options)
    assert after is not before, "the pass did not fire"
    return after


def refusal(one, fun, *args, **options):
    """Assert that a pass changes nothing, and return what it said."""
    before, after, remarks = run_pass(one, fun, *args, **options)
    assert after is before, f"the pass fired: {remarks}"
    assert not any(remark.applied for remark in remarks)
    return " | ".join(remark.message for remark in remarks)


def call(jaxpr, *args):
    """Compile and run a jaxpr, and wait for its callbacks."""
    results = jax.block_until_ready(jax.jit(lambda *args: ir.evaluate(jaxpr, args))(*args))
    jax.effects_barrier()
    return results


def assert_agree(one, fun, *inputs, **options):
    """Run a pass alone and compare results on each tuple of arguments."""
    before, after, _ = run_pass(one, fun, *inputs[0], **options)
    compiled = [jax.jit(lambda *args, jaxpr=jaxpr: ir.evaluate(jaxpr, args)) for jaxpr in (after, before)]
    for args in inputs:
        assert_close(*(run(*jax.tree.leaves(args)) for run in compiled))


def assert_close(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jnp.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if jnp.issubdtype(b.dtype, jnp.inexact):
            wide = np.complex128 if jnp.iscomplexobj(b) else np.float64
            np.testing.assert_allclose(np.asarray(a, wide), np.asarray(b, wide), rtol=1e-4, atol=1e-4)
        else:
            np.testing.assert_array_equal(a, b)


def has_branch(fun, *args):
    """Whether the program that XLA receives holds a cond."""
    return "stablehlo.case" in fun.lower(*args).as_text()


def line_of(fun, text):
    """The "file:line" of the line of `fun` that holds `text`."""
    lines, start = inspect.getsourcelines(fun)
    return f"{inspect.getsourcefile(fun)}:{start + next(i for i, line in enumerate(lines) if text in line)}"


@contextlib.contextmanager
def compilations():
    """A list that gets an entry for each program that XLA compiles."""
    compiled = []

    def listen(event, seconds, **_):
        if "backend_compile" in event:
            compiled.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
