"""Which axes are dynamic: read from the user's specs, or found by watching sizes change."""

from __future__ import annotations

import ast
import collections
import inspect
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jaxpasses.shapes import expressions
from jaxpasses.shapes.expressions import Expression
from jaxpasses.staging.calls import Call, Parameters, Place

# The shape of each dynamic leaf. A leaf of any rank has one dimension, and is flattened.
Layout = dict[int, tuple[Expression, ...]]

_ANY_RANK = "*"
_SAME = Expression("_")
_REST = Expression("...")


class Declared:
    """The specs given as `dynamic=`."""

    def __init__(self, dynamic: Any, parameters: Parameters) -> None:
        self._parameters = parameters
        if isinstance(dynamic, (list, tuple)):
            dynamic = dict(enumerate(dynamic))
        if not isinstance(dynamic, (Mapping, str)):
            raise TypeError(
                f"dynamic must be True, or specs by parameter name such as {{'x': 'n, _'}}, not {dynamic!r}"
            )
        self._specs = dynamic if isinstance(dynamic, str) else self._by_name(dynamic)
        self.names: set[str] = set()
        for path, spec in jax.tree.leaves_with_path(self._specs):
            name = jax.tree_util.keystr(path, simple=True, separator=".") or "the arguments"
            if not isinstance(spec, (str, int)) or isinstance(spec, bool):
                raise TypeError(f"the spec for {name} must be a string such as 'n, _', not {spec!r}")
            self.names.update(*(dim.names for dim in _parse(str(spec), name)))
        self.names -= {"_", "..."}

    def _by_name(self, dynamic: Mapping[Any, Any]) -> dict[str, Any]:
        parameters, specs = self._parameters, {}
        for place, spec in dynamic.items():
            name = parameters.name_of(place.strip() if isinstance(place, str) else place)
            rest = inspect.Parameter.VAR_KEYWORD if isinstance(place, str) else inspect.Parameter.VAR_POSITIONAL
            if name not in parameters.kinds and not parameters.of_kind(rest):
                known = ", ".join(parameters.kinds) or "none"
                raise ValueError(f"dynamic names {place!r}, which is not a parameter of the function. It has {known}.")
            if spec is not None and {name, place} & parameters.static:
                raise ValueError(f"dynamic gives a spec for {name}, which is a static argument")
            specs[name] = spec
        return specs

    def layout(self, call: Call, *, remember: bool) -> Layout:
        specs = [
            spec
            for place, value in call.arguments.items()
            for spec in _per_leaf(self._spec_of(place), value, self._parameters.name_of(place))
        ]
        any_rank = [leaf for leaf, spec in enumerate(specs) if spec and spec.strip() == _ANY_RANK]
        layout = {leaf: _fit(spec, call, leaf) for leaf, spec in enumerate(specs) if spec and leaf not in any_rank}
        return {**layout, **_of_any_rank(call, any_rank)}

    def _spec_of(self, place: Place) -> Any:
        if isinstance(self._specs, str):
            return self._specs
        parameters, name = self._parameters, self._parameters.name_of(place)
        if name in self._specs or name in parameters.kinds:
            return self._specs.get(name)
        # It is one of *args or **kwargs.
        if isinstance(place, str):
            spec = self._specs.get(parameters.of_kind(inspect.Parameter.VAR_KEYWORD) or "")
            return spec.get(place) if isinstance(spec, Mapping) else spec
        spec = self._specs.get(parameters.of_kind(inspect.Parameter.VAR_POSITIONAL) or "")
        return (
            dict(enumerate(spec)).get(place - len(parameters.positional)) if isinstance(spec, (list, tuple)) else spec
        )


def _parse(spec: str, name: str) -> list[Expression]:
    if spec.strip() in (_ANY_RANK, ""):
        return []
    try:
        tree = expressions.syntax_tree(spec)
        nodes = tree.elts if isinstance(tree, (ast.Tuple, ast.List)) else [tree]
        placeholders = {"...": _REST, "None": _SAME}
        dims = [placeholders.get(ast.unparse(node)) or expressions.from_tree(node) for node in nodes]
        if any(not dim.names and dim.at({}) < 0 for dim in dims):
            raise ValueError("a size that changes needs a name, not a negative number")
        if dims.count(_REST) > 1:
            raise ValueError("only one '...' is allowed")
    except ValueError as error:
        raise ValueError(f"the spec for {name} must read like 'n, _' or 'b, ...' or '*': {error}") from None
    return dims


def _per_leaf(spec: Any, value: Any, name: str) -> Iterator[str | None]:
    """A spec is a prefix of its argument. Lists, tuples and dicts stand for any container, and may omit keys."""
    tree: Any = jax.tree.structure(value)
    if spec is None or isinstance(spec, str) or not tree.num_leaves:
        yield from [spec] * tree.num_leaves
    elif jax.tree_util.treedef_is_leaf(tree):
        if not isinstance(spec, (list, tuple)):
            raise ValueError(f"{name} is one array, but its spec is {spec!r}")
        yield f"[{', '.join(map(str, spec))}]"
    else:
        children, parts = _children(value), _children(spec)
        if type(spec) in (list, tuple) and len(parts) == len(children):
            parts = dict(zip(children, spec))
        if (
            isinstance(spec, int)
            or (type(spec) in (list, tuple) and len(spec) != len(children))
            or parts.keys() - children
        ):
            raise ValueError(f"the spec {spec!r} does not fit {name}, whose parts are {', '.join(children)}")
        for key, child in children.items():
            yield from _per_leaf(parts.get(key), child, f"{name}.{key}")


