"""Equinox modules."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from helpers import X, assert_close

import jaxpasses
from jaxpasses import explain, optimize


class EqxGate(eqx.Module):
    layers: list

    def __init__(self, key):
        self.layers = [eqx.nn.Linear(X.shape[1], X.shape[1], key=key) for key in jax.random.split(key, 4)]

    @optimize
    def __call__(self, flag, x):
        return jnp.where(flag, functools.reduce(lambda x, layer: jax.vmap(layer)(x), self.layers, x), x)


@pytest.mark.parametrize("flag", [False, True])
def test_an_equinox_method_under_filtered_transformations(flag):
    model, flag = EqxGate(jax.random.key(0)), jnp.array(flag)
    plain = EqxGate.__call__.__wrapped__
    assert_close(model(flag, X), plain(model, flag, X))
    assert any(remark.applied for remark in explain(model)(flag, X).remarks)
    gradient = eqx.filter_jit(eqx.filter_grad(lambda model: model(flag, X).sum()))(model)
    assert_close(gradient, eqx.filter_grad(lambda model: plain(model, flag, X).sum())(model))


def test_an_equinox_module_with_leaves_that_are_not_arrays():
    model = eqx.nn.MLP(X.shape[1], X.shape[1], 128, 3, key=jax.random.key(0))

    @optimize(static_argnums=1)
    def apply(arrays, rest, flag, x):
        return jnp.where(flag, jax.vmap(eqx.combine(arrays, rest))(x), x)

    parts = eqx.partition(model, eqx.is_array)
    assert any(remark.applied for remark in explain(apply)(*parts, True, X).remarks)
    assert_close(apply(*parts, True, X), jax.vmap(model)(X))


def test_a_runtime_error_shows_only_the_users_frames():
    with jaxpasses.replace_jit(), pytest.raises(Exception, match="negative") as raised:
        eqx.filter_jit(lambda x: eqx.error_if(x, x < 0, "negative"))(-jnp.ones(3))
    assert jaxpasses.__path__[0] + "/" not in str(raised.value)
