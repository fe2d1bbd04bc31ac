"""Every public function of JAX that can be called on small arrays, and the equations that they trace to.

Nothing here lists primitives, so a new release of JAX shows its new ones at once.
"""

import contextlib
import functools
import inspect
import types
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy
import numpy as np
from jax import lax

from jaxpasses import ir

SIZE = 4
_ROOTS = [jnp, lax, jax.nn, jax.random, jax.scipy]
# These touch files or global state.
_NOT_CALLED = {"fromfile", "load", "printoptions", "save", "savez", "set_printoptions"}
# The arguments that are tried, in this order. `operand` explains the letters, and a digit stands for itself.
_RECIPES = "x xx xxx xxxx v vv vvv i ii xi ix x1 x2 v2 v1 n nv c b bxx kx kxx kv kvv k k2 ki kxxx k2x 2x".split()


def _pool(combine, start, **options):
    options = {"window_dimensions": (2, 1), "window_strides": (1, 1), "padding": "SAME", **options}
    return lambda x: lax.reduce_window(x, start, combine, **options)


# What needs more than arrays for its arguments. Each takes the operands that its last word names.
_BY_HAND = {
    "conv xx": lambda x, w: lax.conv(x[None], w.reshape(2, SIZE, 2), (1,), "SAME"),
    "grouped conv xx": lambda x, w: lax.conv_general_dilated(x[None], w[:, None], (1,), "SAME", feature_group_count=4),
    "max pool x": _pool(lax.max, -np.inf),
    "min pool x": _pool(lax.min, np.inf),
    "sum pool x": _pool(lax.add, 0.0),
    "strided pool x": _pool(lax.add, 0.0, window_dimensions=(1, 1), window_strides=(2, 1)),
    "dilated pool x": _pool(
        lax.add, 0.0, window_dimensions=(1, 1), window_strides=(3, 1), base_dilation=(3, 1), padding=[(0, 0)] * 2
    ),
    "pool with holes x": lambda x: lax.reduce_window(x[:2], 0.0, lax.add, (1, 1), (2, 1), [(0, 0)] * 2, (3, 1)),
    "own pool x": _pool(lambda a, b: a * b, 1.0),
    "pooled tangents xx": lambda x, y: jax.jvp(_pool(lax.max, -np.inf), [x], [y])[1],
    "own reduction x": lambda x: lax.reduce(x, 0.0, lambda a, b: a + b, [0]),
    "xor i": lambda i: lax.reduce_xor(i, [0]),
    "pad x": lambda x: lax.pad(x, 0.0, [(1, -1, 1), (0, 0, 0)]),
    "slice x": lambda x: x[1::2],
    "dynamic slice xn": lambda x, n: lax.dynamic_slice_in_dim(x, n[0], 2),
    "dynamic update xxn": lambda x, y, n: lax.dynamic_update_slice_in_dim(x, y[:2], n[0], 1),
    "bitcast x": lambda x: lax.bitcast_convert_type(x, jnp.uint8),
    "narrow floats x": lambda x: [x.astype(t) for t in (jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e8m0fnu)],
    "reduce precision x": lambda x: lax.reduce_precision(x, 5, 10),
    "transposing reshape x": lambda x: lax.reshape(x, (2, 8), (1, 0)),
    "scan x": lambda x: lax.scan(lambda total, row: (total + row, total), jnp.zeros(SIZE), x),
    "qr x": jnp.linalg.qr,
    "reflections xv": lax.linalg.householder_product,
    "pivots n": lambda pivots: lax.linalg.lu_pivots_to_permutation(pivots, SIZE),
    "tridiagonal solve vvvx": lambda low, main, high, x: lax.linalg.tridiagonal_solve(low, main + 2, high, x),
    "seed n": lambda n: jax.random.key(n[0]),
    "threefry k": lambda key: jax.random.bits(jax.random.wrap_key_data(jax.random.key_data(key)), (SIZE,)),
    **{
        f"at.{name} xnx": lambda x, n, y, name=name: getattr(x.at[n], name)(y)
        for name in ("set", "add", "subtract", "multiply", "min", "max")
    },
}


class Function(NamedTuple):
    name: str
    fun: object
    recipe: str

    def __repr__(self):
        return f"census.functions()[{self.name!r}]"

    def operands(self, seed=0, impl="threefry2x32", size=SIZE):
        return [operand(letter, seed + 100 * i, impl, size) for i, letter in enumerate(self.recipe)]


