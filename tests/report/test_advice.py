import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import X, line_of, tower
from jax import lax

from jaxpasses import explain, optimize


def arrays(*shapes):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def chain(a, b, v):
    return a @ b @ v


def lora(x, w, a, b):
    return x @ (w + 0.5 * (a @ b))


def inverse(a, b):
    return jnp.linalg.inv(a) @ b


SQUARE = 1024, 1024
LORA = arrays((8, 1024), SQUARE, (1024, 16), (16, 1024))


@pytest.mark.parametrize(
    "fun, args, words",
    [
        (chain, arrays(SQUARE, SQUARE, (1024,)), "(B @ v)"),
        (lora, LORA, "(x @ A)"),
        (inverse, arrays(SQUARE, (1024,)), "solve"),
    ],
)
def test_advice_has_the_line_and_a_gain_and_changes_nothing(fun, args, words):
    report = explain(fun)(*args)
    (advice,) = report.advice
    assert words in advice.message and advice.source == line_of(fun, "return") and advice.speed_up > 1.5
    assert report.after is report.before
    assert all("Estimated gain" in " ".join(shown.split()) for shown in (repr(report), report._repr_html_()))


@pytest.mark.parametrize(
    "fun, args",
    [
        (lambda a, b, v: a @ (b @ v), arrays(SQUARE, SQUARE, (1024,))),
        (chain, arrays((4, 1024), SQUARE, SQUARE)),
        (lambda a, b, v: (m := a @ b, m @ v), arrays(SQUARE, SQUARE, (1024,))),
        (lambda a, b, v: jnp.tanh(a @ b) @ v, arrays(SQUARE, SQUARE, (1024,))),
        (lambda a, b: (m := jnp.linalg.inv(a), m @ b), arrays(SQUARE, (1024,))),
    ],
    ids=["bracketed", "best already", "product kept", "not linear", "inverse kept"],
)
def test_no_advice_where_nothing_would_be_saved(fun, args):
    assert explain(fun)(*args).advice == []


def test_advice_reaches_into_a_loop():
    def repeated(a, b, v):
        return lax.fori_loop(0, 4, lambda i, v: chain(a * i, b, v), v)

    (advice,) = explain(repeated)(*arrays(SQUARE, SQUARE, (1024,))).advice
    assert advice.source == line_of(chain, "return")


def test_optimize_inside_the_gradient_of_a_function_with_effects_is_pointed_out():
    def loss(x):
        jax.debug.print("step")
        return tower(x)[0].sum()

    (advice,) = explain(jax.grad(optimize(loss)))(X).advice
    assert "optimize(jax.grad(f))" in advice.message and advice.speed_up > 1
    assert explain(optimize(jax.grad(loss)))(X).advice == explain(jax.grad(loss))(X).advice == []
