"""Questions about single equations and values, with the same answer in every JAX release."""

from __future__ import annotations

import functools
import math
import os
import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.extend import core, source_info_util

Jaxpr: TypeAlias = core.ClosedJaxpr
Eqn: TypeAlias = core.JaxprEqn
Var: TypeAlias = core.Var
Literal: TypeAlias = core.Literal
Atom: TypeAlias = core.Var | core.Literal

T = TypeVar("T")

# Stands in for a symbolic dimension wherever a size is only an estimate.
_GUESSED_DIMENSION = 128

_JAX_ROOT = os.path.dirname(jax.__file__) + os.sep
source_info_util.register_exclusion(os.path.dirname(os.path.dirname(__file__)) + os.sep)


def per_jaxpr(fun: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache a fact about a jaxpr for as long as the jaxpr lives. The fact must not refer to it."""
    facts: weakref.WeakKeyDictionary[Any, T] = weakref.WeakKeyDictionary()

    @functools.wraps(fun)
    def cached(jaxpr: Any) -> T:
        if jaxpr not in facts:
            facts[jaxpr] = fun(jaxpr)
        return facts[jaxpr]

    return cached


def aval(atom: Atom) -> Any:
    return atom.aval


def is_array(atom: Atom) -> bool:
    return isinstance(atom.aval, jax.core.ShapedArray)


def is_ref(atom: Atom) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def is_dropped(var: Var) -> bool:
    """Whether `var` is the placeholder for a result that nothing may read."""
    return isinstance(var, core.DropVar)


def shape(atom: Atom) -> tuple[Any, ...]:
    return getattr(atom.aval, "shape", ())


def dtype(atom: Atom) -> Any:
    return aval(atom).dtype


def has_dtype(atom: Atom, *kinds: Any) -> bool:
    return is_array(atom) and any(jax.dtypes.issubdtype(dtype(atom), kind) for kind in kinds)


def has_static_shape(atom: Atom) -> bool:
    return all(isinstance(size, int) for size in shape(atom))


def is_unsharded(atom: Atom) -> bool:
    """Whether an array's type ties none of its axes to a mesh."""
    return is_array(atom) and not any(aval(atom).sharding.spec)


def with_shape(atom: Atom, sizes: Sequence[int]) -> Any:
    """The type of an unsharded value, with another shape."""
    if tuple(sizes) == shape(atom):
        return atom.aval
    sharding = aval(atom).sharding.update(spec=jax.sharding.PartitionSpec())
    return aval(atom).update(shape=tuple(sizes), sharding=sharding)


def varying_axes(atom: Atom) -> frozenset[Any]:
    """The axes of an enclosing shard_map along which a value is typed as differing between devices."""
    return aval(atom).manual_axis_type.varying if is_array(atom) else frozenset()


def count(dimensions: Iterable[Any]) -> int:
    """The product of some dimensions; an estimate if any is symbolic."""
    return math.prod(_GUESSED_DIMENSION if jax.export.is_symbolic_dim(d) else int(d) for d in dimensions)


def size(atom: Atom) -> int:
    exact = math.prod(shape(atom))
    return exact if isinstance(exact, int) else count(shape(atom))


def nbytes(atom: Atom) -> int:
    return size(atom) * dtype(atom).itemsize if is_array(atom) else 0


def same_type(a: Any, b: Any) -> bool:
    """Whether two abstract values agree in all that a caller can observe."""
    if not (isinstance(a, jax.core.ShapedArray) and isinstance(b, jax.core.ShapedArray)):
        return bool(a == b)
    return (a.shape, a.dtype, a.weak_type, _placement(a)) == (b.shape, b.dtype, b.weak_type, _placement(b))


def _placement(value: Any) -> Hashable:
    return tuple(value.sharding.spec.partitions), value.manual_axis_type, value.memory_space


def variables(atoms: Iterable[Atom]) -> Iterator[Var]:
    return iter([atom for atom in atoms if isinstance(atom, Var)])


def free_variables(eqns: Sequence[Eqn], extra: Iterable[Atom] = ()) -> list[Var]:
    """What `eqns` and `extra` read and `eqns` do not define, each once, in order of first use."""
    defined = {var for eqn in eqns for var in eqn.outvars}
    read = [*(atom for eqn in eqns for atom in eqn.invars), *extra]
    return list(dict.fromkeys(var for var in variables(read) if var not in defined))


def nested_jaxprs(eqn: Eqn) -> Iterator[Any]:
    """Every jaxpr in an equation's parameters, whatever its primitive."""
    return core.jaxprs_in_params(eqn.params)


def walk(jaxpr: Any) -> Iterator[Eqn]:
    """Every equation, nested ones too, in source order."""
    stack = [iter(jaxpr.eqns)]
    while stack:
        if (eqn := next(stack[-1], None)) is None:
            stack.pop()
        else:
            yield eqn
            stack += [iter(inner.eqns) for inner in reversed(list(nested_jaxprs(eqn)))]


def code_size(eqn: Eqn) -> int:
    """The number of equations that this one stands for."""
    return 1 + sum(map(_code_size, nested_jaxprs(eqn)))


@per_jaxpr
def _code_size(jaxpr: Any) -> int:
    return sum(map(code_size, jaxpr.eqns))


def atom_key(atom: Atom) -> Hashable:
    """Equal for two atoms only if they hold the same value."""
    if isinstance(atom, core.Var):
        return atom
    is_number = not shape(atom) and not has_dtype(atom, jax.dtypes.extended)
    return atom.aval, np.asarray(atom.val).tobytes() if is_number else id(atom.val)


def operation_key(eqn: Eqn) -> Hashable:
    """Equal for two pure equations only if they compute the same function of their operands."""
    return eqn.primitive, tuple(sorted(eqn.params.items())), eqn.ctx


def source(eqn: Eqn) -> str:
    """The user's "file:line" that made this equation."""
    frame = re.fullmatch(r"(.*?:\d+)(:\d+)? \(.*\)", source_info_util.summarize(eqn.source_info))
    return frame[1] if frame else "unknown"


def calls_into_jax(eqn: Eqn) -> bool:
    """Whether `eqn` calls one of JAX's own jitted functions, such as `jnp.where`."""
    return eqn.primitive.name == "jit" and _JAX_ROOT in (eqn.params["jaxpr"].jaxpr.debug_info.func_src_info or "")


def short_source(eqn: Eqn) -> str:
    return os.path.basename(source(eqn))


def named_scopes(eqn: Eqn) -> list[str]:
    """The named scopes around an equation, within its own jaxpr."""
    return [entry.name for entry in eqn.source_info.name_stack.stack]


def in_named_scope(eqn: Eqn, name: str) -> bool:
    return name in named_scopes(eqn)
