import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_agree, assert_close, find, mesh, normal, refusal, rewritten
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxpasses import explain, ir, optimize
from jaxpasses.passes import NarrowSelects, Simplify

NARROW = NarrowSelects(min_gain=0)
BUFFER = normal(0, 6, 1000)
BUFFER[:, :3] = -0.0, np.inf, np.nan
FLAGS = np.array([True, False] * 3)
# In range, at the edges, negative and out of range, each with the flag both set and clear.
INDICES = [
    np.int32(row) for row in ([0, 0, 1, 1, 2, 2], [999, 999, -1, -1, 5, 5], [1000, 1000, -2000, -2000, 998, 998])
]
INPUTS = [(FLAGS, BUFFER, index) for index in INDICES]

WRITES = {
    "set": lambda b, i: b.at[i].set(7.0),
    "clip": lambda b, i: b.at[i].set(7.0, mode="clip"),
    "repeated": lambda b, i: b.at[jnp.stack([i, i, i + 1])].set(jnp.array([1.0, 1.0, 2.0])),
    "add": lambda b, i: b.at[jnp.stack([i, i])].add(jnp.array([1.0, 2.0])),
    "subtract": lambda b, i: b.at[i].subtract(3.0),
    "multiply": lambda b, i: b.at[i].multiply(3.0),
    "min": lambda b, i: b.at[i].min(-1.0),
    "max": lambda b, i: b.at[i].max(1.0),
    "slice": lambda b, i: lax.dynamic_update_slice(b, jnp.arange(3.0), [i]),
    "same_place": lambda b, i: lax.dynamic_update_slice(b, jnp.arange(3.0) * i, [1]).at[0].set(4.0),
    "two_writes": lambda b, i: b.at[i].set(7.0).at[i].add(1.0),
}


def whole_selects(jaxpr):
    return [eqn for eqn in find(jaxpr, "select_n") if ir.size(eqn.outvars[0]) >= 1000]


def check(fun, inputs=INPUTS):
    after = rewritten(NARROW, fun, *inputs[0])
    assert not whole_selects(after)
    fast, plain = jax.jit(lambda *args: ir.evaluate(after, args)[0]), jax.jit(fun)
    for args in inputs:
        got, want = fast(*args), plain(*args)
        np.testing.assert_array_equal(got, want)
        np.testing.assert_array_equal(np.signbit(got) & (got == 0), np.signbit(want) & (want == 0))


@pytest.mark.parametrize("name", WRITES)
def test_vmapped_writes(name):
    check(jax.vmap(lambda p, b, i: jnp.where(p, WRITES[name](b, i), b)))


SHAPES = {
    "cond": jax.vmap(lambda p, b, i: lax.cond(p, lambda: b.at[i].set(7.0), lambda: b)),
    "both_arms": jax.vmap(lambda p, b, i: lax.cond(p, lambda: b.at[i].set(7.0), lambda: b.at[i + 1].add(1.0))),
    "switch": jax.vmap(lambda p, b, i: lax.switch(i, [lambda: b.at[5].set(1.0), lambda: b, lambda: b.at[i].set(2.0)])),
    "nested": jax.vmap(lambda p, b, i: jnp.where(i > 0, b, jnp.where(p, b.at[i].set(7.0), b))),
    "lanes_last": lambda p, b, i: jax.vmap(lambda p, b, i: jnp.where(p, b.at[i].set(7.0), b), -1, -1)(p, b.T, i),
    "by_hand": lambda p, b, i: jnp.where(p[:, None], b.at[jnp.arange(6)[::-1], i].set(7.0), b),
    "one_row": lambda p, b, i: jnp.where(p[:, None], lax.dynamic_update_slice(b, jnp.ones((2, 3)), i[:2]), b),
    "per_element": lambda p, b, i: jnp.where(b > 0, b.at[:, i].add(7.0), b),
    "scalar": lambda p, b, i: jnp.where(i[0] > 0, b.at[i, i].set(7.0), b),
}


@pytest.mark.parametrize("name", SHAPES)
def test_masks_of_any_shape(name):
    check(SHAPES[name])


