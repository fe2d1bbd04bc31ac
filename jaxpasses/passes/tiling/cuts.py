"""How one equation runs on a block of one axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.axes import Axes, Labels
from jaxpasses.analysis.copies import has_plain_arrays
from jaxpasses.analysis.counting import count_of
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import is_fallback
from jaxpasses.emit.parts import Window, zeros_for_sums
from jaxpasses.emit.resizing import resize
from jaxpasses.targets.model import releases

# How the results of two blocks become one.
_COMBINERS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(["reduce_sum", "dot_general", "conv_general_dilated"], lax.add),
    "reduce_and": lax.bitwise_and,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_or": lax.bitwise_or,
    "reduce_xor": lax.bitwise_xor,
}
_ACCUMULATING = families.SCATTERS - {"scatter"}


@dataclasses.dataclass(frozen=True)
class Cut:
    """One axis of an equation.

    Attributes:
        operands, results: Where it lies in each. No result has an axis that is reduced.
        blocks: Into how many equal blocks it can be cut.
        label: Its label in the table of axes, if it has one.
        shift: For a slice along it, the position of the operand at which the result starts.
        component: For a gather or a scatter, which number of each index only counts along it.
    """

    eqn: ir.Eqn
    operands: Axes
    results: Axes
    blocks: int
    label: int | None = None
    shift: int | None = None
    component: int | None = None

    @property
    def reduces(self) -> bool:
        return self.results[0] is None

    @property
    def lengths(self) -> list[int]:
        """Its size in each value that has it, results first."""
        return [ir.shape(atom)[axis] for atom, axis in (*self.made, *self.read)]

    @property
    def read(self) -> list[tuple[ir.Atom, int]]:
        return [(atom, axis) for atom, axis in zip(self.eqn.invars, self.operands) if axis is not None]

    @property
    def made(self) -> list[tuple[ir.Var, int]]:
        return [(var, axis) for var, axis in zip(self.eqn.outvars, self.results) if axis is not None]

    def apply(self, operands: Sequence[Any], window: Window, graph: Graph) -> list[Any]:
        """The results within a window of its first length, from the operands' parts."""
        eqn = self.eqn
        if self.label is not None:
            return resize(graph.axes, eqn, operands, {self.label: Fraction(window.size, self.lengths[0])})
        if self.component is not None:
            indices = operands[1]
            is_count = np.arange(indices.shape[-1]) == self.component
            local = jnp.where(is_count, indices - jnp.asarray(window.start).astype(indices.dtype), indices)
            return ir.bind(eqn, [operands[0], local, *operands[2:]])
        ((var, axis),) = self.made
        if self.shift is not None:
            starts, limits = list(eqn.params["start_indices"]), list(eqn.params["limit_indices"])
            starts[axis], limits[axis] = 0, window.size
            return [lax.slice(operands[0], starts, limits, eqn.params["strides"])]
        shape = list(ir.shape(var))
        positions, shape[axis] = lax.iota(ir.dtype(var), shape[axis]), window.size
        return [lax.broadcast_in_dim(window.take(positions, 0, len(positions)), shape, [axis])]

    def first_total(self, values: ir.Values) -> Any:
        """What it gives for no blocks at all."""
        eqn = self.eqn
        if eqn.primitive.name in _ACCUMULATING:
            return ir.with_weak_type(values.read(eqn.invars[0]), False)
        if _COMBINERS[eqn.primitive.name] is lax.add:
            return zeros_for_sums(eqn.outvars[0])
        ((operand, axis),) = self.read
        nothing = lax.slice_in_dim(ir.full_like(operand, 0), 0, 0, axis=axis)
        return ir.with_weak_type(ir.bind(eqn, [nothing])[0], False)

    def next_total(self, total: Any, operands: Sequence[Any]) -> Any:
        """Narrow floats are summed as float32, as they are within one product."""
        eqn, name = self.eqn, self.eqn.primitive.name
        if name in _ACCUMULATING:
            return ir.with_weak_type(ir.bind(eqn, [total, *operands[1:]])[0], False)
        if name == "reduce_sum":
            return total + _sum(operands[0].astype(total.dtype), eqn.params["axes"])
        widened = {"preferred_element_type": total.dtype} if name == "dot_general" else {}
        return _COMBINERS[name](total, ir.bind(eqn, operands, **widened)[0])


