import jax.numpy as jnp
import pytest
from helpers import assert_agree, count, find, names, normal, refusal, rewritten
from jax import lax

from jaxpasses import ir
from jaxpasses.passes import FoldTransposes

FOLD = FoldTransposes()
ROW, MATRIX = normal(0, 1, 96), normal(1, 128, 96)

SPELLINGS = {
    "right": lambda x, w: x @ w.T,
    "left": lambda x, w: w.reshape(96, 128).T @ x[0],
    "free_axes_swapped": lambda x, w: jnp.tensordot(x, w.reshape(8, 16, 96).transpose(2, 1, 0), 1),
    "batched": lambda x, w: jnp.einsum("bi,bij->bj", x.reshape(2, 48), w.reshape(128, 2, 48).transpose(1, 2, 0)),
    "in_a_loop": lambda x, w: lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x @ w.T)[:, :96], x),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_matrix_is_read_as_stored(name):
    after = rewritten(FOLD, SPELLINGS[name], ROW, MATRIX)
    assert all(ir.size(eqn.outvars[0]) < MATRIX.size for eqn in find(after, "transpose"))
    assert_agree(FOLD, SPELLINGS[name], (ROW, MATRIX))


def test_a_cast_between_is_kept():
    def fun(x, w):
        return x @ w.astype(jnp.bfloat16).T.astype(x.dtype)

    assert count(rewritten(FoldTransposes(max_rows=1), fun, ROW, MATRIX), "transpose") == 0
    assert_agree(FoldTransposes(max_rows=1), fun, (ROW, MATRIX))


def test_keeps_the_precision_and_result_type():
    def fun(x, w):
        return jnp.matmul(x, w.T, precision="highest", preferred_element_type=jnp.float32)

    after = rewritten(FoldTransposes(max_rows=1), fun, ROW.astype(jnp.bfloat16), MATRIX.astype(jnp.bfloat16))
    (dot,) = find(after, "dot_general")
    assert dot.params["precision"][0] == lax.Precision.HIGHEST and ir.dtype(dot.outvars[0]) == jnp.float32


def test_leaves_what_xla_folds_itself_unless_asked():
    refusal(FOLD, SPELLINGS["right"], MATRIX, MATRIX)
    refusal(FOLD, SPELLINGS["right"], ROW, MATRIX, platform="gpu")
    refusal(FOLD, lambda x, w: x @ (w.T + w[:, 0]), ROW, MATRIX)
    assert count(rewritten(FoldTransposes(max_rows=128), SPELLINGS["right"], MATRIX, MATRIX), "transpose") == 0


@pytest.mark.parametrize(
    ("spec", "swaps"),
    [("bhd,bshd->bhs", True), ("bshd,bhs->bhd", True), ("bshd,bhd->bhs", False), ("bhd,bhsd->bhs", False)],
)
def test_a_large_operand_that_xla_transposes_is_copied_by_rows(spec, swaps):
    (left, right), result = spec.partition("->")[0].split(","), spec[-3:]
    args = [normal(2, *({"b": 2, "s": 64, "h": 4, "d": 32}[axis] for axis in side)) for side in (left, right)]
    summed = next(axis for axis in left if axis not in result)
    numbers = [[[side.index(axis) for axis in axes] for side in (left, right)] for axes in (summed, "bh")]

    def fun(x, y):
        return lax.dot_general(x, y, numbers)

    if swaps:
        (dot,) = find(rewritten(FOLD, fun, *args), "dot_general")
        assert ir.shape(dot.invars[0]) == args[1].shape
        assert_agree(FOLD, fun, args)
    else:
        refusal(FOLD, fun, *args)


def descent(use):
    def fun(x, y):
        def step(_, w):
            return lax.cond(w[0] < 9, lambda: w - 1e-5 * (x @ w - y) @ x + use(x), lambda: w)

        return lax.fori_loop(0, 20, step, jnp.zeros(3))

    return fun


def test_a_tall_matrix_is_stored_by_its_columns_before_a_loop():
    args = normal(0, 20_000, 3), normal(1, 20_000)
    after = rewritten(FoldTransposes(), descent(lambda x: 0), *args)
    assert all((3, 20_000) in map(ir.shape, dot.invars) for dot in find(after, "dot_general"))
    assert count(after, "transpose") == names(after).count("transpose") == 1
    assert_agree(FoldTransposes(), descent(lambda x: 0), args)


@pytest.mark.parametrize(("rows", "use"), [(20_000, lambda x: x[5]), (100, lambda x: 0)], ids=["other reader", "short"])
def test_another_matrix_keeps_its_order(rows, use):
    refusal(FoldTransposes(), descent(use), normal(0, rows, 3), normal(1, rows))