def test_integers_and_keys():
    def fun(p, b, i):
        keys = jax.random.split(jax.random.key(0), 1000)
        return jnp.where(p, b.at[i].min(-5), b), jnp.where(p, keys.at[i].set(keys[3]), keys)

    inputs = [(FLAGS, np.ones(BUFFER.shape, np.int32), index) for index in INDICES]
    rewritten(NARROW, jax.vmap(fun), *inputs[0])
    assert_agree(NARROW, jax.vmap(fun), *inputs)


def history(stop, scale):
    def body(carry):
        i, log = carry
        return i + 1, lax.cond(i % 3 > 0, lambda: log.at[i].set(jnp.sin(i) * scale), lambda: log)

    return lax.while_loop(lambda carry: carry[0] < stop, body, (0, jnp.zeros(1000)))


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_a_vmapped_while_loop(shape):
    fun, stops = history, np.int32([0, 5, 1200, 3, 999, 40]).reshape(shape)
    for _ in shape:
        fun = jax.vmap(fun, (0, None))
    after = explain(optimize(fun, passes=[Simplify(), NarrowSelects()], verify=True))(stops, 2.0).after
    (loop,) = find(after, "while")
    assert not whole_selects(after) and ir.shape(loop.params["cond_jaxpr"].outvars[0]) == ()
    assert_close(ir.evaluate(after, [stops, 2.0]), list(jax.jit(fun)(stops, 2.0)))

    # With all passes the lanes share a counter, and XLA narrows a write of one column itself.
    fast = optimize(fun, verify=True)
    assert not re.search(r",1000]\S* (select|copy)\(", fast.lower(stops, 2.0).compile().as_text())
    assert_close(fast(stops, 2.0), jax.jit(fun)(stops, 2.0))


def test_inside_shard_map():
    fun = jax.shard_map(SHAPES["cond"], mesh=mesh(shape=(2,)), in_specs=P("i"), out_specs=P("i"))
    assert not whole_selects(explain(optimize(fun, verify=True))(*INPUTS[0]).after)
    assert_close(optimize(fun, verify=True)(*INPUTS[0]), jax.jit(fun)(*INPUTS[0]))


def test_derivatives_of_the_result():
    fun = jax.vmap(lambda p, b, i: lax.cond(p, lambda: b.at[i].set(jnp.sqrt(b[5])), lambda: b))
    b = np.abs(normal(1, 6, 1000)) * np.where(FLAGS, 1, -1).astype(np.float32)[:, None]
    after = rewritten(NARROW, fun, FLAGS, b, INDICES[0])

    def gradient(f):
        return jax.grad(lambda b: (f(FLAGS, b, INDICES[0]) ** 2).sum())(b)

    assert_close(gradient(lambda *args: ir.evaluate(after, args)[0]), gradient(fun))


def test_refusals():
    def twice(p, b, i):
        written = b.at[i].set(7.0)
        return jnp.where(p, written, b), written.sum()

    assert "also used unselected" in refusal(NARROW, jax.vmap(twice), *INPUTS[0])
    assert "communication" in refusal(NARROW, SHAPES["cond"], *INPUTS[0], device_count=2)
    refusal(NARROW, jax.vmap(lambda p, b, i: jnp.where(p, b.at[i].set(7.0), b + 1)), *INPUTS[0])
    refusal(NARROW, jax.vmap(lambda p, b, i: jnp.where(p, b.at[i].apply(jnp.sin), b)), *INPUTS[0])
    refusal(NarrowSelects(), jax.vmap(lambda p, b, i: jnp.where(p, b.at[:900].set(7.0), b)), *INPUTS[0])
    refusal(NarrowSelects(), SHAPES["cond"], FLAGS, BUFFER[:, :8], INDICES[0])


def test_a_loop_with_nothing_to_narrow_stays_as_it_is():
    fun = jax.vmap(lambda b: lax.while_loop(lambda b: b[5] < 9, lambda b: b.at[3].set(0.0) + 1, b))
    refusal(NARROW, fun, BUFFER)


def test_a_dtype_without_infinity_is_not_narrowed_by_an_identity():
    fun = jax.vmap(lambda p, b, i: jnp.where(p, b.at[i].max(2), b))
    refusal(NARROW, fun, FLAGS, jnp.ones((6, 1000), jnp.float8_e4m3fn), INDICES[0])
