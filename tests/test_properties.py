"""Random programs give the same values and the same effects before and after the passes."""

import collections

import decoders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from jax import lax
from programs import INPUTS, as_function, effectful_programs, pure_programs

from jaxpasses import Context, explain, ir, optimize, passes
from jaxpasses.analysis import dependence

# The programs are tiny, so the cost model is told to take every chance.
EAGER = [passes.Simplify(), passes.PruneSwitches(), passes.FunctionalizeConds(min_gain=0), passes.MergeConds()]
PER_LANE = [
    passes.Simplify(),
    passes.ShareOperands(),
    passes.NarrowSelects(min_gain=0),
    passes.CompactLanes(chunk=2, max_share=0.6, min_gain=0),
]


def outline(*refused):
    return passes.OutlineSubgraphs(lambda eqn: eqn.primitive.name not in refused)


def counting(fired, chosen):
    """The passes, each noting in `fired` when it changes a program."""

    def watch(one):
        def watched(jaxpr, context):
            result = one(jaxpr, context)
            fired[type(one).__name__] += result is not jaxpr
            return result

        return watched

    return [watch(one) for one in chosen]


def check_values_and_effects(program, chosen):
    def observe(decorate):
        log = []
        compiled = decorate(as_function(program, log=log))
        results = jax.block_until_ready([compiled(*args) for args in INPUTS])
        jax.effects_barrier()
        return results, [tag for tag, _ in log], [value for _, value in log]

    (got, got_order, got_logged), (want, order, logged) = (
        observe(optimize(passes=chosen, verify=True)),
        observe(jax.jit),
    )
    assert got_order == order
    assert_close((got, got_logged), (want, logged))


def test_pure_programs():
    fired = collections.Counter()

    @settings(max_examples=60)
    @given(pure_programs)
    def check(program):
        fun = as_function(program)
        fast, plain = optimize(fun, passes=counting(fired, EAGER * 2), verify=True), jax.jit(fun)
        assert_close([fast(*args) for args in INPUTS], [plain(*args) for args in INPUTS])

    check()
    assert min(fired.values()) >= 10, fired


@settings(max_examples=25)
@given(pure_programs, st.sampled_from(EAGER))
def test_a_pass_run_alone_keeps_gradients(program, one):
    jaxpr = jax.make_jaxpr(as_function(program, differentiable=True))(*INPUTS[0])

    def gradients(jaxpr):
        gradient = jax.jit(jax.grad(lambda *args: (ir.evaluate(jaxpr, args)[0] ** 2).sum(), 3))
        return [gradient(*args) for args in INPUTS]

    assert_close(gradients(one(jaxpr, Context("cpu"))), gradients(jaxpr))


@settings(max_examples=15)
@given(pure_programs)
def test_gradient_programs(program):
    gradient = jax.value_and_grad(lambda *args: (as_function(program, differentiable=True)(*args) ** 2).sum(), 3)
    fast, plain = optimize(gradient, passes=EAGER, verify=True), jax.jit(gradient)
    assert_close([fast(*args) for args in INPUTS], [plain(*args) for args in INPUTS])


def test_vmapped_programs():
    fired = collections.Counter()
    # From no lane taking the usual arm to all of them.
    batches = [[np.stack(column) for column in zip(*rows)] for rows in (INPUTS, INPUTS[:1] * 7, INPUTS[4:5] * 7)]

    @settings(max_examples=30)
    @given(pure_programs, st.booleans())
    def check(program, outside):
        fun, decorate = as_function(program), optimize(passes=counting(fired, PER_LANE + EAGER), verify=True)
        fast, plain = jax.jit(jax.vmap(decorate(fun))) if outside else decorate(jax.vmap(fun)), jax.jit(jax.vmap(fun))
        assert_close([fast(*batch) for batch in batches], [plain(*batch) for batch in batches])

    check()
    assert min(fired[type(one).__name__] for one in PER_LANE) >= 3, fired


refusals = st.sets(
    st.sampled_from(["get", "swap", "addupdate", "io_callback", "cond", "cos", "tanh", "scan"]), max_size=3
)


@settings(max_examples=50)
@given(effectful_programs, refusals)
def test_programs_with_refs_and_callbacks(program, refused):
    check_values_and_effects(program, [*EAGER, outline(*refused)])


def test_a_dropped_write_after_read_edge_is_caught(monkeypatch):
    access = dependence._RefOrder.access

    def forgetful(self, node, eqn):
        for memories in self._memories.values():
            for memory in memories:
                memory.reads_since.clear()
        return access(self, node, eqn)

    monkeypatch.setattr(dependence._RefOrder, "access", forgetful)

    @settings(max_examples=50, phases=[Phase.generate], report_multiple_bugs=False)
    @given(effectful_programs, refusals)
    def check(program, refused):
        check_values_and_effects(program, [*EAGER, outline(*refused)])

    with pytest.raises(AssertionError, match="Not equal"):
        check()


@settings(max_examples=12)
@given(
    st.sampled_from(list(decoders.WRITES)),
    st.sampled_from(list(decoders.READS)),
    st.sampled_from([None, "bhds", "sbhd", "dhsb"]),
    st.sampled_from([1, 2]),
    st.sampled_from(["prefix", "sliding", "ring", "blind"]),
    st.sampled_from(["unrolled", "scanned"]),
)
def test_decoders(write, read, order, batch, mask, layers):
    def step(stacks, x, i):
        slot, at = (i * 9 % decoders.LENGTH if mask == "ring" else i), jnp.arange(decoders.LENGTH)
        visible = {"sliding": (at <= i) & (at > i - 6), "blind": at < i % 3}.get(mask, at <= slot)

        def layer(x, pair):
            pair = [decoders.WRITES[write](cache, x, slot) for cache in pair]
            return jnp.tanh(x + decoders.READS[read](x, *pair, visible)), pair

        if layers == "scanned":
            return lax.scan(layer, x, stacks)[::-1]
        x, first = layer(x, [stack[0] for stack in stacks])
        x, second = layer(x, [stack[1] for stack in stacks])
        return [jnp.stack(both) for both in zip(first, second)], x

    def fun(tokens):
        return decoders.generate(tokens, step, [jnp.zeros((2, batch, *decoders.CACHE[1:]))] * 2)

    forced = [passes.WindowAttention(windows=[4, 16]), passes.TransposeKVCache(order=order)]
    chosen = [next((new for new in forced if type(new) is type(one)), one) for one in passes.DEFAULT]
    fast, tokens = optimize(fun, passes=chosen, verify=True), decoders.TOKENS[:20, :batch]
    assert {"SplitStackedCarries", "WindowAttention"} <= {
        r.pass_name for r in explain(fast)(tokens).remarks if r.applied
    }
    assert_close(fast(tokens), jax.jit(fun)(tokens))
