import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import call, count, find, normal, refusal, run_pass
from jax import lax

from jaxpasses import optimize
from jaxpasses.passes import ComputeParts

PARTS = ComputeParts(min_gain=0)
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan, 1e-45, -1e-45, 1.0, -1.0]
# Rows of ties among special values, of mostly zeros or NaNs, and of plain numbers.
KEYS = np.float32(
    [
        np.random.default_rng(0).choice(SPECIAL, 64),
        np.random.default_rng(1).choice([0.0, -0.0, 1e-45], 64),
        np.random.default_rng(2).choice([np.nan, -np.nan, 3], 64, p=[0.48, 0.48, 0.04]),
        normal(0, 64).round(),
        normal(1, 64),
    ]
)

SPELLINGS = {
    "lowest": lambda x: jnp.sort(x)[:, :9],
    "highest": lambda x: jnp.sort(x)[:, -9:],
    "one": lambda x: jnp.sort(x)[:, -5],
    "descending": lambda x: jnp.sort(x, descending=True)[:, :9],
    "reversed": lambda x: jnp.argsort(x)[:, ::-1][:, :9],
    "argsort": lambda x: jnp.argsort(x)[:, 1:9:2],
    "argsort_descending": lambda x: jnp.argsort(x, descending=True)[:, :9],
    "first_axis": lambda x: jnp.argsort(x.T, 0)[-9:],
    "one_row": lambda x: jnp.argsort(x)[1, :9],
    "key_value": lambda x: [y[:, :9] for y in lax.sort_key_val(x, x[::-1])],
    "run_time": lambda x: jnp.sort(x)[:, jnp.clip(x[4].argmax(), 0, 7)],
    "quantile": lambda x: jnp.quantile(x, 0.95, 1, method="higher"),
    "quantiles": lambda x: jnp.quantile(x, jnp.array([0.02, 0.1]), 1, method="lower"),
    "vmapped": jax.vmap(lambda row: jnp.argsort(row)[:3]),
}


def check(fun, keys):
    before, after, _ = run_pass(PARTS, fun, keys)
    assert count(after, "sort") == 0 and count(after, "top_k") == 1
    for got, want in zip(call(after, keys), call(before, keys), strict=True):
        assert got.dtype == want.dtype and np.asarray(got).tobytes() == np.asarray(want).tobytes()


@pytest.mark.parametrize("name", SPELLINGS)
def test_bit_for_bit(name):
    check(SPELLINGS[name], KEYS)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8", "uint16", "int32", "uint32", "bool"])
@pytest.mark.parametrize("end", [slice(9), slice(-9, None)])
def test_other_types(dtype, end):
    if "float" in dtype:
        keys = jnp.asarray(KEYS).astype(dtype)
    else:
        edges = [0, 1, -1, 2**31 - 1, -(2**31), 0x7F800001, 0x7FC00000, -0x7F800001, 2**24, 2**24 + 1]
        keys = np.stack([np.random.default_rng(n).choice(edges[n : n + 6], 64) for n in range(5)]).astype(dtype)
    check(lambda x: [y[:, end] for y in lax.sort_key_val(x, lax.broadcasted_iota(jnp.int32, x.shape, 1))], keys)


def test_a_partition_keeps_only_the_end_that_is_read():
    check(lambda x: jnp.partition(x, 5)[:, :6], KEYS)
    _, after, _ = run_pass(PARTS, lambda x: jnp.argpartition(x, 5)[:, :6], KEYS)
    assert [eqn.params["k"] for eqn in find(after, "top_k")] == [6]


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: jnp.sort(x)[:, -5],
        lambda x: jnp.argsort(x)[:, 2:9],
        lambda x: lax.top_k(x, 50)[0][:, -1],
        lambda x: (lax.top_k(x, 50)[0], lax.top_k(x, 50)[1][0]),
    ],
)
def test_xla_sorts_nothing(fun):
    assert " sort(" not in optimize(fun).lower(jax.ShapeDtypeStruct((4, 5000), np.float32)).compile().as_text()


def test_refusals():
    keys = jax.ShapeDtypeStruct((64, 5000), np.float32)
    assert "not near one end" in refusal(PARTS, lambda x: jnp.sort(x)[:, 2500], keys)
    assert "several keys" in refusal(PARTS, lambda x: lax.sort([x, -x], num_keys=2)[1][:, :5], keys)
    assert "not stable" in refusal(PARTS, lambda x: jnp.argsort(x, stable=False)[:, :5], keys)
    assert "complex64" in refusal(PARTS, lambda x: jnp.sort(x)[:, :5], keys.update(dtype=np.complex64))
    refusal(PARTS, lambda x: ((y := jnp.sort(x))[:, 0], y), keys)
