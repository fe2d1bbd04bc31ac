"""Flax NNX modules."""

import jax.numpy as jnp
import optax
import pytest
from helpers import X, assert_close, has_branch, line_of

from jaxpasses import explain, optimize

# NNX reads JAX's private modules, and cannot be imported with a release of JAX that Flax has not caught up with.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class NnxGate(nnx.Module):
    def __init__(self, rngs):
        self.expert = nnx.Sequential(*(nnx.Linear(X.shape[1], X.shape[1], rngs=rngs) for _ in range(4)))
        self.norm = nnx.BatchNorm(X.shape[1], rngs=rngs)

    def __call__(self, flag, x):
        return self.norm(jnp.where(flag, self.expert(x), x))

    @optimize
    def expert_only(self, flag, x):
        return jnp.where(flag, self.expert(x), x)


@pytest.mark.parametrize("flag", [False, True])
def test_an_nnx_training_step_updates_weights_and_statistics(flag):
    def step(model, optimizer, flag, x):
        optimizer.update(model, nnx.grad(lambda model: jnp.sin(model(flag, x)).mean())(model))
        return model, optimizer

    def start():
        model = NnxGate(nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    expected, batch = start(), jnp.tile(X, (8, 1))
    nnx.jit(step)(*expected, flag, batch)
    assert has_branch(optimize(step), *start(), flag, batch)
    assert_close(nnx.state(optimize(step)(*start(), flag, batch)), nnx.state(expected))

    graph, state = nnx.split(start())
    through_state = optimize(lambda state, flag, x: nnx.state(step(*nnx.merge(graph, state), flag, x)))
    assert_close(through_state(state, flag, batch), nnx.state(expected))


def test_an_nnx_method_and_a_call_inside_nnx_jit():
    model = NnxGate(nnx.Rngs(0))
    assert_close(model.expert_only(True, X), model.expert(X))
    assert any(remark.applied for remark in explain(model.expert_only)(True, X).remarks)
    assert_close(nnx.jit(lambda model, flag: model.expert_only(flag, X))(model, False), X)


def test_a_remark_names_the_users_line_and_the_librarys():
    model = nnx.MultiHeadAttention(4, 256, decode=False, rngs=nnx.Rngs(0))

    def attend(x):
        return model(x)[:, -1]

    report = explain(attend)(jnp.ones((2, 256, 256)))
    remark = next(remark for remark in report.remarks if remark.library)
    assert remark.source == line_of(attend, "model(x)") and remark.library.startswith("flax/nnx/nn/")
    assert f"({remark.library})" in repr(report) and remark.library in report._repr_html_()
