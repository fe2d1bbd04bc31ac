"""Random programs of nested control flow, as data that Hypothesis can shrink.

A program is a list of statements over three float vectors and a payload of any dtype. Predicates read only
integers and one float argument, and the payload only moves, so that rounding never decides a result.
"""

import dataclasses
import functools
import operator

import attending
import decoders
import jax
import jax.numpy as jnp
import loops
import masked
import numpy as np
import parts
from hypothesis import strategies as st
from jax import lax
from jax.experimental import io_callback

WIDTH = 4
WEIGHT = np.linspace(-0.5, 0.5, WIDTH * WIDTH, dtype=np.float32).reshape(WIDTH, WIDTH)
LARGE = np.cos(np.arange(128 * 128, dtype=np.float32)).reshape(128, 128) / 128


def _dear(a, b):
    """Large enough for the default cost model to want to skip it, and read whole."""
    rows = jnp.tanh(jnp.tanh(jnp.outer(jnp.tile(a, 16), jnp.tile(b, 32)) @ LARGE) @ LARGE)
    return rows.reshape(WIDTH, -1).mean(1)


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
    "transposed": lambda a, b: jnp.tanh(a[None] @ (b[:, None] + WEIGHT).T)[0],
    "dear": _dear,
    "solve": lambda a, b: jnp.linalg.solve(WEIGHT + jnp.diag(3 + jnp.tanh(b)), a),
}
PAYLOAD_DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 float16 bfloat16 float8_e4m3fn complex64 key".split()
WIDE_DTYPES = "int64 uint64 float64 complex128".split()
MOVES = {
    "roll": lambda p: jnp.roll(p, 1),
    "copy_one": lambda p: p.at[0].set(p[3]),
    "copy_two": lambda p: lax.dynamic_update_slice(p, p[:2], [1]),
    "change": lambda p: jax.random.split(p[1], WIDTH) if is_key(p) else ~p if p.dtype.kind in "biu" else -p,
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
operations = st.tuples(st.sampled_from(list(OPERATIONS)), registers, registers, registers)
arithmetic = st.one_of(*[operations] * 5, st.tuples(st.just("move"), st.sampled_from(list(MOVES))))
kinds_of_effect = st.sampled_from(["read", "read", "write", "accumulate", "log", "pure_callback"])
effects = st.tuples(kinds_of_effect, registers, st.integers(0, 1))
decoding = st.tuples(
    st.just("decode"),
    st.sampled_from(list(decoders.WRITES)),
    st.sampled_from(list(decoders.READS)),
    st.sampled_from(["prefix", "sliding", "ring", "blind"]),
    st.sampled_from(["unrolled", "scanned"]),
    st.sampled_from([1, 2]),
)


dear = st.tuples(st.just("dear"), registers, registers, registers)


def is_key(value):
    return jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def blocks(leaves, depth):
    if not depth:
        return st.lists(leaves, min_size=1, max_size=3)
    block = blocks(leaves, depth - 1)
    statement = st.one_of(
        leaves,
        st.tuples(st.sampled_from(["cond", "where", "gate"]), predicates, block, block),
        st.tuples(st.sampled_from(["cond", "where"]), predicates, block, st.just([])),
        st.tuples(
            st.sampled_from(["switch", "select_n", "unsigned_select_n", "select"]), st.sampled_from("nm"), block, block
        ),
        st.tuples(st.sampled_from(["scan", "while", "jit", "checkpoint", "vmap", "grad", "restack"]), block),
    )
    return st.lists(statement, min_size=1, max_size=1 + depth)


pure_programs = blocks(arithmetic, 2)
shallow_programs = blocks(arithmetic, 1)
dear_choices = st.tuples(
    st.sampled_from(["where", "gate"]), predicates, st.lists(dear, min_size=1, max_size=2), st.just([])
)
dear_programs = st.builds(operator.add, blocks(dear | arithmetic, 1), st.lists(dear_choices, min_size=1, max_size=1))
decoding_programs = st.builds(
    lambda before, decode, guard: [*before, ("where", guard, [decode], []) if guard else decode],
    blocks(arithmetic, 0),
    decoding,
    st.one_of(st.none(), st.none(), common),
)
partial_programs = st.builds(
    lambda before, read, wrap: [*before, (wrap, [read]) if wrap else read],
    st.lists(arithmetic, max_size=1),
    parts.statements,
    st.sampled_from([None] * 4 + ["scan", "vmap", "grad", "grad"]),
)
masked_programs = st.builds(
    lambda statement, wraps: [functools.reduce(lambda inner, wrap: (wrap, [inner]), wraps, statement)],
    masked.statements,
    st.sampled_from([[], [], ["grad"], ["grad"], ["grad", "grad"], ["grad", "scan"], ["vmap"]]),
)
attending_programs = st.builds(
    lambda statement, has_gradient: [("grad", [statement]) if has_gradient and statement[0] == "padded" else statement],
    attending.statements,
    st.booleans(),
)
guarded_effects = st.tuples(st.just("cond"), common, blocks(effects, 0), st.just([]))
effectful_programs = blocks(arithmetic | effects, 2) | st.lists(
    st.one_of(effects, effects, arithmetic, guarded_effects), min_size=6, max_size=14
)
ENDINGS = "freeze", "mask", "schedule", "settle"
LOOPS = *ENDINGS, "uneven", "layers", "ring"


def looping_programs(kinds):
    return st.builds(
        lambda loop, guard: [("cond", guard, [loop], []) if guard else loop],
        st.tuples(st.sampled_from(kinds), blocks(arithmetic, 0)),
        st.one_of(st.none(), st.none(), common),
    )


class Log(list):
    """What the ordered callbacks saw, and how often the pure ones ran."""

    pure_calls = 0

    def record(self, tag, x):
        self.append((tag, np.array(x)))

    def reverse(self, x):
        self.pure_calls += 1
        return np.array(x)[::-1]


@dataclasses.dataclass(frozen=True, eq=False)
class Machine:
    """Runs statements. `scalars` holds n, m and f."""

    scalars: dict
    refs: tuple = ()
    log: Log | None = None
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
                return getattr(operator, name)(jnp.asarray(self.scalars[left]), self.scalars.get(right, right))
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
                return combine(functools.partial(gate, self.test(predicate)), yes, no)
            case "switch", name, a, b:
                return lax.switch(self.scalars[name], [later(a), later([]), later(b)])
            case "select_n", name, a, b:
                return combine(lambda *arms: lax.select_n(jnp.clip(self.scalars[name], 0, 2), *arms), a, [], b)
            case "unsigned_select_n", name, a, b:
                which = lax.convert_element_type(self.scalars[name], jnp.uint32)  # -1 is far out of range
                if self.differentiable:  # Out of range, JAX's derivative picks no case.
                    which = jnp.minimum(which, 2)
                return combine(lambda *arms: lax.select_n(which, *arms), a, [], b)
            case "select", name, a, b:
                conditions = [self.scalars[name] > 1, self.scalars["f"] > 0]
                return combine(functools.partial(first_true, conditions), a, b, [])
            case "while", block if not self.differentiable:
                carry = lax.while_loop(
                    lambda c: c[0] < self.scalars["n"],
                    lambda c: (c[0] + 1, self.with_m(c[0]).run(block, c[1])),
                    (0, values),
                )
                return carry[1]
            case "scan" | "while", block:
                return lax.scan(lambda c, i: (self.with_m(i).run(block, c), None), values, jnp.arange(3))[0]
            case kind, block if kind in LOOPS:
                return getattr(loops, kind)(self, block, values)
            case "checkpoint", block if not self.refs:
                return jax.checkpoint(later(block))()
            case "jit" | "checkpoint", block:
                return jax.jit(later(block))()
            case "vmap", block:
                lanes = jax.vmap(lambda m: self.without_effects().with_m(m).run(block, values))(jnp.arange(3))
                return [*(lane.mean(0) for lane in lanes[:3]), lanes[3][1]]
            case "grad", block:
                inner = dataclasses.replace(self.without_effects(), differentiable=True)
                slopes = jax.grad(lambda x: jnp.sin(sum(inner.run(block, [*x, values[3]])[:3])).sum())(values[:3])
                return [*map(jnp.tanh, slopes), values[3]]
            case "restack", block:

                def step(i, carry):
                    *floats, payload = self.with_m(i).run(block, [*(carry[0][k] for k in range(3)), carry[1]])
                    return jnp.stack(floats), payload

                stack, payload = lax.fori_loop(0, 2, step, (jnp.stack(values[:3]), values[3]))
                return [*stack, payload]
            case "decode", *options:
                values[0] = decode(jnp.stack(values[:3]), *options)
            case "parts", work, readers:
                values[0] = parts.run(values[0], self.scalars["m"], work, readers)
            case "masked" | "experts" | "one_hot" as kind, *options:
                values[0] = masked.run(values[0], self.scalars["m"], kind, *options)
            case "padded" | "sampled" as kind, *options:
                values[0] = attending.run(values[0], self.scalars["m"], kind, *options)
            case "move", name:
                values[3] = MOVES[name](values[3])
            case (("read" | "write" | "accumulate" | "log" | "pure_callback"), _, _) if not self.refs:
                pass
            case "pure_callback", register, _:
                values[register] = jax.pure_callback(self.log.reverse, values[register], values[register])
            case "read", register, ref:
                values[register] = self.refs[ref][...]
            case "write", register, ref:
                self.refs[ref][...] = jnp.cos(values[register])
            case "accumulate", register, ref:
                jax.ref.addupdate(self.refs[ref], ..., values[register])
            case "log", register, tag:
                io_callback(functools.partial(self.log.record, tag), None, values[register], ordered=True)
            case name, target, a, b:
                values[target] = OPERATIONS[name](values[a], values[b])
        return values

    def with_m(self, m):
        return dataclasses.replace(self, scalars={**self.scalars, "m": m})

    def without_effects(self):
        return dataclasses.replace(self, refs=(), log=None)


def gate(flag, a, b):
    if is_key(a) or a.dtype.kind not in "fi":
        return jnp.where(flag, a, b)
    return flag.astype(a.dtype) * a + (1 - flag).astype(a.dtype) * b


def first_true(conditions, x, y, default):
    if is_key(x) or x.dtype.itemsize < 2:
        return jnp.where(conditions[0], x, jnp.where(conditions[1], y, default))
    return jnp.select(conditions, [x, y], default)


def decode(x, write, read, mask, layers, batch):
    """Six tokens through two layers, whose caches are stacked."""
    tokens = jnp.tanh(decoders.TOKENS[:6, :batch] + jnp.resize(x, decoders.DIM))

    def step(stacks, x, i):
        slot, at = (i * 37 % decoders.LENGTH if mask == "ring" else i), jnp.arange(decoders.LENGTH)
        visible = {"sliding": (at <= i) & (at > i - 3), "blind": at < i % 3}.get(mask, at <= slot)

        def layer(x, pair):
            pair = [decoders.WRITES[write](cache, x, slot) for cache in pair]
            return jnp.tanh(x + decoders.READS[read](x, *pair, visible)), pair

        if layers == "scanned":
            return lax.scan(layer, x, stacks)[::-1]
        x, first = layer(x, [stack[0] for stack in stacks])
        x, second = layer(x, [stack[1] for stack in stacks])
        return [jnp.stack(both) for both in zip(first, second)], x

    results = decoders.generate(tokens, step, [jnp.zeros((2, batch, *decoders.CACHE[1:]), x.dtype)] * 2)
    return jnp.cos(jax.tree.leaves(results)[-1]).reshape(-1, WIDTH).mean(0)


def new_refs(x):
    return jax.new_ref(x[0] * 3), jax.new_ref(x[1] - 2)


def as_function(program, *, log=None, refs=None, differentiable=False):
    """A function of n, m, f, a 3 x WIDTH array and a payload.

    With `log`, it appends to it and has refs: those given, or new ones in each call.
    """

    def fun(n, m, f, x, payload):
        used = () if log is None else refs or new_refs(x)
        *floats, payload = Machine({"n": n, "m": m, "f": f}, used, log, differentiable).run(program, [*x, payload])
        return jnp.stack([*floats, *(ref[...] for ref in used)]), payload

    return fun


def inputs(payload="int32", floats="float32"):
    """Seven calls, which between them give the common predicates every outcome."""
    rng, calls = np.random.default_rng(0), []
    for n, m, f in [(-1, 0, 0.5), (0, 2, np.nan), (1, 1, -1), (2, -1, 2), (3, 2, np.nan), (2, 2, 0), (1, 3, 1)]:
        numbers = np.roll([0, 1, 2, 7], n)
        carried = jax.random.split(jax.random.key(n), WIDTH) if payload == "key" else numbers.astype(jnp.dtype(payload))
        x = rng.normal(size=(3, WIDTH)).astype(floats)
        calls.append(jax.device_put((np.int32(n), np.int32(m), np.float32(f), x, carried)))
    return calls
