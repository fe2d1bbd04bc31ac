import jax
import jax.numpy as jnp
import pytest
from helpers import assert_agree, count, find, normal, refusal, rewritten, run_pass
from jax import lax

from jaxpasses import ir
from jaxpasses.passes import HoistInvariants

HOIST = HoistInvariants(min_gain=0)
X, MEMORY, STACK = normal(0, 4, 8), normal(1, 4, 8), normal(2, 3, 8, 8) / 3


def layers(x, memory, stack, reverse=False):
    def layer(x, w):
        keys = jnp.exp(memory @ w)
        return jnp.tanh(x * keys + (keys * 2).sum()), keys[0]

    x, firsts = lax.scan(layer, x, stack * 1.5, reverse=reverse)
    return x + firsts.sum(0)


LOOPS = {
    "counted": lambda x, m, s: lax.fori_loop(0, 5, lambda _, x: layers(x, m, s), x),
    "reversed": lambda x, m, s: lax.scan(lambda x, y: (layers(x + y, m, s, True),) * 2, x, s[:, 0]),
    "while": lambda x, m, s: lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, layers(c[1], m, s)), (0, x)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_each_layers_invariant_work_runs_once(name):
    after = rewritten(HOIST, LOOPS[name], X, MEMORY, STACK)
    first, outer = (eqn for eqn in after.eqns if ir.Loop.of(eqn))
    assert count(ir.Loop(first).body, "dot_general") == 1 and count(ir.Loop(outer).body, "dot_general") == 0
    assert_agree(HOIST, LOOPS[name], (X, MEMORY, STACK))


def test_the_remark_gives_the_memory():
    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((512, 256), (512, 256), (4, 256, 256))]
    (remark,) = run_pass(HoistInvariants(), LOOPS["counted"], *args)[2]
    assert remark.applied and "2.0 MB more memory" in remark.message


def test_what_the_outer_loop_changes_stays():
    refusal(HOIST, lambda x, m, s: lax.fori_loop(0, 5, lambda _, x: layers(m, x, s), x), X, MEMORY, STACK)
    refusal(HOIST, lambda x, m, s: lax.fori_loop(0, 5, lambda i, x: layers(x, m, s * i), x), X, MEMORY, STACK)


def recurrence(build, xs):
    return lax.scan(lambda h, x: (jnp.tanh(build() @ h + x), h), xs[0], xs)[1].sum()


@pytest.mark.parametrize("build", [lambda a, b: jnp.tanh(a @ b.T / 8), lambda a, b: (a * b) @ a - b.T @ b])
def test_a_backward_pass_does_its_invariant_products_once(build):
    fun = jax.grad(lambda a, b, xs: recurrence(lambda: build(a, b), xs), (0, 1, 2))
    after = rewritten(HOIST, fun, *STACK)
    assert count(ir.Loop(find(after, "scan")[-1]).body, "dot_general") == 2
    assert_agree(HOIST, fun, tuple(STACK))
    _, after, remarks = run_pass(HOIST, fun, *STACK, strict=True)
    assert count(ir.Loop(find(after, "scan")[-1]).body, "dot_general") > 2
    assert any("strict=True" in remark.message for remark in remarks)


def there_and_back(w, xs, varies=False):
    def there(h, x):
        kept = jnp.sin(w * (h if varies else 2))
        return jnp.tanh(kept @ h + x), (kept, h)

    h, saved = lax.scan(there, xs[0], xs)
    return lax.scan(lambda g, saved: (g @ saved[0] + saved[1], g), h, saved, reverse=True)


def test_copies_of_one_value_are_not_stacked():
    after = rewritten(HOIST, there_and_back, *STACK[:2])
    assert all(len(ir.shape(var)) < 3 for eqn in after.eqns for var in eqn.outvars)
    assert_agree(HOIST, there_and_back, tuple(STACK[:2]))
    assert_agree(HOIST, jax.grad(lambda *args: there_and_back(*args)[1].sum()), tuple(STACK[:2]))


def test_rows_that_differ_are_stacked():
    def each_row_repeats_one_value(w, xs):
        return lax.scan(lambda h, x: (h @ w + x, None), xs[0], jnp.broadcast_to(xs[1][:, None], (8, 8)))[0]

    refusal(HOIST, lambda w, xs: there_and_back(w, xs, varies=True), *STACK[:2])
    refusal(HOIST, each_row_repeats_one_value, *STACK[:2])


def test_a_sum_that_the_user_wrote_keeps_its_order():
    refusal(HOIST, lambda a, xs: lax.scan(lambda total, x: (total + a @ x, None), xs[0], xs)[0], *STACK[:2])
