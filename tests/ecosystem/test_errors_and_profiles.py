"""Errors and profiles read as they do under jit."""

import functools
import re
import traceback

import jax
import jax.numpy as jnp
import pytest
from helpers import X, tower

from jaxpasses import explain, optimize
from jaxpasses.testing import assert_equivalent

DECORATORS = {"static": optimize, "dynamic": functools.partial(optimize, dynamic="n, _")}


def branches_on_a_value(threshold):
    return 1 if threshold.sum() > 0 else 2


def mismatches(x):
    return tower(x) @ jnp.ones(3)


def refuses_one_size(x):
    if x.shape[0] == len(X):
        raise KeyError("not this size")
    return x


def returns_a_string(x):
    return {"y": x, "label": "text"}


def failure(fun):
    with pytest.raises(Exception) as caught:
        fun(X)
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(caught.tb)]
    return caught.type, str(caught.value), repr(caught.value.__context__), frames


@pytest.mark.parametrize("kind", DECORATORS)
@pytest.mark.parametrize("fun", [branches_on_a_value, mismatches, refuses_one_size, returns_a_string])
def test_errors_read_as_under_jit(fun, kind):
    assert failure(DECORATORS[kind](fun)) == failure(jax.jit(fun))


def test_an_argument_that_is_no_array_is_blamed_on_the_users_function():
    for run in (optimize(tower), functools.partial(assert_equivalent, tower)):
        with pytest.raises(TypeError, match=re.escape(f"argument to {tower} as")):
            run("text")


def test_our_frames_show_when_jaxs_do():
    setting = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", "off")
    try:
        assert any(file.endswith("staging.py") for file, _ in failure(optimize(mismatches))[-1])
    finally:
        jax.config.update("jax_traceback_filtering", setting)


@pytest.mark.parametrize("kind", DECORATORS)
def test_profiles_keep_their_names(kind):
    def model(x):
        with jax.named_scope("encoder"):
            y = jax.jit(tower)(x)
        with jax.named_scope("head"):
            return jnp.where(x[0, 0] > 0, y, x).sum(0)

    def names(hlo):
        return set(re.findall(r'op_name="(jit.*?(?:tanh|dot_general|reduce_sum))"', hlo))

    ours = explain(DECORATORS[kind](model), details=True)(X).compiled_after.hlo
    lowered = DECORATORS[kind](model).lower(X).compile().as_text()
    for hlo in (ours, lowered):
        assert hlo.startswith("HloModule jit_model") and "conditional(" in hlo
        unbranched = {re.sub(r"(head/jit\(_where\)/)?cond/branch_._fun/", "", name) for name in names(hlo)}
        assert unbranched == names(jax.jit(model).lower(X).compile().as_text())