def _children(node: Any) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {jax.tree_util.keystr(path, simple=True): child for path, child in pairs}


def _fit(spec: str, call: Call, leaf: int) -> tuple[Expression, ...]:
    dims, shape = _parse(spec, "an argument"), call.avals[leaf].shape
    if _REST in dims:
        at = dims.index(_REST)
        dims[at : at + 1] = [_SAME] * (len(shape) - len(dims) + 1)
    if len(dims) != len(shape):
        raise ValueError(f"{call.leaf_name(leaf)} has the shape {shape}, but its spec {spec!r} has rank {len(dims)}")
    return tuple(Expression(size) if dim == _SAME else dim for dim, size in zip(dims, shape))


def _of_any_rank(call: Call, leaves: Sequence[int]) -> Layout:
    """Leaves of one shape share a size. Scalars beside arrays stay scalars, and sharded arrays keep their axes."""
    leaves = [leaf for leaf in leaves if call.avals[leaf].shape] or leaves
    sharded = any(call.sharding(leaf) and call.sharding(leaf).num_devices > 1 for leaf in leaves)
    names: dict[Hashable, Expression] = {}
    return {
        leaf: tuple(
            names.setdefault(key, Expression(f"size{len(names) or ''}"))
            for key in (enumerate(call.avals[leaf].shape[::-1]) if sharded else [call.avals[leaf].shape])
        )[::-1]
        for leaf in leaves
    }


class Discovered:
    """`dynamic=True`. Axes whose sizes have always changed by the same amount share a name."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._seen: dict[Hashable, tuple[list[int], list[int]]] = {}

    def layout(self, call: Call, *, remember: bool) -> Layout:
        shapes = [getattr(aval, "shape", ()) for aval in call.avals]
        sizes = [size for shape in shapes for size in shape]
        kind = call.form, tuple(map(len, shapes))
        first, groups = self._seen.get(kind, (sizes, [0] * len(sizes)))
        # Group 0 holds the axes that have never changed.
        numbers = {(0, 0): 0}
        groups = [numbers.setdefault((group, a - b), len(numbers)) for group, a, b in zip(groups, sizes, first)]
        if remember:
            self._seen[kind] = first, groups

        least: dict[int, int] = collections.defaultdict(lambda: max(sizes))
        for group, size in zip(groups, sizes):
            least[group] = min(least[group], size)
        dims = iter(
            expressions.parse(f"n{group if group > 1 else ''} + {size - least[group]}".removesuffix(" + 0"))
            if group
            else Expression(size)
            for group, size in zip(groups, sizes)
        )
        layout = {leaf: tuple(next(dims) for _ in shape) for leaf, shape in enumerate(shapes)}
        return {leaf: shape for leaf, shape in layout.items() if any(dim.names for dim in shape)}


class Solution:
    """The size of each named dimension in one call. Raises ValueError if the arguments fit no sizes."""

    def __init__(self, layout: Layout, call: Call) -> None:
        self._call = call
        self.sizes: dict[str, int] = {}
        self._given_by: dict[str, tuple[int, int]] = {}
        axes = [
            ((leaf, axis), dim, size)
            for leaf, dims in sorted(layout.items())
            for axis, (dim, size) in enumerate(zip(dims, true_shape(dims, call.avals[leaf].shape)))
        ]
        while axes:
            # Whatever has at most one unknown name can be solved or checked now.
            axes.sort(key=lambda entry: len(entry[1].names - self.sizes.keys()) > 1)
            self._take(*axes.pop(0))

    def _take(self, place: tuple[int, int], dim: Expression, size: int) -> None:
        known, unknown = dim.names & self.sizes.keys(), sorted(dim.names - self.sizes.keys())
        if unknown:
            at = [dim.at({**self.sizes, **dict.fromkeys(unknown, n)}) for n in (1, 2, 3)]
            if len(unknown) > 1 or not at[2] - at[1] == at[1] - at[0] != 0:
                raise ValueError(f"{self._axis(place)} has the spec '{dim}', from which {unknown[0]} cannot be found")
            self.sizes[unknown[0]] = max(0, 1 + (size - at[0]) // (at[1] - at[0]))
            self._given_by[unknown[0]] = place
        if dim.at(self.sizes) != size:
            reasons = "".join(f", and {self.describe(name)}" for name in sorted(known))
            raise ValueError(f"{self._axis(place)} has size {size}, but its spec says '{dim}'{reasons}")

    def _axis(self, place: tuple[int, int]) -> str:
        return f"axis {place[1]} of {self._call.leaf_name(place[0])}"

    def describe(self, name: str) -> str:
        return f"{name} = {self.sizes[name]} from {self._axis(self._given_by[name])}"


def true_shape(dims: Sequence[Expression], shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape if len(dims) == len(shape) else (math.prod(shape),)
