import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import W, X, assert_agree, call, count, mesh, names, refusal, rewritten, run_pass, tower
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxpasses import Context
from jaxpasses.passes import Simplify

SIMPLIFY = Simplify()


def test_inlines_jits_with_constants_into_every_kind_of_body():
    inner = jax.jit(lambda x: x @ W)

    def fun(x):
        x = lax.scan(lambda x, _: (inner(x), None), x, length=2)[0]
        x = lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, inner(c[1])), (0, x))[1]
        x = jax.checkpoint(inner)(lax.cond(x[0, 0] > 0, inner, jnp.sin, x))
        return jax.shard_map(jax.jit(jnp.cos), mesh=mesh(), in_specs=P("i"), out_specs=P("i"))(x)

    assert count(rewritten(SIMPLIFY, fun, X), "jit") == 0
    assert_agree(SIMPLIFY, fun, (X,))


def test_keeps_a_jit_with_shardings_or_metadata():
    refusal(SIMPLIFY, lambda x: jax.jit(lax.sin, out_shardings=NamedSharding(mesh(), P("i")))(x), X)

    def annotated(x):
        with set_xla_metadata(group="a"):
            return jax.jit(lax.sin)(x)

    refusal(SIMPLIFY, annotated, X)


def test_keeps_derivative_rules_while_they_can_be_needed():
    def fun(x):
        return jax.checkpoint(jax.nn.relu)(x)

    assert names(SIMPLIFY(jax.make_jaxpr(fun)(X), Context())) == ["remat2"]
    assert names(rewritten(SIMPLIFY, fun, X, differentiable=False)) == ["max"]


def test_keeps_the_recomputation_of_a_backward_pass():
    _, after, _ = run_pass(
        SIMPLIFY, jax.value_and_grad(lambda x: jax.checkpoint(tower)(x).sum()), X, differentiable=False
    )
    assert count(after, "remat2") == 1 and count(after, "tanh") == 8


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: jnp.where(True, x, tower(x)),
        lambda x: jnp.where(jnp.zeros(x.shape, bool), tower(x), x),
        lambda x: jnp.where(np.ones(128, bool), x, tower(x)),
        lambda x: lax.cond(jnp.int32(2) + 1 > 5, tower, jnp.sin, x),
        lambda x: lax.switch(-1, [jnp.sin, tower, tower], x),
        lambda x: lax.cond((x[0, 0] > 0) & False, tower, jnp.sin, x),
        lambda x: jax.checkpoint(lambda p: lax.cond(p, tower, jnp.sin, x))(False),
    ],
)
def test_resolves_constant_predicates(fun):
    after = rewritten(SIMPLIFY, fun, X)
    assert count(after, "dot_general") == count(after, "cond") == count(after, "select_n") == 0
    assert_agree(SIMPLIFY, fun, (X,))


def test_leaves_platform_dependent_code():
    refusal(SIMPLIFY, lambda x: lax.platform_dependent(x, cpu=lax.sin, default=lax.cos), X)


def test_shares_repeated_values_and_drops_dead_ones():
    def fun(x):
        jnp.exp(x)
        return lax.while_loop(lambda x: x[0, 0] < -9, lambda x: (jnp.cos(x), x + 1)[1], tower(x) + tower(x))

    after = rewritten(SIMPLIFY, fun, X)
    assert (count(after, "dot_general"), count(after, "exp"), count(after, "cos")) == (4, 0, 0)
    assert_agree(SIMPLIFY, fun, (X,))
    assert SIMPLIFY(after, Context()) is after


def test_tells_zeros_apart():
    after = rewritten(SIMPLIFY, lambda x: (jnp.exp(x), 1 / (x * 0.0), 1 / (x * -0.0))[1:], 1.0)
    assert [float(result) for result in call(after, 1.0)] == [np.inf, -np.inf]


def test_never_shares_effects():
    def fun(x):
        ref = jax.new_ref(x)
        first = ref[...]
        ref[...] = x + 1
        draws = [lax.rng_uniform(0.0, 1.0, ()) for _ in "ab"]
        calls = [jax.pure_callback(np.sin, x, x) for _ in "ab"]
        return first, ref[...], draws, calls

    before = jax.make_jaxpr(fun)(X)
    after = SIMPLIFY(before, Context())
    assert [count(after, name) for name in ("get", "rng_uniform", "pure_callback")] == [2, 2, 2]


def test_equations_that_differ_only_in_their_parameters_stay_apart():
    assert_agree(Simplify(), lambda x: (x.sum(0), x.sum(1), x**2, x**3), (X[:, :64],))
