"""Measure the constants of a `Target` on JAX's default device."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxpasses.targets.model.rates import Products
from jaxpasses.targets.model.target import Target
from measuring.timing import seconds


def _least(fun, *args):
    jitted = jax.jit(fun)
    return min(seconds(jitted, *args) for _ in range(8))


def _per_repeat(step, x, repeats):
    """The time that one more `step` takes. The barrier keeps each in a kernel of its own."""

    def chain(count, x):
        return functools.reduce(lambda x, _: lax.optimization_barrier(step(x)), range(count), x)

    short, long = (_least(functools.partial(chain, count), x) for count in (repeats, 2 * repeats))
    return max(long - short, 0.0) / repeats


def _flop(side, dtype, precision=None):
    with jax.enable_x64(dtype == "float64"):
        x = jnp.eye(side, dtype=dtype)
        wide = jnp.int32 if dtype == "int8" else None
        product = functools.partial(lax.dot, precision=precision, preferred_element_type=wide)
        return _per_repeat(lambda y: product(y, y).astype(dtype), x, 2) / (2 * side**3)


def measure():
    platform = jax.default_backend()
    side, length = (512, 2**22) if platform == "cpu" else (8192, 2**27)
    flop, large, tiny = _flop(side, "float32"), jnp.ones(length), jnp.ones(8)
    multiples = [_flop(side, *kind) / flop for kind in [["int8"], ["bfloat16"], ["float64"], ["float32", "highest"]]]

    def arithmetic(x):
        return functools.reduce(lambda x, _: x * x + 0.1, range(128), x)

    def choose(x):
        # XLA would turn cheaper branches into a select.
        return lax.cond(x[0] > 0, jnp.sort, lambda x: -jnp.sort(x), x)

    byte = _per_repeat(lambda x: x + 1, large, 4) / (2 * large.nbytes)
    return Target(
        platform,
        flop=flop,
        element=_per_repeat(arithmetic, large / 9, 1) / (128 * length),
        byte=byte,
        fresh_byte=max(_least(lambda x: jnp.full(length, x), 1.0) / large.nbytes, byte),
        kernel=_per_repeat(lambda x: x[::-1] + 1, tiny, 200),
        branch=max(_per_repeat(choose, tiny, 50) - _per_repeat(jnp.sort, tiny, 50), 0.0),
        call=_least(lambda x: x + 1, tiny),
        products=Products(*multiples, of_integers=_flop(side, "int32") / flop),
    )


def as_code(target):
    names = "flop", "element", "byte", "fresh_byte", "kernel", "branch", "call"
    rates = "".join(f"    {name}={getattr(target, name):.2g},\n" for name in names)
    products = ", ".join(f"{name}={value:.2g}" for name, value in target.products._asdict().items())
    return f'Target(\n    "{target.platform}",\n{rates}    products=Products({products}),\n)'