def operand(letter, seed, impl, size=SIZE):
    """Numbers that lie within the domain of most functions."""
    rng = np.random.default_rng(seed)
    square = rng.uniform(0.05, 0.15, (size, size)).astype(np.float32) + 0.6 * np.eye(size, dtype=np.float32)
    if letter == "k":
        return jax.random.key(seed, impl=impl)
    return {
        "x": square,
        "v": square[0],
        "c": square + 1j * square.T,
        "i": rng.integers(0, 3, (size, size), np.int32),
        "n": rng.permutation(size).astype(np.int32),
        "b": rng.random((size, size)) < 0.5,
    }[letter]


def _public(module, seen):
    for name in dir(module):
        value = None if name.startswith("_") or name in _NOT_CALLED else getattr(module, name, None)
        if isinstance(value, types.ModuleType):
            if value.__name__.startswith(f"{module.__name__}."):
                yield from _public(value, seen)
        elif callable(value) and not inspect.isclass(value) and id(value) not in seen:
            seen.add(id(value))
            yield f"{module.__name__}.{name}", value


def _with_digits(fun, recipe):
    def call(*operands):
        rest = iter(operands)
        return fun(*(int(letter) if letter.isdigit() else next(rest) for letter in recipe))

    return call


def _fits(recipe, name, fun):
    with contextlib.suppress(ValueError):  # It has no signature.
        try:
            inspect.signature(fun).bind(*recipe)
        except TypeError:
            return False
    return ("k" in recipe) == name.startswith("jax.random")


def traced(fun, operands):
    """The equations, or None if the function does not take these operands."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="error"):
        return ir.flatten(ir.trace_tree(fun, list(map(jax.typeof, operands)))[0], differentiable=False)
    return None


@functools.cache
def functions():
    found = [Function(name, fun, name.split()[-1]) for name, fun in _BY_HAND.items()]
    seen = set()
    with warnings.catch_warnings(action="ignore"):  # about names that are deprecated
        public = [pair for root in _ROOTS for pair in _public(root, seen)]
    for name, fun in public:
        for recipe in (recipe for recipe in _RECIPES if _fits(recipe, name, fun)):
            one = Function(name, _with_digits(fun, recipe), "".join(filter(str.isalpha, recipe)))
            if (jaxpr := traced(one.fun, one.operands())) and jaxpr.eqns:
                found.append(one)
                break
    return {one.name: one for one in found}


def _gradient(fun):
    def loss(*operands):
        leaves = jax.tree.leaves(fun(*operands))
        return sum(jnp.abs(leaf).sum() for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact))

    return lambda *operands: jax.grad(lambda each: loss(*each), allow_int=True)(operands)


def _batched(one):
    lanes = [one.operands(seed) for seed in range(2)]
    return jax.vmap(one.fun), [jnp.stack(each) for each in zip(*lanes)]


@functools.cache
def equations():
    """For each primitive, its equations with the name of a function that has them.

    A function that shows a primitive for the first time, or in a new way, is also traced under `vmap` and `grad`.
    """
    found = {}

    def note(name, jaxpr):
        before = sum(map(len, found.values()))
        for eqn in ir.walk(jaxpr) if jaxpr else ():
            ranks = tuple(len(ir.shape(atom)) for atom in eqn.invars[:3] if ir.is_array(atom))
            kind = (name, ranks, *(str(var.aval) for var in eqn.outvars)) if name in _BY_HAND else ranks
            found.setdefault(eqn.primitive.name, {}).setdefault(kind, (name, eqn))
        return sum(map(len, found.values())) > before

    for one in functions().values():
        if note(one.name, traced(one.fun, one.operands())):
            note(one.name, traced(*_batched(one)))
            note(one.name, traced(_gradient(one.fun), one.operands()))
    return {primitive: list(kinds.values()) for primitive, kinds in found.items()}


def telling(equations):
    """Those written by hand, and of the others the first and the two with the most axes."""
    by_axes = sorted(equations, key=lambda pair: -sum(len(ir.shape(atom)) for atom in pair[1].invars[:3]))
    by_hand = [pair for pair in equations if pair[0] in _BY_HAND]
    return list(dict.fromkeys([equations[0], *by_axes[:2], *by_hand[:12]]))