def _sum(terms: Any, axes: Sequence[int]) -> Any:
    # A short last axis is left to `SplitShortAxes`.
    is_leading = sorted(axes) == list(range(len(axes))) and terms.ndim > len(axes) and terms.shape[-1] > 4
    if is_leading and terms.dtype == jnp.float32 and releases.slows_sums_of_leading_axes():
        return jnp.tensordot(jnp.ones(terms.shape[: len(axes)], terms.dtype), terms, len(axes), precision="highest")
    return lax.reduce_sum(terms, axes)


def cut_at(eqn: ir.Eqn, place: int, axis: int, graph: Graph) -> Cut | None:
    """The cut along an axis of one of the equation's values. `place` counts its operands, and then its results."""
    if not graph.order.pure[graph.order.node(eqn)] or is_fallback(eqn) or not has_plain_arrays(eqn):
        return None
    for cut in _unlabelled(eqn, axis, graph):
        if (*cut.operands, *cut.results)[place] == axis:
            return cut
    signature = graph.axes[eqn]
    if (label := (*signature.operands, *signature.results)[place][axis]) is None:
        return None

    def axes_of(side: Sequence[Labels]) -> Axes:
        return tuple(labels.index(label) if label in labels else None for labels in side)

    cut = Cut(eqn, axes_of(signature.operands), axes_of(signature.results), signature.blocks[label], label)
    if None in cut.results:
        return cut if _can_be_combined(eqn) else None
    # A reshape inside a loop can give its results different lengths.
    return cut if len({ir.shape(var)[own] for var, own in cut.made}) == 1 else None


def _can_be_combined(eqn: ir.Eqn) -> bool:
    name, result = eqn.primitive.name, eqn.outvars[0]
    if name in _ACCUMULATING:  # In a loop, a CPU converts all of a narrow operand for each write.
        return ir.dtype(result).itemsize >= 4
    if name == "conv_general_dilated":
        return ir.has_dtype(result, jnp.float32, jnp.float64)
    if name == "dot_general":
        return ir.has_dtype(result, jnp.number) and not ir.has_algorithm(eqn)
    return name in _COMBINERS


def _unlabelled(eqn: ir.Eqn, axis: int, graph: Graph) -> list[Cut]:
    """The cuts that need to know where their block lies. The table of axes has no label for those."""
    name, shape = eqn.primitive.name, ir.shape(eqn.outvars[0])
    if name == "iota" and axis == eqn.params["dimension"]:
        return [Cut(eqn, (), (axis,), shape[axis])]
    if name == "slice" and shape[axis] != ir.shape(eqn.invars[0])[axis]:
        is_dense = not eqn.params["strides"] or eqn.params["strides"][axis] == 1
        return [Cut(eqn, (axis,), (axis,), shape[axis], shift=int(eqn.params["start_indices"][axis]))] * is_dense
    return _counted(eqn, graph) if name == "gather" or name in families.SCATTERS else []


def _counted(eqn: ir.Eqn, graph: Graph) -> list[Cut]:
    """As in `logits[arange(n), labels]`, where each row is indexed by its own number."""
    (operand, indices), indexing, cuts = eqn.invars[:2], ir.Indexing.of(eqn), []
    joined = graph.producer(indices)
    if not joined or joined.primitive.name != "concatenate" or len(joined.invars) != len(indexing.indexed):
        return []
    if joined.params["dimension"] != len(ir.shape(indices)) - 1:
        return []
    along_indices = [axis for axis in range(len(ir.shape(ir.slices_of(eqn)))) if axis not in indexing.window]
    for component, (numbers, axis) in enumerate(zip(joined.invars, indexing.indexed)):
        count, length = count_of(numbers, graph), ir.shape(operand)[axis]
        if not count or count.offset or count.axis in indexing.partners or ir.slice_sizes(eqn)[axis] != 1:
            continue
        if ir.shape(numbers)[count.axis] == length > 1:
            places = axis, count.axis, along_indices[count.axis]
            operands, result = (places[:2], places[2]) if eqn.primitive.name == "gather" else (places, axis)
            cuts.append(Cut(eqn, operands, (result,), length, component=component))
    return cuts
