import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_close, normal, refusal
from jax import lax

from jaxpasses import optimize
from jaxpasses.passes import DEFAULT, FuseSmallLoops, WriteInPlace

TABLE, ROWS = normal(0, 2048, 16), normal(1, 12, 16)
# Repeated, negative and out of range.
PLACES = np.int32([5, 5, 0, 2047, -1, 7, 9999, 6, 7, 3, -9999, 4])


def evict(table, total, i, row):
    return table.at[i].set(row), total + row - table[i]


def read_another_row(table, total, i, row):
    return lax.dynamic_update_index_in_dim(table, row, i, 0), total * table[3] / 9


def swap(table, total, i, row):
    return table.at[i].set(table[i + 1]).at[i + 1].set(table[i]), total


def small_writes(table, total, i, row):
    arms = [lambda: (table.at[i].set(row), total), lambda: (table.at[i].add(row), -total), lambda: (table, total + 1)]
    return lax.switch(i % 3, arms)


def writes_after_work(table, total, i, row):
    def twice():
        return table.at[i].set(jnp.sort(row)).at[0].multiply(row), total

    return lax.cond(i % 2 == 0, twice, lambda: (table.at[i, 2].max(row @ total), jnp.cumsum(row)))


def passed_by_the_true_branch(table, total, i, row):
    return lax.cond(row[0] > 0, lambda: table, lambda: table.at[i].set(row)), total


@pytest.mark.parametrize(
    "step", [evict, read_another_row, swap, small_writes, writes_after_work, passed_by_the_true_branch]
)
def test_no_trip_copies_the_table(step):
    def fun(table, places, rows):
        return lax.scan(lambda state, x: (step(*state, *x), None), (table, rows[0]), (places, rows))[0]

    # The call that makes one kernel of a loop copies the table once, outside the entry.
    fast = optimize(fun, passes=[one for one in DEFAULT if not isinstance(one, FuseSmallLoops)], verify=True)
    loop = fast.lower(TABLE, PLACES, ROWS).compile().as_text().partition("ENTRY")[0]
    assert not re.search(r"f32\[2048,16\]\S* copy\(", loop)
    assert_close(fast(TABLE, PLACES, ROWS), jax.jit(fun)(TABLE, PLACES, ROWS))


def test_what_is_in_place_already_is_left_alone():
    def looped(step):
        return lambda table: lax.fori_loop(0, 9, step, table)

    one = WriteInPlace(min_gain=0)
    refusal(one, looped(lambda i, table: table.at[i].set(table[i] * 2)), TABLE)
    refusal(one, looped(lambda i, table: lax.cond(i > 3, lambda: table.at[i].set(0), lambda: table)), TABLE)
    refusal(one, lambda table, i: swap(table, 0, i, None), TABLE, 3)
