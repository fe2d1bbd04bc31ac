"""The labels of each primitive's dimensions, by family. `Signature` says what they mean."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.axes.signature import Labels

Labelling = tuple[list[Labels], list[Labels]]


def label(eqn: ir.Eqn) -> Labelling:
    """The labels of the operands and of the results. A primitive that we do not know mixes everything."""
    return _RULES[eqn.primitive.name](eqn, **eqn.params) if has_rule(eqn) else unknown(eqn)


def has_rule(eqn: ir.Eqn) -> bool:
    # With generators other than threefry, what one key gives depends on the batch that it is in.
    name, atoms = eqn.primitive.name, (*eqn.invars, *eqn.outvars)
    if name.startswith("random_"):
        keys = [atom for atom in atoms if ir.has_dtype(atom, jax.dtypes.prng_key)]
        if any("fry" not in str(ir.dtype(key)) for key in keys):
            return False
    if name == "reshard":
        # Code for one side cannot index a value that is typed with the other's mesh.
        meshes = {ir.aval(atom).sharding.mesh for atom in atoms}
        return all(map(ir.is_unsharded, atoms)) and sum(not mesh.empty for mesh in meshes) <= 1
    return name in _RULES


def may_be_batched(eqn: ir.Eqn) -> bool:
    """Whether `vmap` of an equation surely gives what a loop over it does."""
    if bodies := ir.bodies(eqn):
        return all(may_be_batched(inner) for body in bodies for inner in body.jaxpr.eqns)
    return has_rule(eqn)


# The labels of a convolution's features: if their blocks are its groups, and else those made and those summed.
FEATURE_GROUPS, _FEATURES, _SUMMED_FEATURES = 1, 2, 3

# The parameters that repeat a shape, and whether it is the first result's or the first operand's.
SHAPE_PARAMS = {
    "broadcast_in_dim": ("shape", "result"),
    "empty": ("shape", "result"),
    "iota": ("shape", "result"),
    "reshape": ("new_sizes", "result"),
    "slice": ("limit_indices", "operand"),
    "dynamic_slice": ("slice_sizes", "operand"),
    "gather": ("slice_sizes", "operand"),
}


def _rank(atom: ir.Atom) -> int:
    return len(ir.shape(atom))


def _all_but(rank: int, mixed: Container[int]) -> Labels:
    return tuple(None if axis in mixed else axis for axis in range(rank))


def unknown(eqn: ir.Eqn, **_: Any) -> Labelling:
    return _leading(eqn, 0)


def _leading(eqn: ir.Eqn, count: int) -> Labelling:
    """The first `count` dimensions are batch dimensions."""
    operands, results = (
        [_all_but(_rank(a), range(count, _rank(a))) for a in side] for side in (eqn.invars, eqn.outvars)
    )
    return operands, results


def _aligned(eqn: ir.Eqn, mixed: Container[int] = ()) -> Labelling:
    """Dimensions correspond by position. Scalar operands are parameters."""
    operands, results = ([_all_but(_rank(atom), mixed) for atom in side] for side in (eqn.invars, eqn.outvars))
    return operands, results


def _elementwise(eqn: ir.Eqn, **_: Any) -> Labelling:
    shape = ir.shape(eqn.outvars[0])
    operands = [tuple(i if n == shape[i] else None for i, n in enumerate(ir.shape(atom))) for atom in eqn.invars]
    return operands, [tuple(range(len(shape)))] * len(eqn.outvars)


def _changed_sizes(a: ir.Atom, b: ir.Atom) -> set[int]:
    return {axis for axis, (m, n) in enumerate(zip(ir.shape(a), ir.shape(b))) if m != n}


def _resizing(eqn: ir.Eqn, **_: Any) -> Labelling:
    """Slices and tiles leave alone the dimensions whose size they keep."""
    return _aligned(eqn, _changed_sizes(eqn.invars[0], eqn.outvars[0]))


def _update_slice(eqn: ir.Eqn) -> Labelling:
    return _aligned(eqn, _changed_sizes(*eqn.invars[:2]))


def _pad(eqn: ir.Eqn, padding_config: Sequence[tuple[int, int, int]]) -> Labelling:
    return _aligned(eqn, {axis for axis, config in enumerate(padding_config) if tuple(config) != (0, 0, 0)})


def _along(param: str) -> Callable[..., Labelling]:
    def rule(eqn: ir.Eqn, **params: Any) -> Labelling:
        axes = params.get(param, -1)
        return _aligned(eqn, {axis % _rank(eqn.invars[0]) for axis in (axes if isinstance(axes, Iterable) else [axes])})

    return rule


def _broadcast(eqn: ir.Eqn, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> Labelling:
    operand = tuple(to if n == shape[to] else None for n, to in zip(ir.shape(eqn.invars[0]), broadcast_dimensions))
    return [operand], [tuple(range(len(shape)))]


def _iota(eqn: ir.Eqn, dimension: int, **_: Any) -> Labelling:
    return _aligned(eqn, {dimension})


def _transpose(eqn: ir.Eqn, permutation: Sequence[int]) -> Labelling:
    return [tuple(range(len(permutation)))], [tuple(permutation)]


def _reshape(eqn: ir.Eqn, dimensions: Sequence[int] | None, **_: Any) -> Labelling:
    """Ties the dimensions that start at the same offset. If their sizes differ, only blocks correspond."""
    old, new = ir.shape(eqn.invars[0]), ir.shape(eqn.outvars[0])
    order = range(len(old)) if dimensions is None else dimensions
    starts = {math.prod(old[a] for a in order[:i]): axis for i, axis in enumerate(order) if old[axis] != 1}
    result = tuple(None if size == 1 else starts.get(math.prod(new[:axis])) for axis, size in enumerate(new))
    return [tuple(axis if axis in result else None for axis in range(len(old)))], [result]


def _dropping(eqn: ir.Eqn, axes: Container[int], *, reduced: bool) -> Labelling:
    rank = _rank(eqn.invars[0])
    operands = [_all_but(_rank(atom), () if reduced else axes) for atom in eqn.invars]
    return operands, [tuple(axis for axis in range(rank) if axis not in axes)] * len(eqn.outvars)


def _stack(eqn: ir.Eqn, axis: int) -> Labelling:
    labels = tuple(range(_rank(eqn.invars[0])))
    return [labels] * len(eqn.invars), [(*labels[:axis], None, *labels[axis:])]


def _dot(eqn: ir.Eqn, dimension_numbers: Any, **_: Any) -> Labelling:
    (left_sum, right_sum), (left_batch, right_batch) = dimension_numbers
    left = tuple(range(_rank(eqn.invars[0])))
    tied = dict(zip((*right_sum, *right_batch), (*left_sum, *left_batch)))
    right = tuple(tied.get(axis, len(left) + axis) for axis in range(_rank(eqn.invars[1])))
    free = [name for name in (*left, *right) if name not in tied.values()]
    return [left, right], [(*left_batch, *free)]


def _convolution(
    eqn: ir.Eqn, dimension_numbers: Any, batch_group_count: int, feature_group_count: int, **_: Any
) -> Labelling:
    def labels(axes: Sequence[int], *names: int | None) -> Labels:
        named = dict(zip(axes, names)) if batch_group_count == 1 else {}
        return tuple(named.get(axis) for axis in range(len(axes)))

    image, kernel, result = dimension_numbers
    if feature_group_count > 1:
        return [labels(image, 0, FEATURE_GROUPS), labels(kernel, FEATURE_GROUPS)], [labels(result, 0, FEATURE_GROUPS)]
    operands = [labels(image, 0, _SUMMED_FEATURES), labels(kernel, _FEATURES, _SUMMED_FEATURES)]
    return operands, [labels(result, 0, _FEATURES)]


def _window(eqn: ir.Eqn, window_dimensions: Sequence[int], padding: Any, **params: Any) -> Labelling:
    ones = [1] * len(window_dimensions)
    steps = zip(window_dimensions, params["window_strides"], params.get("base_dilation", ones))
    return _aligned(eqn, {axis for axis, (own, pads) in enumerate(zip(steps, padding)) if set(own) != {1} or any(pads)})


def _for_each_key(eqn: ir.Eqn, **_: Any) -> Labelling:
    """A key is split over the axes that it lacks, so along those a draw depends on its position."""
    return _leading(eqn, _rank(eqn.invars[0]))


def _indexed(eqn: ir.Eqn) -> tuple[Labels, Labels, Labels]:
    """The labels of the operand, the indices and the slices of a gather or a scatter."""
    indexing, operand, slices = ir.Indexing.of(eqn), eqn.invars[0], ir.slices_of(eqn)
    names: list[int | None] = list(range(_rank(slices)))
    index_labels = [axis for axis in range(_rank(slices)) if axis not in indexing.window]
    tied = {axis: index_labels[partner] for axis, partner in zip(indexing.batched, indexing.partners)}
    for axis, name in indexing.spans().items():
        if ir.shape(operand)[axis] == ir.shape(slices)[name]:
            tied[axis] = name
        else:
            names[name] = None
    return tuple(tied.get(axis) for axis in range(_rank(operand))), (*index_labels, None), tuple(names)


def _gather(eqn: ir.Eqn, **_: Any) -> Labelling:
    operand, indices, result = _indexed(eqn)
    return [operand, indices], [result]


def _scatter(eqn: ir.Eqn, **_: Any) -> Labelling:
    operand, indices, updates = _indexed(eqn)
    return [operand, indices, updates], [operand]


def _common_prefix(eqn: ir.Eqn, **_: Any) -> Labelling:
    """One side has trailing dimensions that the other lacks."""
    return _leading(eqn, min(_rank(eqn.invars[0]), _rank(eqn.outvars[0])))


def _matrices(eqn: ir.Eqn, **_: Any) -> Labelling:
    return _leading(eqn, _rank(eqn.invars[0]) - 2)


def _triangular_solve(eqn: ir.Eqn, left_side: bool, **_: Any) -> Labelling:
    """Each right-hand side is solved by itself."""
    rank = _rank(eqn.invars[0])
    sides = _all_but(rank, [rank - 2 if left_side else rank - 1])
    return [_all_but(rank, [rank - 2, rank - 1]), sides], [sides]


def _side_by_side(eqn: ir.Eqn, **_: Any) -> Labelling:
    """Each operand gives one result, and has nothing to do with the others."""
    fresh = itertools.count()
    labels: list[Labels] = [tuple(itertools.islice(fresh, _rank(atom))) for atom in eqn.invars]
    return labels, labels


_RULES: dict[str, Callable[..., Labelling]] = {
    **dict.fromkeys(
        [*families.ELEMENTWISE, "threefry2x32", "random_fold_in", "random_clone", "nonbatchable", "reshard"],
        _elementwise,
    ),
    **dict.fromkeys(["slice", "dynamic_slice", "tile"], _resizing),
    **dict.fromkeys([*families.CUMULATIVE, "split", "top_k"], _along("axis")),
    **dict.fromkeys(["concatenate", "sort"], _along("dimension")),
    **dict.fromkeys(families.REDUCTIONS, lambda eqn, axes, **_: _dropping(eqn, axes, reduced=True)),
    **dict.fromkeys(families.WINDOWS, _window),
    **dict.fromkeys(families.SCATTERS, _scatter),
    **dict.fromkeys(families.FACTORIZATIONS, _matrices),
    **dict.fromkeys(["random_seed", "random_split", "random_wrap", "random_unwrap"], _common_prefix),
    **dict.fromkeys(["random_bits", *families.SAMPLERS], _for_each_key),
    **dict.fromkeys(["empty", "empty2"], lambda eqn, **_: _aligned(eqn)),
    "bitcast_convert_type": _common_prefix,
    "broadcast_in_dim": _broadcast,
    "conv_general_dilated": _convolution,
    "dot_general": _dot,
    "dynamic_update_slice": _update_slice,
    "fft": lambda eqn, fft_lengths, **_: _leading(eqn, _rank(eqn.invars[0]) - len(fft_lengths)),
    "gather": _gather,
    "iota": _iota,
    "lu_pivots_to_permutation": lambda eqn, **_: _leading(eqn, _rank(eqn.invars[0]) - 1),
    "optimization_barrier": _side_by_side,
    "pad": _pad,
    "reduce": lambda eqn, dimensions, **_: _dropping(eqn, dimensions, reduced=True),
    "reshape": _reshape,
    "rev": _along("dimensions"),
    "squeeze": lambda eqn, dimensions: _dropping(eqn, dimensions, reduced=False),
    "stack": _stack,
    "symmetric_product": _matrices,
    "transpose": _transpose,
    "triangular_solve": _triangular_solve,
    "tridiagonal_solve": lambda eqn, **_: _leading(eqn, _rank(eqn.invars[0]) - 1),
    "unstack": lambda eqn, axis: _dropping(eqn, [axis], reduced=False),
}
