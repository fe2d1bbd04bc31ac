"""`optimize(dynamic=...)` as users call it."""

import collections
import gc
import logging
import threading
import warnings

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import sized
from helpers import assert_close, compilations, line_of, mesh, normal, tower
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxpasses import explain, ir, optimize
from jaxpasses.shapes import dynamic, planning, programs

ROWS = {"x": "n, _"}


def centre(x):
    return x - x.mean(0), x.max(initial=-9)


def rows(n):
    return normal(n, n, 3)


def assert_as_jit(fast, fun, *args, **kwargs):
    got, want = fast(*args, **kwargs), jax.jit(fun)(*args, **kwargs)
    assert_close(got, want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert isinstance(a, jax.Array) and ir.same_type(jax.typeof(a), jax.typeof(b))
        assert a.sharding.is_equivalent_to(b.sharding, b.ndim) and a.committed == b.committed


@pytest.mark.parametrize("place", [np.asarray, jax.device_put, lambda x: jax.device_put(x, jax.devices()[1])])
def test_one_compilation_a_bucket(place):
    def fun(x):
        return centre(x), jnp.where(x > 0, 1.0, 0.0), jax.random.split(sized.KEY, x.shape[0])

    fast, calls = optimize(fun, dynamic=ROWS, verify=True), [place(rows(n)) for n in range(20, 45)]
    with compilations() as compiled:
        jax.block_until_ready([fast(x) for x in calls * 2])
    assert len(compiled) == 2
    assert_as_jit(fast, fun, calls[2])


def test_the_edges_of_buckets():
    fast = optimize(centre, dynamic=ROWS, buckets={"n": [4, 8]}, verify=True)
    for n in (0, 1, 3, 4, 5, 7, 8):
        assert_as_jit(fast, centre, rows(n))


def test_gradients_of_a_batch_normalised_loss():
    def loss(w, x, labels):
        logits = jax.nn.relu(jax.nn.standardize(x @ w, axis=0)) @ w + w[0]
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()

    fun = jax.value_and_grad(loss)
    fast = optimize(fun, dynamic={"x": "b, _", "labels": "b"}, buckets=[8], verify=True)
    for n in (1, 5):
        assert_as_jit(fast, fun, rows(3), rows(n), np.arange(n) % 3)


Pair = collections.namedtuple("Pair", "left right")


@pytest.mark.parametrize(
    "spec",
    [
        {"batch": {"pair": Pair("b, n", "b"), "extra": None}},
        {"batch": {"pair": [" ( b ,n ) ", "b,"]}},
        {"batch": {"pair": {"left": ["b", "n"], "right": ("b",)}}},
        {0: {"pair": ("b, n", "b, ...")}},
        [{"pair": ("..., n", None)}],
    ],
    ids=str,
)
def test_specs_as_users_write_them(spec):
    def fun(batch, scale=1.0):
        return batch["pair"].left.mean(1) * batch["pair"].right * scale + batch["extra"]

    fast = optimize(fun, dynamic=spec, buckets=np.array([8]), verify=True)
    batches = [{"pair": Pair(normal(0, 3, n), normal(1, 3)), "extra": 2} for n in (2, 5, 7)]
    with compilations() as compiled:
        fast(batches[0], scale=2.0), fast(batches[1], scale=3.0)
    assert len(compiled) == 1
    assert_as_jit(fast, fun, scale=2.0, batch=batches[2])


def test_static_arguments_methods_and_variadic_arguments():
    class Model:
        @optimize(static_argnames=("self", "power"), dynamic={"xs": "n, _", "y": "n"})
        def apply(self, power, *xs, **named):
            return sum(xs).mean(0) ** power + named["y"].sum()

    model = Model()
    for power in (1, 2):
        assert_close(model.apply(power, rows(5), rows(5), y=np.ones(5, "f")), (2 * rows(5)).mean(0) ** power + 5)
    assert "n = 5 runs as n = 32" in str(explain(model.apply)(1, rows(5), y=np.ones(5, "f")))


def test_float_arithmetic_on_a_size_gives_pythons_values():
    def fun(x):
        n = x.shape[0]
        inside = lax.scan(lambda c, row: (c + jnp.floor(n / 41), None), 0.0, x)[0]
        return jnp.ceil(n / 7).astype(int), (jnp.arange(n) < n / 7).sum(), jnp.floor(0.3 * n), 1 - 0.01 * n, inside

    fast = optimize(fun, dynamic=ROWS, buckets=[128], verify=True)
    for n in (21, 41, 90, 100):
        assert [x.item() for x in fast(rows(n))] == [x.item() for x in jax.jit(fun)(rows(n))]


def test_specs_with_arithmetic():
    def fun(x, y):
        return x.reshape(-1, 4).sum(1) * y[1:]

    assert_as_jit(optimize(fun, dynamic={"x": "4*k", "y": "k + 1"}, verify=True), fun, normal(0, 20), normal(1, 6))


@pytest.mark.parametrize("constraints", [None, "5 <= n <= 40", ["n > 4", "n < 41"]])
def test_comparisons_are_settled_by_constraints_or_by_the_bucket(constraints):
    def fun(x):
        return x + jnp.asarray(sized.TABLE)[: x.shape[0]], lax.top_k(x.T, 5)

    assert_as_jit(optimize(fun, dynamic=ROWS, constraints=constraints, verify=True), fun, rows(9))


def test_an_upper_bound_caps_the_bucket():
    assert "runs as n = 40" in str(explain(optimize(centre, dynamic=ROWS, constraints=["n <= 40"]))(rows(33)))


def test_axes_are_found_once_they_change():
    def fun(w, x, shifted):
        return (x @ w).mean(0) + (x[..., 0] * shifted[:, 1:]).sum()

    fast = optimize(fun, dynamic=True, verify=True)
    calls = [(rows(3), normal(0, b, n, 3), normal(1, b, n + 1)) for b, n in [(2, 5), (2, 6), (2, 9), (3, 7), (4, 8)]]
    with compilations() as compiled:
        jax.block_until_ready([fast(*args) for args in calls * 2])
    assert len(compiled) == 3  # the exact size, then n, then b and n
    assert_as_jit(fast, fun, *calls[-1])


def test_an_elementwise_function_serves_any_rank():
    def fun(x, y):
        return jax.nn.gelu(x) * y - x.mean(), jnp.zeros_like(x)

    fast, shapes = optimize(fun, dynamic="*", buckets=[32], verify=True), [(), (5,), (2, 3), (2, 1, 4), (1, 2, 3, 4)]
    with compilations() as compiled:
        jax.block_until_ready([fast(normal(0, *shape), normal(1, *shape)) for shape in shapes])
    assert len(compiled) == 1
    assert_as_jit(fast, fun, normal(0, 2, 3, 4), normal(1, 2, 3, 4))
    assert_as_jit(fast, fun, jnp.full((2, 3), 1.5), 2.0)


def test_any_rank_falls_back_when_the_axes_matter():
    def fun(x):
        return jax.nn.softmax(x)

    with pytest.warns(UserWarning, match="exact size"):
        assert_as_jit(optimize(fun, dynamic="*"), fun, rows(4))


def by_len(x):
    return x.sum(0) / len(x)


def by_range(x):
    return sum(x[i] for i in range(x.shape[0]))


def by_power(x):
    return x * x.shape[0] ** -0.5


def by_fft(x):
    return jnp.fft.fft(x, axis=0).real


def by_parity(x):
    if x.shape[0] % 2 == 0:
        return jnp.tanh(x)
    return x


def by_one(x):
    if x.shape[0] == 1:
        return jnp.tanh(x)
    return x


@pytest.mark.parametrize(
    "fun, line, words",
    [
        (by_len, "/ len", r"x.shape\[0\] for len"),
        (by_range, "in range", "lax.scan"),
        (by_power, "**", "jnp.sqrt"),
        (by_fft, "fft(x, ", "fft has no exact rule"),
        (by_parity, "tanh", "tanh differs"),
        (by_one, "tanh", "tanh differs"),
    ],
)
def test_the_exact_size_is_compiled_with_one_warning(fun, line, words):
    fast = optimize(fun, dynamic=ROWS)
    with pytest.warns(UserWarning, match=words) as caught:
        for n in (3, 2, 1, 4):
            assert_as_jit(fast, fun, rows(n))
    (warning,) = caught
    assert line_of(fun, line) in str(warning.message) and warning.filename == __file__
    remarks = explain(fast)(rows(1 if fun is by_one else 2)).remarks
    assert any(not r.applied and r.source == line_of(fun, line) for r in remarks)


def test_a_size_in_the_structure_of_the_results():
    def fun(x):
        return {f"{x.shape[0]} rows": x}

    fast = optimize(fun, dynamic=ROWS)
    for n in (1, 2, 3):
        assert_as_jit(fast, fun, rows(n))


def test_errors_in_the_function_are_those_of_jit():
    fast = optimize(lambda x: x @ x, dynamic=ROWS)
    with pytest.raises(TypeError, match=r"contracting dimensions.*\(3,\) and \(5,\)"):
        fast(rows(5))
    with pytest.raises(TypeError, match="abstract array"):
        fast("text")


@pytest.mark.parametrize(
    "options, shapes, message",
    [
        ({"dynamic": {"x": "n"}}, [(5, 3), (5,)], r"x has the shape \(5, 3\), but its spec 'n' has rank 1"),
        ({"dynamic": {"x": "n, 4"}}, [(5, 3), (5,)], "axis 1 of x has size 3, but its spec says '4'"),
        ({"dynamic": {"x": "n, _", "y": "n"}}, [(5, 3), (6,)], "axis 0 of y has size 6.*n = 5 from axis 0 of x"),
        ({"dynamic": {"y": "2*n"}}, [(5, 3), (5,)], r"axis 0 of y has size 5, but its spec says '2\*n'"),
        ({"dynamic": {"y": "n*m"}}, [(5, 3), (5,)], "axis 0 of y.*cannot be found"),
        ({"dynamic": {"y": {"a": "n"}}}, [(5, 3), (5,)], "y is one array"),
        (
            {"dynamic": ROWS, "constraints": ["n <= 4"]},
            [(5, 3), (5,)],
            "'n <= 4' does not hold for n = 5 from axis 0 of x",
        ),
        ({"dynamic": ROWS, "buckets": {"n": (2, 4)}}, [(5, 3), (5,)], "axis 0 of x is past its last bucket, 4"),
        ({"dynamic": {"z": "n"}}, [], "'z', which is not a parameter"),
        ({"dynamic": {"x": "n _"}}, [], "the spec for x must read like"),
        ({"dynamic": {"x": "n // 0, _"}}, [], "'n // 0' is not a size"),
        ({"dynamic": {"x": "-1, _"}}, [], "needs a name"),
        ({"dynamic": {"x": 1.5}}, [], "the spec for x must be a string"),
        ({"dynamic": ROWS, "static_argnums": 0}, [], "x, which is a static argument"),
        ({"dynamic": ROWS, "constraints": ["m <= 4"]}, [], "names the dimension 'm'"),
        ({"dynamic": ROWS, "constraints": ["n"]}, [], "must read like 'n <= 1024'"),
        ({"dynamic": ROWS, "buckets": {"m": [4]}}, [], "names the dimension 'm'"),
        ({"dynamic": ROWS, "buckets": {"n": [0]}}, [], "positive whole numbers"),
        ({"dynamic": 3}, [], "dynamic must be True"),
        ({"buckets": [4]}, [], "need dynamic"),
    ],
)
def test_bad_input_names_its_cause(options, shapes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        optimize(lambda x, y: x, **options)(*map(np.ones, shapes))


def test_buckets_compile_ahead_of_time():
    fast = optimize(lambda x: centre(x), dynamic=ROWS, buckets={"n": [4, 8]})
    assert fast.precompile(jax.ShapeDtypeStruct((2, 3), jnp.float32)) == [{"n": 4}, {"n": 8}]
    with compilations() as compiled:
        fast(rows(3)), fast(jax.device_put(rows(6))), fast(jax.device_put(rows(8)))
    assert not compiled
    assert optimize(centre, dynamic=ROWS, constraints="n >= 5").precompile(rows(33)) == [{"n": 32}, {"n": 128}]


def test_logs_and_explain_give_the_reason_and_the_padding(caplog):
    fast = optimize(centre, dynamic=True)
    with caplog.at_level(logging.INFO, "absl"):
        fast(rows(5)), fast(rows(24))
    reasons = [
        "no axis has changed its size yet",
        "new bucket: n = 24 runs as n = 32, where 25% of the input is padding",
    ]
    assert all(reason in message for reason, message in zip(reasons, caplog.messages, strict=True))
    report = explain(fast)(rows(16))
    assert "n = 16 runs as n = 32, where 50%" in " ".join(str(report).split()) and "24" not in report.remarks[0].message
    assert len(report.remarks) == 1
    assert all(reason in remark.message for reason, remark in zip(reasons, report.compilations, strict=True))
    assert report.before.in_avals[0].shape == (16, 3) and report.after.in_avals[1].shape == (32, 3)


def test_the_other_passes_still_apply():
    def fun(flag, x):
        return jnp.where(flag, tower(x), x).mean(0)

    fast = optimize(fun, dynamic=ROWS, verify=True)
    applied = {remark.pass_name for remark in explain(fast)(True, normal(0, 50, 128)).remarks if remark.applied}
    assert applied == {"EraseShapes", "FunctionalizeConds"}
    assert_as_jit(fast, fun, True, normal(0, 50, 128))


@pytest.mark.parametrize("wrap", [lambda fun: fun, jax.grad])
def test_no_pass_spends_code_on_the_padding(wrap):
    def fun(w, x):
        return jnp.tanh(jax.nn.softmax(jnp.tanh(x @ w) @ x.T) @ x @ w @ w @ w).mean()

    shapes = (jax.ShapeDtypeStruct((n, 512), np.float32) for n in (512, 200))
    report = explain(optimize(wrap(fun), dynamic=ROWS))(*shapes)
    assert {remark.pass_name for remark in report.remarks if remark.applied} == {"EraseShapes"}


def test_callbacks_and_prints_see_the_true_arrays_once(capsys):
    seen = []

    def fun(x):
        jax.debug.print("{x}", x=jnp.arange(x.shape[0]), ordered=True)
        jax.debug.callback(lambda a: seen.append(a.shape), x, ordered=True)
        return io_callback(lambda a: seen.append(a.shape) or a, x, x, ordered=True).sum()

    fast = optimize(fun, dynamic=ROWS, verify=True)
    assert_close([fast(rows(n)) for n in (2, 3)], [rows(n).sum() for n in (2, 3)])
    jax.effects_barrier()
    assert seen == [(2, 3), (2, 3), (3, 3), (3, 3)] and capsys.readouterr().out == "[0 1]\n[0 1 2]\n"


def test_refs_of_static_shape():
    total, closed_over = jax.new_ref(jnp.zeros(3)), jax.new_ref(jnp.zeros((), int))

    @optimize(dynamic=ROWS, verify=True)
    def add(total, x):
        total[...] += x.sum(0)
        closed_over[...] += x.shape[0]

    add(total, rows(5)), add(total, rows(6))
    assert_close(total[...], rows(5).sum(0) + rows(6).sum(0))
    assert closed_over[...] == 11


@pytest.mark.parametrize("n", [5, 32])
def test_donation(n):
    fast = optimize(lambda x, y: x + y.sum(), dynamic="n, _", donate_argnames="x")
    x, y = jnp.array(rows(n)), jnp.array(rows(n))
    assert_close(fast(fast(x, y), y), rows(n) + 2 * rows(n).sum())
    assert x.is_deleted() and not y.is_deleted()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("i"), P(None, "i")], ids=str)
