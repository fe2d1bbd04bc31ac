"""Apply an equation to operands whose axes are stored in another order."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.axes import rules
from jaxpasses.analysis.views import View

Order = Sequence[int]
# Gives an operand with its axes in the order asked for.
Fetch = Callable[[int, Order], Any]


def apply_moved(eqn: ir.Eqn, orders: Sequence[Order], wanted: Order, fetch: Fetch) -> tuple[Any, Order] | None:
    """The result of `eqn` and the order of its axes, or None for a primitive that has no rule.

    Args:
        orders: How each operand is stored.
        wanted: The order in which the result will be stored.
    """
    rule = _RULES.get(eqn.primitive.name)
    return rule(_Moved(eqn, orders, wanted, fetch)) if rule else None


def contract(
    eqn: ir.Eqn, operands: Sequence[Any], labels: Sequence[Sequence[Hashable]], result: Sequence[Hashable]
) -> Any:
    """The einsum `labels -> result`, with the precision and the other parameters of the product `eqn`."""
    left, right = map(list, labels)
    batch = [name for name in result if name in left and name in right]
    summed = [name for name in left if name not in result]
    numbers = tuple(tuple(tuple(map(side.index, names)) for side in (left, right)) for names in (summed, batch))
    # A sharding that splits nothing still has the old rank.
    is_whole = all(map(ir.is_unsharded, (*eqn.invars, *eqn.outvars)))
    sharding = None if is_whole else eqn.params["out_sharding"]
    (product,) = ir.bind(eqn, operands, dimension_numbers=numbers, out_sharding=sharding)
    order = batch + [name for name in (*left, *right) if name in result and name not in batch]
    return lax.transpose(product, [order.index(name) for name in result])


def converted_source(view: View, values: ir.Values) -> Any:
    """The traced source of a view, with the dtype of the value and its own axes."""
    value = values.read(view.source)
    for step in view.steps:
        if step.primitive.name == "convert_element_type":
            (value,) = ir.bind(step, [value])
    return value


@dataclasses.dataclass(frozen=True)
class _Moved:
    eqn: ir.Eqn
    orders: Sequence[Order]
    wanted: Order
    fetch: Fetch

    def stored(self, position: int) -> Any:
        return self.fetch(position, self.orders[position])

    def plain(self, position: int) -> Any:
        return self.fetch(position, sorted(self.orders[position]))


def _permuted(items: Sequence[Any], order: Order) -> tuple[Any, ...]:
    return tuple(items[axis] for axis in order)


def _positional(op: _Moved) -> tuple[Any, Order]:
    """Operands share the result's axes, and parameters and start indices list those axes."""
    eqn, order = op.eqn, op.wanted
    operands = [op.fetch(i, order if ir.shape(atom) else ()) for i, atom in enumerate(eqn.invars)]
    if eqn.primitive.name.startswith("dynamic_"):
        operands[-len(order) :] = _permuted(operands[-len(order) :], order)
    per_axis = ("start_indices", "limit_indices", "strides", "slice_sizes", "padding_config")
    params: dict[str, Any] = {key: _permuted(eqn.params[key], order) for key in per_axis if eqn.params.get(key)}
    if "dimension" in eqn.params:
        params["dimension"] = order.index(eqn.params["dimension"])
    return ir.bind(eqn, operands, **params)[0], order


def _transpose(op: _Moved) -> tuple[Any, Order]:
    return op.stored(0), [op.eqn.params["permutation"].index(axis) for axis in op.orders[0]]


def _broadcast(op: _Moved) -> tuple[Any, Order]:
    places = [op.wanted.index(axis) for axis in op.eqn.params["broadcast_dimensions"]]
    operand = op.fetch(0, sorted(range(len(places)), key=places.__getitem__))
    return lax.broadcast_in_dim(operand, _permuted(op.eqn.params["shape"], op.wanted), sorted(places)), op.wanted


def _reshape(op: _Moved) -> tuple[Any, Order] | None:
    """Legal where the moved axes pass through unchanged, side by side, and move alike on both sides."""
    ((labels,), (result_labels,)), eqn = rules.label(op.eqn), op.eqn
    old, new = ir.shape(eqn.invars[0]), ir.shape(eqn.outvars[0])
    before = [(labels[axis], old[axis]) for axis in moved_block(op.orders[0], old)]
    after = [(result_labels[axis], new[axis]) for axis in moved_block(op.wanted, new)]
    transposes = eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    if transposes or before != after or any(name is None for name, _ in before):
        return None
    return lax.reshape(op.stored(0), _permuted(new, op.wanted)), op.wanted


def moved_block(order: Order, shape: Sequence[int]) -> list[int]:
    """The shortest run of axes, those of size 1 aside, outside which `order` moves nothing."""
    wide = [axis for axis in order if shape[axis] != 1]
    moved = [i for i, (axis, place) in enumerate(zip(wide, sorted(wide))) if axis != place]
    return wide[moved[0] : moved[-1] + 1] if moved else []


def _dot(op: _Moved) -> tuple[Any, Order]:
    labels, (result,) = rules.label(op.eqn)
    stored = [_permuted(names, order) for names, order in zip(labels, op.orders)]
    return contract(op.eqn, [op.stored(0), op.stored(1)], stored, _permuted(result, op.wanted)), op.wanted


def _slices_order(order: Order, indexing: ir.Indexing, rank: int) -> list[int]:
    """The order of a gather's result or a scatter's updates, whose window follows the operand's order."""
    spans = indexing.spans()
    moved = iter(spans[axis] for axis in order if axis in spans)
    return [next(moved) if axis in indexing.window else axis for axis in range(rank)]


def _gather(op: _Moved) -> tuple[Any, Order]:
    eqn, order, indexing = op.eqn, op.orders[0], ir.Indexing.of(op.eqn)
    (result,) = ir.bind(
        eqn,
        [op.stored(0), op.plain(1)],
        dimension_numbers=indexing.renumbered(order.index).for_gather(),
        slice_sizes=_permuted(eqn.params["slice_sizes"], order),
        indices_are_sorted=False,
    )
    return result, _slices_order(order, indexing, result.ndim)


def _scatter(op: _Moved) -> tuple[Any, Order]:
    order, indexing = op.wanted, ir.Indexing.of(op.eqn)
    updates = op.fetch(2, _slices_order(order, indexing, len(op.orders[2])))
    buffer, indexing = op.fetch(0, order), indexing.renumbered(order.index)
    # XLA would drop axes of size 1 only for a product, and then copy the buffer to write it in both shapes.
    spans = indexing.spans()
    thin = [axis for axis in spans if buffer.shape[axis] == 1 and axis not in indexing.indexed]
    operands = [lax.squeeze(buffer, thin), op.plain(1), lax.squeeze(updates, [spans[axis] for axis in thin])]
    numbers = indexing.without(thin).for_scatter()
    (written,) = ir.bind(op.eqn, operands, dimension_numbers=numbers, indices_are_sorted=False)
    return lax.expand_dims(written, thin), order


_RULES: dict[str, Callable[[_Moved], tuple[Any, Order] | None]] = {
    **dict.fromkeys(families.ELEMENTWISE, _positional),
    **dict.fromkeys(["concatenate", "dynamic_slice", "dynamic_update_slice", "pad", "slice"], _positional),
    **dict.fromkeys(families.SCATTERS, _scatter),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "gather": _gather,
    "reshape": _reshape,
    "squeeze": _reshape,
    "transpose": _transpose,
}
