"""Tools that read a jaxpr by their own table of primitives see through an optimized function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import jet, pallas, sparse

from jaxpasses import ir, optimize


def doubling(jaxpr, context):
    return jax.make_jaxpr(lambda *args: [2 * y for y in ir.evaluate(jaxpr, args)])(*jaxpr.in_avals)


@pytest.mark.parametrize("chosen, slope", [(None, 1), ([doubling], 2)])
def test_a_jvp_rule_under_checkpoint(chosen, slope):
    sin = jax.custom_jvp(jnp.sin)
    sin.defjvp(optimize(lambda primals, tangents: (jnp.sin(*primals), jnp.cos(*primals) * tangents[0]), passes=chosen))
    assert jax.grad(jax.checkpoint(sin))(0.0) == slope


def test_a_checkpoint_policy_sees_into_a_forward_rule():
    sin = jax.custom_vjp(jnp.sin)
    sin.defvjp(optimize(lambda x: (jnp.sin(x), checkpoint_name(jnp.cos(x), "slope"))), lambda slope, g: (slope * g,))
    saving = jax.checkpoint(sin, policy=jax.checkpoint_policies.save_only_these_names("slope"))
    backward = jax.vjp(saving, 0.0)[1]
    assert "cos" not in str(jax.make_jaxpr(backward)(1.0)) and backward(1.0) == (1,)


def test_pallas_estimates_its_cost():
    assert pallas.estimate_cost(optimize(lambda x: x @ x), normal(0, 8, 8)).flops == 2 * 8**3


def test_sparsify():
    dense, vector = np.diag(normal(0, 4)), normal(1, 4)
    product = sparse.sparsify(optimize(lambda matrix: (2 * matrix) @ vector))(sparse.BCOO.fromdense(dense))
    assert_close(product, 2 * dense @ vector)


def test_jet():
    assert_close(*(jet.jet(fun, (1.0,), ((1.0, 0.0),)) for fun in (optimize(jnp.exp), jnp.exp)))


def test_numpyro_sees_which_result_reads_which_argument():
    provenance = pytest.importorskip("numpyro.ops.provenance", exc_type=ImportError)
    apart = optimize(lambda a, b: (a * 2, b + 1))
    assert provenance.eval_provenance(lambda a, b: apart(a, b), a=jnp.ones(3), b=jnp.ones(3)) == ({"a"}, {"b"})