def test_sharded_inputs(kind, spec):
    def fun(x):
        return x - x.mean(0), x.max()

    devices = mesh(kind, (3,))
    fast, calls = optimize(fun, dynamic=ROWS), [jax.device_put(rows(n), NamedSharding(devices, spec)) for n in (9, 12)]
    with compilations() as compiled:
        jax.block_until_ready([fast(x) for x in calls])
    assert len(compiled) == 1
    assert_as_jit(fast, fun, calls[0])


def test_shardings_as_options():
    spread = NamedSharding(mesh(), P("i"))
    options = {
        "in_shardings": (NamedSharding(mesh(), P()), None),
        "out_shardings": {"y": spread, "total": None},
        "static_argnums": 1,
    }

    def fun(w, power, x):
        return {"y": x[1:] ** power @ w, "total": x.sum()}

    got = optimize(fun, dynamic=ROWS, verify=True, **options)(rows(3), 2, rows(9))
    assert_close(got, fun(rows(3), 2, rows(9)))
    assert got["y"].sharding.is_equivalent_to(spread, 2)


def test_under_transformations_it_is_the_static_function():
    fast, x = optimize(lambda x: centre(x)[0].var(), dynamic=ROWS), rows(5)
    plain = fast.__wrapped__
    assert_close(jax.jit(jax.grad(fast))(x), jax.jit(jax.grad(plain))(x))
    assert_close(jax.vmap(fast)(x[None]), plain(x)[None])
    assert_close(jax.jit(lambda: fast(x))(), plain(x))
    assert_as_jit(optimize(lambda x: fast(x), dynamic=ROWS, strict=True, verify=True), plain, x)
    assert fast.eval_shape(x).shape == () and "5x3" in fast.lower(x).as_text()


