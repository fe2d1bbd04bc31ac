"""Padded arrays, and the few moves that every rule makes with them.

Along each axis a value's true elements come first. What follows them is garbage, NaN included, until a
rule masks it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis.marks import PADDING
from jaxpasses.shapes import expressions

# A static size or a symbolic one.
Dim = Any
is_dynamic = jax.export.is_symbolic_dim


class NoExactRule(NotImplementedError):
    """An operation on a dynamic axis would give another result on padded arrays."""

    def __init__(self, operation: str, source: str) -> None:
        super().__init__(operation, source)
        self.operation, self.source = operation, source

    def __str__(self) -> str:
        return f"{self.operation} at {self.source} has no exact rule on a padded axis"

    @classmethod
    def of(cls, eqn: ir.Eqn, case: str = "") -> NoExactRule:
        return cls(f"{eqn.primitive.name} {case}".strip(), ir.source(eqn))


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What the padded program knows of its sizes.

    Attributes:
        buckets: The largest size of each named dimension.
        scalars: The traced true size of each name, and the value of each variable that the caller supplies.
        multiple: What every padded size is a multiple of, so that devices divide it.
    """

    buckets: Mapping[str, int]
    scalars: Mapping[Any, Any]
    multiple: int = 1

    def with_scalars(self, values: Iterable[Any]) -> Sizes:
        """For a body that takes the scalars as its first operands."""
        return dataclasses.replace(self, scalars=dict(zip(self.scalars, values)))

    def true(self, dim: Dim) -> Any:
        """The size at run time. A step on the way may need 64 bits, as in `n * 16000 // 44100`."""
        if not is_dynamic(dim):
            return int(dim)
        expression = expressions.of(dim)
        dtype = self.scalars[min(expression.names)].dtype
        if expression.fits(dtype, self.buckets):
            return expression.at(self.scalars)
        if not expression.fits(np.int64, self.buckets):
            raise NoExactRule(f"the size {expression}, which may not fit in 64 bits,", "unknown")
        with jax.enable_x64(True):
            return expression.at({name: self.scalars[name].astype(np.int64) for name in expression.names}).astype(dtype)

    def padded(self, dim: Dim) -> int:
        """A size that holds `dim` whatever the true sizes are."""
        if not is_dynamic(dim):
            return int(dim)
        most = max(1, expressions.of(dim).bounds(self.buckets)[1])
        return most + -most % self.multiple

    def shape(self, atom: ir.Atom) -> tuple[int, ...]:
        return tuple(map(self.padded, ir.shape(atom)))

    def aval(self, atom: ir.Atom) -> Any:
        return atom.aval if ir.has_static_shape(atom) else ir.aval(atom).update(shape=self.shape(atom))

    def is_true(self, shape: Sequence[int], dims: Sequence[Dim], axes: Iterable[int] | None = None) -> Any:
        """Which positions of a padded array are true along `axes`. Broadcasts to `shape`; None if all are."""
        found = None
        with PADDING.scope():
            for axis in range(len(dims)) if axes is None else axes:
                if is_dynamic(dims[axis]):
                    here = positions(shape, axis) < self.true(dims[axis])
                    found = here if found is None else found & here
        return found

    def mask(self, value: Any, dims: Sequence[Dim], fill: Any, axes: Iterable[int] | None = None) -> Any:
        """Overwrite the padding along `axes`."""
        true = self.is_true(jnp.shape(value), dims, axes)
        with PADDING.scope():
            return value if true is None else jnp.where(true, value, _scalar(fill, value))

    def window(self, value: Any, axis: int, start: Dim, size: Dim, stride: int = 1) -> Any:
        """`size` elements along one axis, from `start` on."""
        span = max(0, (self.padded(size) - 1) * stride + 1)
        if is_dynamic(start):
            # A window that ran off the end would be moved back, true elements and all.
            value = _at_least(value, axis, self.padded(start) + span)
            value, start = lax.dynamic_slice_in_dim(value, self.true(start), span, axis), 0
        return lax.slice_in_dim(_at_least(value, axis, start + span), start, start + span, stride, axis)

    def pad(self, value: Any, dims: Sequence[Dim], fill: Any, config: Sequence[Any], shape: Sequence[int]) -> Any:
        """`lax.pad` of the true elements, continued with `fill` up to `shape`."""
        touched = [axis for axis, entry in enumerate(config) if any(is_dynamic(n) or n for n in entry)]
        value, fill = self.mask(value, dims, fill, touched), _scalar(fill, value)
        for axis in touched:
            low, _, interior = config[axis]
            least, most = expressions.of(low).bounds(self.buckets)
            before = max(most, 0)
            value = _pad_axis(value, axis, fill, before, 0, interior)
            value = _at_least(value, axis, before - least + shape[axis], fill)
            value = self.window(value, axis, before - low, shape[axis])
        return fit(value, shape)


def positions(shape: Sequence[int], axis: int) -> Any:
    """Each element's position along one axis. Broadcasts to `shape`."""
    return lax.broadcasted_iota(int, [size if i == axis else 1 for i, size in enumerate(shape)], axis)


def fit(value: Any, shape: Sequence[int]) -> Any:
    """Cut or extend the padding."""
    if jnp.shape(value) == tuple(shape):
        return value
    for axis, size in enumerate(shape):
        value = _at_least(value, axis, size)
    return lax.slice(value, [0] * len(shape), shape)


def _at_least(value: Any, axis: int, size: int, fill: Any = None) -> Any:
    missing = size - value.shape[axis]
    if missing <= 0:
        return value
    return _pad_axis(value, axis, jnp.zeros((), value.dtype) if fill is None else fill, 0, missing, 0)


def _pad_axis(value: Any, axis: int, fill: Any, low: int, high: int, interior: int) -> Any:
    config = low, high, interior
    if not any(config):
        return value
    return lax.pad(value, fill, [config if i == axis else (0, 0, 0) for i in range(value.ndim)])


def _scalar(fill: Any, like: Any) -> Any:
    return fill if isinstance(fill, jax.Array) else np.asarray(fill).astype(like.dtype)
