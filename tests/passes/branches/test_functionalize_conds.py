import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import (
    W,
    X,
    assert_agree,
    assert_close,
    call,
    count,
    find,
    mesh,
    names,
    per_branch,
    refusal,
    rewritten,
    tower,
)
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxpasses import explain, ir
from jaxpasses.passes import FunctionalizeConds
from jaxpasses.testing import assert_equivalent

PASS = FunctionalizeConds()
INPUTS = [(np.int32(n), X) for n in (-1, 0, 1, 2, 3)]

SPELLINGS = {
    "where": lambda n, x: jnp.where(n > 0, tower(x), x),
    "other_arm": lambda n, x: jnp.where(n > 0, 0.0, tower(x)),
    "select": lambda n, x: lax.select(n > 0, tower(x), x),
    "one_element": lambda n, x: jnp.where(n.reshape(1, 1) > 0, tower(x), x),
    "broadcast_first": lambda n, x: jnp.where(jnp.full(x.shape, n) > 0, tower(x), x),
    "integer": lambda n, x: jnp.where(n, tower(x), x),
    "select_n": lambda n, x: lax.select_n(jnp.clip(n, 0, 2), x, tower(x), -x),
    "jnp_select": lambda n, x: jnp.select([n == 1, n > 1], [tower(x), x + 1], x),
    "gate": lambda n, x: (n > 0) * tower(x),
    "gate_right": lambda n, x: x + tower(x) * (n > 0).astype(x.dtype),
    "blend": lambda n, x: (n > 0) * x + (1 - (n > 0)) * tower(x),
    "scaled_gate": lambda n, x: (n > 0) * 0.5 * tower(x),
    "float_flag": lambda n, x: jnp.where(n > 0, 1.0, 0.0) * tower(x),
    "computed_flag": lambda n, x: (x.sum() * n > 0) * tower(x),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_moves_the_dear_arm_into_one_branch(name):
    after = rewritten(PASS, SPELLINGS[name], *INPUTS[0])
    (cond,) = find(after, "cond")
    assert "dot_general" not in names(after)
    assert sorted(per_branch(cond, "dot_general"))[-2:] == [0, 4]
    assert_agree(PASS, SPELLINGS[name], *INPUTS)


def test_one_cond_for_both_polarities_with_shared_inputs_passed_once():
    def fun(n, x):
        a, b = tower(x), tower(x + 1)
        return jnp.where(n > 0, a, x), jnp.where(n <= 0, b, a * 2), jnp.where(~(n >= 1), x, a.sum()), (n > 0) * a

    after = rewritten(PASS, fun, *INPUTS[0])
    (cond,) = find(after, "cond")
    assert per_branch(cond, "dot_general") == [4, 4] and count(after, "select_n") == 0
    assert len(set(cond.invars)) == len(cond.invars)
    assert_agree(PASS, fun, *INPUTS)


def test_work_that_both_arms_use_stays_outside():
    def fun(n, x):
        shared = x @ W
        return jnp.where(n > 0, tower(shared), shared)

    assert names(rewritten(PASS, fun, *INPUTS[0])).count("dot_general") == 1


@pytest.mark.parametrize(("between", "conds"), [(lambda y: y, 1), (lambda y: y * 2 + 1, 1), (lambda y: y @ W, 2)])
def test_selects_that_depend_on_each_other(between, conds):
    def fun(n, x):
        y = between(jnp.where(n > 0, tower(x), x))
        return jnp.where(n > 0, tower(y), y)

    after = rewritten(PASS, fun, *INPUTS[0])
    assert names(after).count("cond") == conds and count(after, "dot_general") == 7 + conds
    assert_agree(PASS, fun, *INPUTS)


def test_groups_that_would_form_a_cycle():
    def fun(n, x):
        a, b = jnp.where(n > 0, tower(x), x), jnp.where(n > 1, tower(-x), x)
        return jnp.where(n > 1, tower(a), a), jnp.where(n > 0, tower(b), b)

    assert count(rewritten(PASS, fun, *INPUTS[0]), "cond") >= 1
    assert_agree(PASS, fun, *INPUTS)
    assert "dot_general" not in names(explain(fun)(*INPUTS[0]).after)


def test_work_that_two_stages_share_runs_in_the_first():
    def fun(n, x):
        shared = tower(x)
        return jnp.where(n > 0, jnp.log(shared**2) + jnp.where(n > 0, shared, x) @ W, x)

    after = rewritten(PASS, lambda n, x: (y := tower(x), jnp.where(n > 0, jnp.where(n > 0, y, x) @ W + y, x))[1], 0, X)
    assert "dot_general" not in names(after)
    assert_agree(PASS, fun, *INPUTS)


BACKWARD = {
    "tower": tower,
    "scan": lambda x, weight: lax.scan(lambda x, _: (jnp.tanh(x @ weight), None), x, length=4)[0],
    "checkpoint": jax.checkpoint(tower),
    "normalized": lambda x, weight: jax.nn.standardize(tower(x, weight)),
}


@pytest.mark.parametrize("name", BACKWARD)
def test_skips_both_passes_of_a_gradient(name):
    def loss(weight, n, x):
        return (jnp.where(n > 0, BACKWARD[name](x, weight), x) @ W).var()

    def fun(n, x):
        return jax.value_and_grad(loss)(W, n, x)

    after = rewritten(PASS, fun, *INPUTS[0])
    assert names(after).count("cond") == 2
    assert count(after, "dot_general") - sum(sum(per_branch(c, "dot_general")) for c in find(after, "cond")) == 1
    assert_agree(PASS, fun, *INPUTS)


@pytest.mark.parametrize(
    "after_gate", [lambda y, z: y + z, lambda y, z: y / z, lambda y, z: jnp.exp(y) * z, lambda y, z: (y + 1) @ z.T]
)
def test_a_zero_reaches_only_through_linear_work(after_gate):
    refusal(PASS, lambda n, x: after_gate((n > 0) * x, tower(x)), *INPUTS[0])


def test_arms_with_loops_and_keys():
    def fun(done, key, x):
        key, fresh = jax.random.split(key)
        world = lax.fori_loop(0, 5, lambda i, w: w @ W + jax.random.normal(fresh, w.shape), x)
        return jnp.where(done, world, x), jnp.where(done, fresh, key)

    key = jax.random.key(0)
    assert "scan" not in names(rewritten(PASS, fun, True, key, X))
    assert_agree(PASS, fun, (True, key, X), (False, key, X))


def test_a_broadcast_is_repeated_and_not_passed_in():
    def fun(n, x):
        zeros = jnp.zeros_like(x)
        return jnp.where(n > 0, tower(x), zeros), zeros

    (cond,) = find(rewritten(PASS, fun, *INPUTS[0]), "cond")
    assert [ir.shape(atom) for atom in cond.invars].count(X.shape) == 1


def test_keeps_weak_types():
    def fun(n, x):
        return lax.select(n > 0, tower(x).sum(), 1.0), lax.select(n > 0, 2.0, 3.0)

    assert count(rewritten(PASS, fun, *INPUTS[0]), "cond") == 1


def test_leaves_cheap_selects_and_per_element_ones():
    refusal(PASS, lambda n, x: jnp.where(n > 0, x * 2 + 1, x), 0, np.zeros((1024, 1024), np.float32))
    refusal(PASS, lambda n, x: jnp.where(n > 0, jnp.sin(x), x), 0, X[0, :4])
    refusal(PASS, lambda n, x: jnp.where(n > 0, x.at[n].set(1.0), x), 0, np.zeros(10**6, np.float32))
    refusal(PASS, lambda n, x: jnp.where(x > n, tower(x), x), *INPUTS[0])
    refusal(PASS, lambda n, x: n * tower(x), *INPUTS[0])


def test_a_huge_cheap_select_does_not_block_a_dear_one():
    def fun(n, x, buffer):
        return jnp.where(n > 0, tower(x), x), jnp.where(n > 0, buffer, 0)

    after = rewritten(PASS, fun, 0, X, jax.ShapeDtypeStruct((10**8,), np.float32))
    assert "select_n" in names(after) and "dot_general" not in names(after)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_accelerator_needs_far_more_work(platform):
    assert "too cheap" in refusal(PASS, SPELLINGS["where"], *INPUTS[0], platform=platform)
    big = jax.ShapeDtypeStruct((4096, 4096), np.float32)
    rewritten(PASS, lambda p, x: jnp.where(p, tower(x, x), x), True, big, platform=platform)


def test_work_that_xla_hoists_stays_out_of_the_branch():
    def fun(flags, x):
        return lax.scan(lambda y, flag: (jnp.where(flag, tower(x), y), None), x, flags)[0]

    refusal(PASS, fun, X[0] > 0, X)


def test_strict_keeps_float_gates_only():
    assert "strict" in refusal(PASS, SPELLINGS["gate"], *INPUTS[0], strict=True)
    rewritten(PASS, lambda n, x: (n > 0) * tower(x).astype(jnp.int32), *INPUTS[0], strict=True)
    rewritten(PASS, SPELLINGS["where"], *INPUTS[0], strict=True)
    assert_equivalent(SPELLINGS["gate"], 0, X * np.nan, strict=True)


EFFECTS = {
    "debug_print": lambda y: (jax.debug.print("{}", y[0, 0]), y)[1],
    "pure_callback": lambda y: jax.pure_callback(np.sin, y, y),
    "optimization_barrier": lax.optimization_barrier,
    "scan": lambda y: lax.scan(lambda y, _: (jax.pure_callback(np.sin, y, y), None), y, length=2)[0],
    "get": lambda y: jax.new_ref(y)[...],
}


@pytest.mark.parametrize("name", EFFECTS)
def test_effects_never_move(name):
    def fun(n, x):
        return jnp.where(n > 0, tower(EFFECTS[name](x @ W)), x)

    after = rewritten(PASS, fun, *INPUTS[0])
    assert name in names(after) and names(after).count("dot_general") == 1
    assert "the arm runs anyway" in refusal(PASS, lambda n, x: jnp.where(n > 0, EFFECTS[name](tower(x)), x), *INPUTS[0])


def test_grad_of_the_result_adds_no_collective_to_a_branch():
    def body(x, weight):
        return jnp.where(x[0, 0] > 0, tower(x, weight), x)

    fun = jax.shard_map(body, mesh=mesh(), in_specs=(P("i"), P()), out_specs=P("i"))
    after = rewritten(FunctionalizeConds(min_gain=0), fun, X, W)
    gradient = jax.make_jaxpr(jax.grad(lambda weight: ir.evaluate(after, [X, weight])[0].sum()))(W)
    inside = [eqn for cond in find(gradient, "cond") for branch in cond.params["branches"] for eqn in ir.walk(branch)]
    assert inside and not any("psum" in eqn.primitive.name for eqn in inside)
    assert_close(call(gradient, W)[0], jax.grad(lambda weight: fun(X, weight).sum())(W))


def test_refuses_in_a_partly_manual_shard_map():
    grid = mesh(shape=(2, 2), names=("i", "j"))
    body = jax.shard_map(
        lambda x: jnp.where(x[0, 0] > 0, tower(x), x), mesh=grid, in_specs=P("i"), out_specs=P("i"), axis_names={"i"}
    )
    assert "collective" in refusal(PASS, body, X, differentiable=False)


def test_a_long_chain_nests_only_so_deep():
    def fun(flags, x):
        for flag in flags:
            x = jnp.where(flag, jnp.tanh(x @ W), 0.0)
        return x

    assert count(rewritten(PASS, fun, [True] * 20, X), "cond") == 16
    assert count(rewritten(PASS, fun, [True] * 300, X), "cond") <= 3


def test_optax_multisteps():
    optimizer = optax.MultiSteps(optax.contrib.muon(1e-2), 2)

    def step(state, gradient):
        return optimizer.update(gradient, state, W)[::-1]

    def fun(gradients):
        return lax.scan(step, optimizer.init(W), gradients)[1]

    gradients = np.stack([W, W.T, -W, W])
    (scan,) = [eqn for eqn in explain(fun)(gradients).after.eqns if eqn.primitive.name == "scan"]
    assert names(scan.params["jaxpr"]).count("cond") == 1 and "scan" not in names(scan.params["jaxpr"])
    assert_equivalent(fun, gradients, rtol=1e-3)


def test_a_dear_arm_beside_nested_selects_that_are_too_cheap():
    def fun(n, x):
        scale = jnp.where(n > 2, jnp.where(n > 1, x[0, 0] + 1, 2.0), 3.0)
        return jnp.where(n > 1, tower(x), x), scale

    (cond,) = find(rewritten(PASS, fun, *INPUTS[0]), "cond")
    assert per_branch(cond, "dot_general") == [0, 4]
    assert_agree(PASS, fun, *INPUTS)