def test_settings_that_change_the_trace_are_respected():
    fast = optimize(lambda x: x + jnp.ones(x.shape), dynamic=ROWS, verify=True)
    assert fast(rows(5)).dtype == jnp.float32
    with jax.enable_x64():
        assert fast(rows(5)).dtype == fast(rows(6)).dtype == fast(rows(33)).dtype == jnp.float64
    with jax.debug_nans():
        assert_close(optimize(lambda x: x / x, dynamic=ROWS)(rows(5)), np.ones((5, 3), "f"))


def test_calls_from_several_threads():
    fast, results = optimize(centre, dynamic=True, buckets=[32]), {}
    threads = [threading.Thread(target=lambda n=n: results.update({n: fast(rows(n))[0]})) for n in range(2, 10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, {n: rows(n) - rows(n).mean(0) for n in range(2, 10)})


def test_memory_stays_bounded(monkeypatch):
    monkeypatch.setattr(dynamic, "_MOST_PLANS", 50)
    monkeypatch.setattr(planning, "_MOST_KEPT_TRACES", 50)
    fast = optimize(lambda x: x - x.mean(), dynamic="n", buckets=[4096])

    def objects_after(sizes):
        for n in sizes:
            assert not np.asarray(fast(np.ones(n, "f"))).any()
        gc.collect()
        return sum(isinstance(item, (ir.Eqn, programs.CallPlan)) for item in gc.get_objects())

    assert objects_after(range(1, 100)) >= objects_after(range(100, 400))


def test_a_python_test_is_still_caught_after_many_sizes(monkeypatch):
    monkeypatch.setattr(planning, "_MOST_KEPT_TRACES", 0)
    fast = optimize(by_parity, dynamic=ROWS)
    assert_as_jit(fast, by_parity, rows(5))
    with pytest.warns(UserWarning, match="tanh differs"):
        assert_as_jit(fast, by_parity, rows(6))


def test_pickling_and_disabling(monkeypatch):
    copy = cloudpickle.loads(cloudpickle.dumps(optimize(centre, dynamic=ROWS)))
    assert_as_jit(copy, centre, rows(5))
    monkeypatch.setenv("JAXPASSES_DISABLE", "1")
    with warnings.catch_warnings(action="error"):
        plain = optimize(by_len, dynamic=ROWS)
        assert plain.precompile(rows(5)) == [] and plain(rows(5)).shape == (3,)
