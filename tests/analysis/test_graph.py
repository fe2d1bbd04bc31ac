"""The facts that a `Graph` gives: ranges, views, zeros and restrictions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.demand.restriction import restrict
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.masks.zeros import zero_where
from jaxpasses.analysis.views import Step
from jaxpasses.emit import restricted
from jaxpasses.emit.parts import Rows, Window

X, W, FLAGS = normal(0, 6, 4), normal(1, 4, 4), np.arange(6) % 2 == 0
INT32 = -(2**31), 2**31 - 1


def graph_of(fun, *args):
    return Graph(ir.flatten(jax.make_jaxpr(fun)(*args), differentiable=False), differentiable=False)


def range_at_probe(graph):
    """The range of the operand of the one `clz`, at any depth."""
    for eqn in graph.eqns:
        if eqn.primitive.name == "clz":
            return graph.range(eqn.invars[0]).low, graph.range(eqn.invars[0]).high
        for body in ir.bodies(eqn):
            if found := range_at_probe(graph.enter(body)):
                return found


def counting(test, step, start=0):
    return lambda n: lax.while_loop(lambda c: test(c[0], n), lambda c: (step(c[0]), lax.clz(c[0])), (start, start))


RANGES = {
    "iota": (lambda n: lax.clz(jnp.arange(5) + 2), (2, 6)),
    "sliced_iota": (lambda n: lax.clz(jnp.arange(5)[1:3]), (0, 4)),
    "scanned_iota": (lambda n: lax.map(lax.clz, jnp.arange(7)), (0, 6)),
    "fori_loop": (lambda n: lax.fori_loop(3, 9, lambda i, x: x + lax.clz(i), n), (3, 8)),
    "run_time_bound": (lambda n: lax.fori_loop(0, n, lambda i, x: x + lax.clz(i), n), (0, INT32[1] - 1)),
    "inner_loop": (lambda n: lax.map(lambda i: lax.fori_loop(0, i, lambda j, x: lax.clz(j), n), jnp.arange(7)), (0, 5)),
    "down": (counting(lambda i, n: (i > 0) & (n > 0), lambda i: i - 2, 9), (1, 9)),
    "may_wrap": (counting(lambda i, n: i < n, lambda i: i + 2), INT32),
    "unbounded": (counting(lambda i, n: i != n, lambda i: i + 1), INT32),
    "either_test": (counting(lambda i, n: (i < 5) | (n > 0), lambda i: i + 1), INT32),
    "not_a_counter": (counting(lambda i, n: i < 5, lambda i: i * 2 + 1), INT32),
    "ended_lanes": (lambda n: jax.vmap(counting(lambda i, n: (i < 5) & (n > i), lambda i: i + 1))(n[None]), (0, 5)),
    "wrapping_scan": (lambda n: lax.scan(lambda i, _: (i + 100, lax.clz(i)), jnp.int8(0), length=3), (-128, 127)),
}


@pytest.mark.parametrize("name", RANGES)
def test_ranges(name):
    fun, expected = RANGES[name]
    assert range_at_probe(graph_of(fun, np.int32(3))) == expected


@pytest.mark.parametrize(
    "fun, through, places, negated",
    [
        (lambda x: x.T[None], Step.SPREAD, (2, 1), False),
        (lambda x: jnp.broadcast_to(~x[:, None], (6, 3, 4)).astype(int) > 0, Step.SPREAD, (0, 2), True),
        (lambda x: x.reshape(6, 2, 2), Step.REARRANGE, (0, None), False),
        (lambda x: x[:, 1:].T, Step.TRANSPOSE | Step.SLICE, (1, None), False),
        (lambda x: x.T.astype(np.float16), Step.TRANSPOSE | Step.CAST, (1, 0), False),
    ],
)
def test_views(fun, through, places, negated):
    graph = graph_of(fun, X > 0)
    view = graph.view(graph.jaxpr.outvars[0], through)
    assert (view.source, view.places, view.negated) == (graph.jaxpr.invars[0], places, negated)
    assert graph.view(graph.jaxpr.outvars[0], Step.NONE).source is graph.jaxpr.outvars[0]


def test_a_view_of_flags_stops_at_a_reshape_that_merges_them():
    graph = graph_of(lambda x: x.reshape(-1), X > 0)
    assert not graph.view(graph.jaxpr.outvars[0], Step.SPREAD).steps


ZEROS = {
    "scalar": (lambda p, x: (p[0] * x) @ W, [()]),
    "rows": (lambda p, x: (jnp.where(p[:, None], x, 0) @ W).T, [(1,)]),
    "sum_of_two": (lambda p, x: p[:, None] * x - p[:, None] * jnp.sin(x), [(0,)]),
    "through_a_scan": (lambda p, x: lax.fori_loop(0, 3, lambda _, x: x @ W, p[0] * x), [()]),
    "backward": (lambda p, x: jax.grad(lambda x: jnp.where(p[:, None], jnp.tanh(x @ W), 1).sum())(x), [(0,)]),
    "offset": (lambda p, x: p[:, None] * x + 1, []),
    "other_flags": (lambda p, x: p[:, None] * x + ~p[:, None] * x, []),
    "mixed": (lambda p, x: jnp.cumsum(p[:, None] * x, 0), []),
    "divided": (lambda p, x: p[0] * x / x, []),
    "refilled_in_a_scan": (lambda p, x: lax.fori_loop(0, 3, lambda _, y: y + x, p[0] * x), []),
}


@pytest.mark.parametrize("name", ZEROS)
def test_zeros(name):
    fun, expected = ZEROS[name]
    graph = graph_of(fun, FLAGS, X)
    result = graph.jaxpr.outvars[0]
    assert [zero.along(result) for zero in zero_where(result, graph)] == expected


def test_a_restriction_runs_on_a_window_or_on_rows():
    def fun(x):
        return jnp.tanh(jnp.cumsum(x, 0) @ W)

    graph = graph_of(fun, X)
    work = restrict(graph, [(graph.jaxpr.outvars[0], (0,))], [6], owned=range(len(graph.eqns)))
    assert [eqn.primitive.name for eqn in work.partial_eqns()] == ["dot_general", "tanh"]
    values = ir.Values.entering(graph.jaxpr, [X])
    values.replay(work.whole_eqns())
    assert_close(restricted.on_window(work, values, Window(jnp.int32(2), 3)), [fun(X)[2:5]])
    assert_close(restricted.on_rows(work, values, Rows([jnp.array([5, 0])])), [fun(X)[np.array([5, 0])]])


def test_a_restriction_knows_what_else_is_read():
    def fun(x):
        shared = jnp.sin(x)
        return jnp.tanh(jnp.cos(shared)), shared

    graph = graph_of(fun, X)
    work = restrict(graph, [(graph.eqns[2].invars[0], (0,))], [6], readers=[2], may_repeat=lambda _, private: private)
    assert work.partial_eqns() == [graph.eqns[1]] and work.taken == [(graph.jaxpr.outvars[1], (0,))]
