"""Random programs of nested control flow, as data that Hypothesis can shrink.

A program is a list of statements over three float vectors. Predicates read only integers and one float
argument, so that rounding never decides a branch.
"""

import dataclasses
import operator

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax
from jax.experimental import io_callback

WIDTH = 4
WEIGHT = np.linspace(-0.5, 0.5, WIDTH * WIDTH, dtype=np.float32).reshape(WIDTH, WIDTH)

OPERATIONS = {
    "add": lambda a, b: (a + b) / 2,
    "mul": lambda a, b: jnp.tanh(a * b),
    "sin": lambda a, b: jnp.sin(a),
    "dot": lambda a, b: jnp.tanh(a @ WEIGHT + b),
    "relu": lambda a, b: jax.nn.relu(a) - 0.25,
    "centre": lambda a, b: a - b.mean(),
    "zeros": lambda a, b: jnp.zeros_like(a),
    "put": lambda a, b: a.at[jnp.array([1, 7])].set(b[:2]),
    "bump": lambda a, b: a.at[jnp.array([2, 2])].add(b[:2] / 4),
    "paste": lambda a, b: lax.dynamic_update_slice(a, b[:1], [3]),
    "sort": lambda a, b: jnp.sort(a) / 2 + jnp.cumsum(b) / 8,
    "same": lambda a, b: a,
}
COMPARISONS = ["lt", "le", "eq", "ne", "ge", "gt"]

registers = st.integers(0, 2)
comparisons = st.tuples(st.sampled_from(COMPARISONS), st.sampled_from("nnmf"), st.sampled_from([0, 1, 2, "m"]))
compound = st.recursive(
    comparisons,
    lambda inner: (
        st.tuples(st.sampled_from(["not", "float", "flip"]), inner)
        | st.tuples(st.sampled_from(["and_", "or_", "xor"]), inner, inner)
    ),
    max_leaves=3,
)
# Passes act where predicates repeat, so most come from a short list.
common = st.sampled_from([("gt", "n", 1), ("le", "n", 1), ("gt", "n", 0), ("not", ("gt", "n", 1))])
predicates = st.one_of(common, common, compound)
arithmetic = st.tuples(st.sampled_from(list(OPERATIONS)), registers, registers, registers)
effects = st.tuples(st.sampled_from(["read", "read", "write", "accumulate", "log"]), registers, st.integers(0, 1))


def blocks(leaves, depth):
    if not depth:
        return st.lists(leaves, min_size=1, max_size=3)
    block = blocks(leaves, depth - 1)
    statement = st.one_of(
        leaves,
        st.tuples(st.sampled_from(["cond", "where", "gate"]), predicates, block, block),
        st.tuples(st.sampled_from(["cond", "where"]), predicates, block, st.just([])),
        st.tuples(st.sampled_from(["switch", "select_n", "select"]), st.sampled_from("nm"), block, block),
        st.tuples(st.sampled_from(["scan", "while", "jit", "checkpoint"]), block),
    )
    return st.lists(statement, min_size=1, max_size=1 + depth)


pure_programs = blocks(arithmetic, 2)
guarded_effects = st.tuples(st.just("cond"), common, blocks(effects, 0), st.just([]))
effectful_programs = blocks(arithmetic | effects, 2) | st.lists(
    st.one_of(effects, effects, arithmetic, guarded_effects), min_size=6, max_size=14
)


@dataclasses.dataclass(frozen=True)
class Machine:
    """Runs statements. `scalars` holds n, m and f."""

    scalars: dict
    refs: tuple = ()
    log: list | None = None
    differentiable: bool = False

    def test(self, predicate):
        match predicate:
            case "not", inner:
                return ~self.test(inner)
            case "float", inner:
                return self.test(inner).astype(jnp.float32) > 0.5
            case "flip", inner:
                return 1 - self.test(inner).astype(jnp.int32) == 1
            case name, left, right if name in COMPARISONS:
                return getattr(operator, name)(self.scalars[left], self.scalars.get(right, right))
            case name, left, right:
                return getattr(operator, name)(self.test(left), self.test(right))

    def run(self, block, values):
        for statement in block:
            values = self.step(statement, list(values))
        return list(values)

    def step(self, statement, values):
        def later(block):
            return lambda: self.run(block, values)

        def combine(choose, *blocks):
            results = zip(*(self.run(block, values) for block in blocks))
            return [arms[0] if all(arm is arms[0] for arm in arms) else choose(*arms) for arms in results]

        match statement:
            case "cond", predicate, yes, no:
                return lax.cond(self.test(predicate), later(yes), later(no))
            case "where", predicate, yes, no:
                return combine(lambda a, b: jnp.where(self.test(predicate), a, b), yes, no)
            case "gate", predicate, yes, no:
                return combine(lambda a, b: self.test(predicate) * a + (1 - self.test(predicate)) * b, yes, no)
            case "switch", name, a, b:
                return lax.switch(self.scalars[name], [later(a), later([]), later(b)])
            case "select_n", name, a, b:
                return combine(lambda *arms: lax.select_n(jnp.clip(self.scalars[name], 0, 2), *arms), a, [], b)
            case "select", name, a, b:
                conditions = [self.scalars[name] > 1, self.scalars["f"] > 0]
                return combine(lambda x, y, default: jnp.select(conditions, [x, y], default), a, b, [])
            case "while", block if not self.differentiable:
                carry = lax.while_loop(
                    lambda c: c[0] < self.scalars["n"],
                    lambda c: (c[0] + 1, self.with_m(c[0]).run(block, c[1])),
                    (0, values),
                )
                return carry[1]
            case "scan" | "while", block:
                return lax.scan(lambda c, i: (self.with_m(i).run(block, c), None), values, jnp.arange(3))[0]
            case "checkpoint", block if not self.refs:
                return jax.checkpoint(later(block))()
            case "jit" | "checkpoint", block:
                return jax.jit(later(block))()
            case "read", register, ref:
                values[register] = self.refs[ref][...]
            case "write", register, ref:
                self.refs[ref][...] = jnp.cos(values[register])
            case "accumulate", register, ref:
                jax.ref.addupdate(self.refs[ref], ..., values[register])
            case "log", register, tag:
                io_callback(lambda x: self.log.append((tag, np.array(x))), None, values[register], ordered=True)
            case name, target, a, b:
                values[target] = OPERATIONS[name](values[a], values[b])
        return values

    def with_m(self, m):
        return dataclasses.replace(self, scalars={**self.scalars, "m": m})


def as_function(program, *, log=None, differentiable=False):
    """A function of n, m, f and a 3 x WIDTH array. With `log`, it has refs and appends to that list."""

    def fun(n, m, f, x):
        refs = () if log is None else (jax.new_ref(x[0] * 3), jax.new_ref(x[1] - 2))
        values = Machine({"n": n, "m": m, "f": f}, refs, log, differentiable).run(program, list(x))
        return jnp.stack([*values, *(ref[...] for ref in refs)])

    return fun


_RNG = np.random.default_rng(0)
INPUTS = [
    (np.int32(n), np.int32(m), np.float32(f), _RNG.normal(size=(3, WIDTH)).astype(np.float32))
    for n, m, f in [(-1, 0, 0.5), (0, 2, np.nan), (1, 1, -1), (2, -1, 2), (3, 2, np.nan), (2, 2, 0), (1, 3, 1)]
]
