import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import count, normal, refusal, rewritten
from jax import lax
from spelled import assert_alike

from jaxpasses import explain, ir, optimize
from jaxpasses.analysis import families
from jaxpasses.passes import SplitShortAxes

FORCED = SplitShortAxes(min_gain=0)
POINTS, MATRICES = normal(0, 40, 3), normal(1, 40, 3, 3)


def gravity(x):
    gap = x[:, None] - x
    return (gap * ((gap**2).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)


def short_results(jaxpr):
    """The primitives that compute on arrays with a short last axis."""
    eqns = [eqn for eqn in ir.walk(jaxpr) if ir.shape(eqn.outvars[0])[-1:] == (3,)]
    return {eqn.primitive.name for eqn in eqns} - families.VIEWS


def test_all_pairs_of_points_are_split_by_default():
    x = normal(0, 300, 3)
    assert not short_results(explain(gravity)(x).after)
    assert_alike(optimize(gravity, verify=True)(x), jax.jit(gravity)(x))


KINDS = {
    "cross": lambda x, m: jnp.cross(x, m[:, 0]),
    "matrix times vector": lambda x, m: jnp.einsum("bij,bj->bi", m, x),
    "transposed products": lambda x, m: jnp.einsum("bij,bki->jbk", m, m),
    "moments": lambda x, m: x.T @ x,
    "pairs": lambda x, m: x @ x.T,
    "trace": lambda x, m: jnp.trace(m, axis1=1, axis2=2)[:, None] * x,
    "extremes": lambda x, m: m.max(1) - m.min((0, 2)) + m.prod(2),
    "flags": lambda x, m: jnp.where((m > 0).all(2) | (m > 1).any(1), x, jnp.arange(40.0)[:, None]),
    "padded and reversed": lambda x, m: jnp.pad(x[:, ::-1], [(0, 0), (1, 0)], constant_values=1)[:, ::2],
    "joined": lambda x, m: (
        jnp.concatenate(jnp.split(m, [1], 2)[::-1], 2) + jnp.stack(jnp.unstack(x, axis=1), 1)[:, None]
    ),
    "reshaped": lambda x, m: m[:, :2, :2].reshape(40, 4)[:, 1:] * x,
    "mixed with the long axis": lambda x, m: jnp.roll(x * 2, 1, 0).reshape(20, 6)[:, :3] * x[:20],
    "picked": lambda x, m: jax.vmap(lambda m, i: m.at[i].get(mode="clip"))(m, (3 * x).astype(int)),
    "clamped": lambda x, m: lax.clamp(-1.0, m, abs(m.mT)),
    "whole numbers": lambda x, m: (9 * m).astype(jnp.int8) @ (9 * m).astype(jnp.int8),
    "leading": lambda x, m: m.transpose(1, 2, 0) * x.T,
    "gradient": lambda x, m: jax.grad(lambda x: gravity(x).sum() + jnp.linalg.norm(x, axis=1).sum())(x),
}


@pytest.mark.parametrize("kind", KINDS)
def test_results_agree_also_on_odd_numbers(kind):
    def fun(x, m):
        y = KINDS[kind](x, m)
        return y, jnp.square(y).sum(-1), (m * x[:, None]).sum(-1)

    fast = optimize(fun, passes=FORCED, verify=True)
    report = explain(fast)(POINTS, MATRICES)
    assert report.after is not report.before
    odd = POINTS.copy()
    odd[3, 1], odd[5, 0] = (0, 0) if kind == "picked" else (np.nan, np.inf)
    for x in (POINTS, odd):
        assert_alike(fast(x, MATRICES), jax.jit(fun)(x, MATRICES))


def test_a_region_ends_at_work_that_it_cannot_take_in():
    def fun(x):
        scales = jnp.sort(jnp.square(x).sum(1))
        return jnp.square(x * scales[:, None]).sum(1)

    after = rewritten(FORCED, fun, POINTS, differentiable=False)
    assert count(after, "sort") == 1 and count(after, "reduce_sum") == 0


def test_a_long_chain_is_stored_on_the_way():
    def fun(m):
        for _ in range(5):
            m = jnp.tanh(m @ m)
        return m

    assert count(rewritten(FORCED, fun, MATRICES, differentiable=False), "optimization_barrier")
    assert_alike(optimize(fun, passes=FORCED)(MATRICES / 3), jax.jit(fun)(MATRICES / 3))


@pytest.mark.parametrize("x", [normal(0, 4000, 16), normal(0, 20, 3)], ids=["long", "few"])
def test_other_arrays_are_left_alone(x):
    refusal(SplitShortAxes(), lambda x: jnp.square(x).sum(1), x)


def test_an_accelerator_is_left_alone():
    refusal(SplitShortAxes(), gravity, normal(0, 300, 3), platform="gpu")


def test_a_remark_says_when_the_code_would_be_too_long():
    def fun(m):
        for _ in range(60):
            m = m @ m
        return m

    assert "too much code" in refusal(SplitShortAxes(), fun, normal(0, 1000, 4, 4))
