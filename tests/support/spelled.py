"""The examples that the spellings bring, with data for them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxpasses import passes
from jaxpasses.passes.spellings.registry import SPELLINGS

EXAMPLES = {f"{one.name}_{i}": (one, example) for one in SPELLINGS for i, example in enumerate(one.examples)}
ODD_NUMBERS = np.nan, np.inf, -np.inf, -0.0


def forced(spelling):
    return [passes.Respell(prefer=spelling.name, avoid=[one.name for one in SPELLINGS if one is not spelling])]


def arguments(example, odd=None, seed=0):
    """With `odd`, that number stands in a few places of the first argument, and first of all in a corner."""
    rng = np.random.default_rng(seed)
    args = [rng.normal(size=shape).astype(np.float32) for shape in example.shapes]
    if odd is not None:
        args[0].flat[[0, *rng.integers(args[0].size, size=4)]] = odd
    return args


def assert_alike(got, want):
    """Floats agree up to rounding at the scale of their array, and are finite in the same places. All else is equal."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert (a.shape, a.dtype, a.weak_type) == (b.shape, b.dtype, b.weak_type)
        if not jnp.issubdtype(b.dtype, jnp.floating):
            np.testing.assert_array_equal(a, b)
            continue
        rounding = float(jnp.finfo(b.dtype).eps) * (100 if b.dtype.itemsize > 2 else 2)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        is_finite = np.isfinite(b)
        np.testing.assert_array_equal(np.isfinite(a), is_finite)
        np.testing.assert_allclose(a[is_finite], b[is_finite], rtol=0, atol=rounding * abs(b[is_finite]).max(initial=0))
