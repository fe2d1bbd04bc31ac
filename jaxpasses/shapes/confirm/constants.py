"""Values that are known once the sizes are, and when two constants or parameters count as the same."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxpasses import ir


def _divide(a: np.ndarray, b: np.ndarray) -> Any:
    if a.dtype.kind not in "iu":
        return a / b
    return (a - np.fmod(a, b)) // b if b.all() else None


def _convert(x: np.ndarray, new_dtype: Any, **_: Any) -> Any:
    """NumPy and XLA disagree on floats that an integer type cannot hold."""
    if jax.dtypes.issubdtype(new_dtype, np.integer) and x.dtype.kind not in "biu":
        limits = jax.numpy.iinfo(new_dtype)
        return x.astype(new_dtype) if ((x >= limits.min) & (x < limits.max)).all() else None
    return None if x.dtype.kind == "c" else x.astype(new_dtype)


def _iota(shape: Sequence[int], dimension: int, **_: Any) -> Any:
    return np.broadcast_to(np.indices(shape, sparse=True)[dimension], shape)


_UFUNCS: dict[str, Callable[..., Any]] = {
    "abs": np.abs, "add": np.add, "and": np.bitwise_and, "ceil": np.ceil, "div": _divide, "eq": np.equal,
    "floor": np.floor, "ge": np.greater_equal, "gt": np.greater, "le": np.less_equal, "lt": np.less,
    "max": np.maximum, "min": np.minimum, "mul": np.multiply, "ne": np.not_equal, "neg": np.negative,
    "not": np.invert, "or": np.bitwise_or, "sign": np.sign, "sub": np.subtract,
}  # fmt: skip
_FOLDS: dict[str, Callable[..., Any]] = {
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "concatenate": lambda *pieces, dimension: np.concatenate(pieces, dimension),
    "convert_element_type": _convert,
    "integer_pow": lambda x, y: x**y if y >= 0 or x.dtype.kind == "f" else None,
    "iota": _iota,
    "rem": lambda a, b: np.fmod(a, b) if b.all() else None,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}


def floats_from_sizes(jaxpr: ir.Jaxpr) -> list[ir.Var]:
    """The results of float arithmetic on sizes, such as `n / 7`.

    At a true size Python computes them, in doubles. XLA would round them otherwise, which a `ceil` turns into
    another integer, so the padded program is given Python's values.
    """
    derived: set[ir.Var] = set()
    found = []
    for eqn in ir.walk(jaxpr):
        name, operands = eqn.primitive.name, list(ir.variables(eqn.invars))
        is_arithmetic = name in _UFUNCS or name in ("convert_element_type", "integer_pow")
        if name == "dim_as_value" or (is_arithmetic and operands and derived.issuperset(operands)):
            (result,) = eqn.outvars
            if not ir.shape(result) and not ir.has_dtype(result, np.complexfloating):
                derived.add(result)
                is_float = all(ir.has_dtype(atom, np.floating) for atom in (result, *eqn.invars))
                if is_float and not ir.varying_axes(result):
                    found.append(result)
    return list(dict.fromkeys(found))


def is_small(shape: Sequence[int]) -> bool:
    """Scalars and vectors of indices are computed. A matrix, such as a causal mask, is cheaper to compare as code."""
    return math.prod(shape) <= 8 * max(shape, default=1)


def fold(
    name: str, operands: Sequence[np.ndarray], params: dict[str, Any], shape: tuple[int, ...], dtype: Any
) -> np.ndarray | None:
    if not is_small(shape):
        return None
    with np.errstate(all="ignore"):
        if name in _UFUNCS and operands[0].dtype.kind != "c":
            result = _UFUNCS[name](*operands)
        else:
            result = _FOLDS[name](*operands, **params) if name in _FOLDS else None
        return None if result is None else np.asarray(result).astype(dtype, copy=False)


class Pool:
    """Gives equal constants one number."""

    def __init__(self) -> None:
        self._scalars: dict[Any, set[float]] = collections.defaultdict(set)
        self._others: list[Any] = []

    def key(self, value: Any) -> Hashable:
        if isinstance(value, np.ndarray) and value.size == 1:
            return value.dtype, value.tobytes()
        for number, other in enumerate(self._others):
            if _same_array(value, other):
                return number
        self._others.append(value)
        return len(self._others) - 1

    def note(self, value: np.ndarray) -> None:
        if not value.ndim and value.dtype.kind not in "biuc" and math.isfinite(value):
            self._scalars[value.dtype].add(float(value))

    def nearest(self, value: np.ndarray) -> np.ndarray:
        """The noted scalar that `value` is a rounding of, or else `value`."""
        found = min(self._scalars[value.dtype], key=lambda other: abs(other - float(value)), default=math.nan)
        rounding = max(2 * float(jax.numpy.finfo(value.dtype).eps), 1e-5)
        return np.asarray(found, value.dtype) if math.isclose(found, value, rel_tol=rounding, abs_tol=1e-6) else value


class Snapshot:
    """The NumPy arrays that a trace closed over, as they were. The trace shares their memory with the user."""

    def __init__(self, jaxpr: ir.Jaxpr) -> None:
        arrays = {id(value): value for value in ir.constant_values(jaxpr) if isinstance(value, np.ndarray)}
        self._copies = [(array, array.tobytes()) for array in arrays.values()]

    @property
    def is_current(self) -> bool:
        return all(array.tobytes() == copy for array, copy in self._copies)


def _same_array(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)) or (a.size, a.dtype) != (b.size, b.dtype):
        return False
    same_memory = a.__array_interface__ == b.__array_interface__
    return same_memory or a.tobytes() == b.tobytes()


def object_key(value: Any, pool: Pool, depth: int = 12) -> Hashable:
    """Equal for two objects that behave alike. Each trace makes its callbacks anew, so identity is too strict."""

    def keys(*parts: Any) -> Hashable:
        return type(value), *(object_key(part, pool, depth - 1) for part in parts)

    if depth and isinstance(value, types.FunctionType) and "<locals>" in value.__qualname__:
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        others = [part for part in cells if part is not value]
        return value.__code__, id(value.__globals__), keys(value.__defaults__, value.__kwdefaults__, *others)
    if depth and isinstance(value, functools.partial):
        return keys(value.func, value.args, value.keywords)
    if depth and isinstance(value, (tuple, list, dict)):
        return keys(*(value.items() if isinstance(value, dict) else value))
    if depth and callable(value) and dataclasses.is_dataclass(value) and not isinstance(value, type):
        return keys(*(getattr(value, field.name, None) for field in dataclasses.fields(value)))
    if isinstance(value, np.ndarray):
        return value.shape, pool.key(value)
    if isinstance(value, (str, int, float, np.dtype, jax.tree_util.PyTreeDef, types.MethodType)):
        return type(value).__name__, value
    return _ByEquality(value)


@dataclasses.dataclass(frozen=True, eq=False)
class _ByEquality:
    """Makes any object a key, even one that is unhashable or whose `==` gives an array."""

    value: Any

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _ByEquality) or type(self.value) is not type(other.value):
            return False
        return self.value is other.value or (isinstance(self.value, Hashable) and (self.value == other.value) is True)
