import jax
import jax.numpy as jnp
import large
import numpy as np
import pytest
from helpers import assert_close, count, find, line_of, mesh, normal, refusal, rewritten, run_pass
from jax import lax

from jaxpasses import explain, ir, optimize
from jaxpasses.passes import Simplify, TileLargeValues
from jaxpasses.targets.model import releases

FORCED = TileLargeValues(min_gain=0)
X, Y = normal(0, 47, 2), normal(1, 2, 64)


def shapes(*args):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), args)


def scratch(fun, *args):
    return fun.lower(*args).compile().memory_analysis().temp_size_in_bytes


def assert_tiled_alike(fun, *args):
    fast = optimize(fun, passes=[Simplify(), FORCED], verify=True)
    assert any(remark.applied and remark.pass_name == "TileLargeValues" for remark in explain(fast)(*args).remarks)
    assert_close(fast(*args), jax.jit(fun)(*args))


@pytest.mark.parametrize("rows", [47, pytest.param(48, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", large.KINDS)
def test_results_agree(kind, rows):
    assert_tiled_alike(*kind(rows, 64))


@pytest.mark.sweep
@pytest.mark.parametrize("kind", large.KINDS)
def test_by_default_memory_does_not_grow_with_the_rows_times_the_width(kind):
    fun, *args = kind(40_000, 4096)
    assert scratch(optimize(fun, verify=True), *shapes(*args)) < 40_000 * 4096 * 4 / 10


@pytest.mark.parametrize("kind", [large.forces, large.neighbours])
def test_under_an_explicit_mesh_of_one_device(kind):
    with jax.set_mesh(mesh(jax.sharding.AxisType.Explicit, (1,))):
        fun, a, b = kind(47, 64)
        assert_tiled_alike(fun, jnp.asarray(a), b)


def test_forward_and_backward_work_share_a_loop():
    assert count(rewritten(TileLargeValues(), *large.cross_entropy(8192, 4096)), "scan") == 1


def test_attention_without_a_mask_is_tiled_by_default():
    assert count(
        rewritten(TileLargeValues(), jax.nn.dot_product_attention, *[normal(0, 2048, 2, 32)] * 3, differentiable=False),
        "scan",
    )


def test_a_block_is_computed_again_after_a_sum_over_all_rows():
    first, second = find(rewritten(FORCED, *large.normalized_loss(48, 64)), "scan")
    assert count(first.params["jaxpr"], "tanh") == count(second.params["jaxpr"], "tanh") == 1


def test_a_value_that_is_read_along_both_axes_keeps_its_results():
    def fun(x, y):
        scores = jnp.exp(x @ y[:, :47])
        return (scores * scores.T).sum(1), jnp.sin(x @ y).sum(1)

    assert_tiled_alike(fun, X, Y)


def test_a_loop_whose_results_have_different_lengths_keeps_both():
    def fun(x, y):
        scores = x @ y
        start = scores, scores[:, :2].ravel()
        ends = lax.fori_loop(0, 2, lambda _, state: (jnp.sin(state[0]), state[1] + state[0][:, :2].ravel()), start)
        return ends[0].sum(1), ends[1], jnp.cos(x @ (2 * y)).sum(1)

    assert_tiled_alike(fun, X, Y)


def test_labels_and_counts_that_are_out_of_range_keep_their_mode():
    def fun(x, y, labels):
        logits = jnp.tanh(x @ y)
        rows = np.arange(len(x))
        return logits.at[rows, labels].get(mode="fill", fill_value=7), logits.at[rows, labels].set(9).sum(1)

    assert_tiled_alike(fun, X, Y, np.arange(47) * 3 - 30)


@pytest.mark.parametrize("rows", [np.arange(47)[::-1], np.arange(1, 48)])
def test_a_row_that_is_not_indexed_by_its_own_number_needs_the_whole(rows):
    def fun(x, y, at):
        return (x @ y)[rows, at]

    assert {ir.shape(eqn.invars[0]) for eqn in find(run_pass(FORCED, fun, X, Y, rows)[1], "gather")} == {(47, 64)}


def test_narrow_floats_are_summed_as_float32():
    def fun(x, y):
        terms = x * y
        return lax.reduce_sum(terms, [0]), lax.reduce_sum(terms, [0, 1]), terms.T @ x

    x, y = np.ones((6000, 1), jnp.bfloat16), np.ones((1, 64), jnp.bfloat16)
    sums = optimize(fun, passes=[TileLargeValues(max_scratch=3000)], verify=True)(x, y)
    assert [float(total.ravel()[0]) for total in sums] == [float(jnp.bfloat16(n)) for n in (6000, 6000 * 64, 6000)]


def test_nans_and_infinities_reach_the_same_results():
    x = X.copy()
    x[3], x[46] = np.nan, np.inf
    assert_tiled_alike(lambda x, y: ((x @ y).sum(1), (x @ y)[:, 1:].min(0)), x, Y)


def test_random_bits_stay():
    def fun(key, x, y):
        return (jnp.exp(x @ y) * jax.random.bernoulli(key, 0.9, (47, 64))).sum(1)

    assert_tiled_alike(fun, jax.random.key(0), X, Y)


def test_an_effect_sees_the_whole_value_once():
    seen = []

    def fun(x, y):
        logits = x @ y
        jax.debug.callback(lambda whole: seen.append(whole.shape), logits)
        return jnp.cos(jnp.exp(logits)).sum(1)

    assert_close(optimize(fun, passes=[FORCED], verify=True)(X, Y), np.cos(np.exp(X @ Y)).sum(1))
    jax.effects_barrier()
    assert seen == [(47, 64)]


def test_a_remark_names_what_needs_the_whole_value():
    def fun(x, y):
        return jnp.fft.fft2(x @ y).sum()

    report = explain(fun)(*shapes(normal(0, 8192, 2), normal(0, 2, 8192)))
    assert any("is stored whole, because of fft" in remark.message for remark in report.remarks)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_small_values_are_left_alone(platform):
    refusal(TileLargeValues(), *large.cross_entropy(256, 1024), platform=platform)


def test_what_xla_streams_well_is_left_alone():
    args = shapes(*[normal(0, 4096, 16)] * 3)
    refusal(TileLargeValues(), lambda x, y, w: jnp.exp(x @ y.T).sum(1), *args)
    report = explain(lambda x, y, w: jnp.exp(x @ y.T) @ w)(*args)
    assert (report.after is report.before) == releases.streams_products_quickly()


def test_an_accelerator_gets_few_blocks_and_only_when_memory_is_short():
    fun = large.cross_entropy(1, 1)[0]

    def args(rows):
        return [jax.ShapeDtypeStruct(*x) for x in [((64, 65536), "f4"), ((rows, 64), "f4"), ((rows,), "i4")]]

    refusal(TileLargeValues(), fun, *args(4096), platform="gpu")
    (loop,) = find(rewritten(TileLargeValues(), fun, *args(131072), platform="gpu"), "scan")
    assert ir.trip_count(loop) <= 64


@pytest.mark.parametrize("kind", [large.cross_entropy, large.attention, large.forces])
def test_a_limit_is_kept_at_a_cost_in_time(kind):
    fun, *args = kind(1024, 512)
    fast = optimize(fun, passes=[TileLargeValues(max_scratch=300_000)], verify=True)
    assert scratch(fast, *args) < 300_000 < scratch(jax.jit(fun), *args)


def test_a_limit_that_cannot_be_kept_names_the_value_in_the_way():
    def fun(x, y):
        return jnp.linalg.qr(x @ y, mode="r").sum()

    report = explain(optimize(fun, passes=[TileLargeValues(max_scratch=1000)]))(X, Y)
    (remark,) = (one for one in report.remarks if "over the limit" in one.message)
    assert "float32[47,64]" in remark.message and remark.source == line_of(fun, "qr")


def test_the_report_shows_the_largest_values():
    fun, *args = large.cross_entropy(8192, 4096)
    report = explain(fun)(*args)
    for form in (str(report), report._repr_html_()):
        assert "largest values in scratch memory" in form and "128.0 MB" in form and "large.py" in form


@pytest.mark.parametrize("options", [{"max_scratch": 0}, {"max_scratch": "8 GB"}, {"min_gain": -1}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"TileLargeValues: {next(iter(options))} must be a number"):
        TileLargeValues(**options)
