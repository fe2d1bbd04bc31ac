import jax
import jax.numpy as jnp
import pytest
from helpers import assert_agree, count, find, normal, refusal, rewritten
from jax import lax

from jaxpasses.passes import HoistInvariants

KEY, X = jax.random.key(0), normal(0, 3)


def walk(key, x, reverse=False, mix=lambda key, x: key):
    def step(state, rate):
        key, noise, jump = jax.random.split(mix(*state), 3)
        x = state[1] * rate + jax.random.normal(noise, state[1].shape) * jax.random.bernoulli(jump, rate)
        return (key, x), (x, jump)

    return lax.scan(step, (key, x), jnp.linspace(0.1, 0.9, 500), reverse=reverse)


def with_given_keys(key, x):
    return lax.scan(lambda x, key: (x / 2 + jax.random.uniform(key, x.shape), x), x, jax.random.split(key, 500))


@pytest.mark.parametrize(
    ("fun", "key"),
    [
        (walk, KEY),
        (walk, jax.random.PRNGKey(0)),
        (lambda *args: walk(*args, reverse=True), KEY),
        (with_given_keys, KEY),
    ],
    ids=["carried", "raw", "reversed", "given"],
)
def test_no_loop_draws(fun, key):
    after = rewritten(HoistInvariants(), fun, key, X)
    assert count(after, "random_bits") and not any(
        count(one.params["jaxpr"], "random_bits") for one in find(after, "scan")
    )
    assert_agree(HoistInvariants(), fun, (key, X))


def test_keys_that_depend_on_the_state_stay():
    refusal(
        HoistInvariants(min_gain=0),
        lambda *args: walk(*args, mix=lambda k, x: jax.random.fold_in(k, x.argmax())),
        KEY,
        X,
    )


def test_a_generator_that_vmap_changes_stays():
    refusal(HoistInvariants(min_gain=0), walk, jax.random.key(0, impl="rbg"), X)


def test_large_draws_stay():
    refusal(HoistInvariants(), walk, KEY, normal(0, 1000))
