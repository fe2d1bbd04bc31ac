"""Find masked softmax attention, and the masks that say which positions it can see."""

from __future__ import annotations

import dataclasses
import heapq
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.axes import AxisTable
from jaxpasses.analysis.dependence import DependenceGraph
from jaxpasses.analysis.marks import PADDING
from jaxpasses.analysis.terms import Terms

# The contract's bound: a bias this low hides a position whatever its score.
MASKING_BIAS = -1e9
# Half of the way up from a hidden score this low, a weight still underflows to zero in any dtype.
_HIGHEST_HIDDEN_SCORE = -1e4

_VIEWS = families.IDENTICAL | families.REARRANGING


@dataclasses.dataclass(frozen=True)
class Mask:
    """Hides positions along `axis` of `operand`.

    Attributes:
        hidden_when: For a select's predicate, the value that hides. For a bias, None.
        sign: -1 for a bias that is subtracted.
    """

    operand: ir.Var
    axis: int
    hidden_when: bool | None
    sign: int = 1


@dataclasses.dataclass(frozen=True)
class Addend:
    """`factor * operand` is added to scores that a mask has already hidden, and may lift them."""

    operand: ir.Atom
    factor: float


@dataclasses.dataclass(frozen=True)
class Hiding:
    """What keeps hidden scores out of a softmax.

    Attributes:
        floor: But for the addends, hidden scores lie below twice this. They weigh nothing if each row's largest
            score lies above it, and the addends lift them by less than half of the way up to it.
    """

    masks: tuple[Mask, ...] = ()
    addends: tuple[Addend, ...] = ()
    floor: float = -np.inf


@dataclasses.dataclass(frozen=True)
class Attention:
    """A softmax and the sums over its weights, none of which needs the hidden positions.

    Attributes:
        peak: Each row's largest score.
        labels: For each node that runs along the positions, their label.
        nodes: Those nodes, and the ones between them.
        weights: The values that are zero at hidden positions, with the axis of the positions.
        obstacle: An equation that needs the hidden positions after all, if there is one.
    """

    exp: ir.Eqn
    length: int
    hiding: Hiding
    peak: ir.Var
    labels: dict[int, int]
    nodes: Sequence[int]
    weights: dict[ir.Var, int]
    obstacle: ir.Eqn | None


class AttentionFinder:
    def __init__(self, graph: DependenceGraph, terms: Terms, table: AxisTable) -> None:
        self.graph, self.terms, self.table = graph, terms, table

    def at(self, exp: ir.Eqn) -> Attention | None:
        """The attention whose softmax is `exp(scores - max(scores))`, if this `exp` is one."""
        shift = self.graph.definition(exp.invars[0])
        if shift is None or shift.primitive.name != "sub" or not ir.has_dtype(exp.invars[0], jnp.floating):
            return None
        scores, peak = shift.invars
        maximum = self._maximum_behind(peak)
        if maximum is None or not isinstance(scores, ir.Var) or not isinstance(peak, ir.Var):
            return None
        (axis,) = maximum.params["axes"]
        same_shapes = ir.shape(scores) == ir.shape(maximum.invars[0]) == ir.shape(shift.outvars[0])
        if not same_shapes or not self._is_flat(peak, axis):
            return None
        hiding = self._hiding(scores, axis)
        return self._follow(exp, shift, peak, axis, hiding) if hiding.masks else None

    def _maximum_behind(self, atom: ir.Atom) -> ir.Eqn | None:
        while eqn := self.graph.definition(atom):
            name = eqn.primitive.name
            if name == "reduce_max":
                return eqn if len(eqn.params["axes"]) == 1 else None
            varying = [x for x in eqn.invars[name == "select_n" :] if self.terms[x].range.value is None]
            if len(varying) != 1 or name not in _VIEWS | {"max", "select_n", "convert_element_type"}:
                return None
            atom = varying[0]
        return None

    def _is_flat(self, atom: ir.Atom, axis: int) -> bool:
        """Whether a value is the same at all positions."""
        eqn = self.graph.definition(atom)
        spread = (
            eqn is not None and eqn.primitive.name == "broadcast_in_dim" and axis not in self.table[eqn].operands[0]
        )
        return not ir.shape(atom) or ir.shape(atom)[axis] == 1 or spread

    def _hiding(self, scores: ir.Atom, axis: int) -> Hiding:
        """Walk back from the softmax through whatever keeps a hidden score very low."""
        hiding, scale, chain = Hiding(), 1.0, []
        # What is done to the scores after the point that the walk has reached.
        addends: list[Addend] = []
        highest_fill = -np.inf
        while (eqn := self.graph.definition(scores)) and self.graph.pure[self.graph.producer[eqn.outvars[0]]]:
            name, mask, level, addend = eqn.primitive.name, None, MASKING_BIAS * scale, None
            position: int | None
            if name == "select_n" and len(eqn.invars) == 3 and (fill := self._fill(eqn)) is not None:
                position, level = 2 - fill, self.terms[eqn.invars[1 + fill]].range.low * scale
                mask = None if PADDING.is_on(eqn) else self._mask(eqn, 0, axis, bool(fill))
                # Even a select that hides whole rows may raise what an earlier mask had hidden.
                highest_fill = max(highest_fill, level)
            elif name in ("add", "sub"):
                position, sign = (self._main(eqn), 1) if name == "add" else (0, -1)
                if position is None:
                    break
                addend = Addend(eqn.invars[1 - position], sign * scale)
                mask = self._mask(eqn, 1 - position, axis, None, sign) if self._may_mask(addend.operand) else None
            elif name in ("mul", "div") and (factor := self._factor(eqn)):
                position, scale = factor[0], scale * factor[1]
            elif name in _VIEWS or (name == "convert_element_type" and _keeps_low_scores(eqn)):
                position = 0
            else:
                break
            chain.append(self.graph.producer[eqn.outvars[0]])
            level = max(level, highest_fill)
            # A term that is made from the masked scores, such as their maximum, cannot be bounded beforehand.
            if mask and level <= _HIGHEST_HIDDEN_SCORE and not self.graph.between(chain):
                hiding = Hiding((*hiding.masks, mask), tuple(addends), max(hiding.floor, level / 2))
            if addend:
                addends.append(addend)
            label = self.table[eqn].results[0][axis]
            if label is None or label not in (labels := self.table[eqn].operands[position]):
                break
            length, scores, axis = ir.shape(eqn.outvars[0])[axis], eqn.invars[position], labels.index(label)
            if ir.shape(scores)[axis] != length:
                break
        return hiding

    def _mask(self, eqn: ir.Eqn, position: int, axis: int, hidden_when: bool | None, sign: int = 1) -> Mask | None:
        operand = eqn.invars[position]
        if not isinstance(operand, ir.Var) or self._is_flat(operand, axis):
            return None
        return Mask(operand, axis, hidden_when, sign)

    def _fill(self, select: ir.Eqn) -> int | None:
        """The case of a select that is a constant low enough to hide."""
        lowest = jnp.finfo(ir.dtype(select.outvars[0])).min
        limit = float(masking_bias(ir.dtype(select.outvars[0])) if float(lowest) < MASKING_BIAS else lowest)
        values = [self.terms[case].range.value for case in select.invars[1:]]
        return next((case for case, value in enumerate(values) if value is not None and value <= limit), None)

    def _factor(self, eqn: ir.Eqn) -> tuple[int, float] | None:
        """The operand that a product scales by a positive constant, and that constant."""
        for position in (0, 1) if eqn.primitive.name == "mul" else (0,):
            value = self.terms[eqn.invars[1 - position]].range.value
            if value is not None and 0 < value < np.inf:
                return position, value if eqn.primitive.name == "mul" else 1 / value
        return None

    def _main(self, add: ir.Eqn) -> int | None:
        """Which operand carries the scores: the one that comes from a product."""
        return next((i for i, atom in enumerate(add.invars) if "dot_general" in self._origins(atom)), None)

    def _may_mask(self, bias: ir.Atom) -> bool:
        """Whether a bias is made from a huge constant, or comes from where we cannot see."""
        origins = self._origins(bias)
        return "huge" in origins or ("input" in origins and "dot_general" not in origins)

    def _origins(self, atom: ir.Atom) -> set[str]:
        seen: set[ir.Eqn] = set()
        origins, stack = set(), [atom]
        while stack and len(seen) < 64:
            atom = stack.pop()
            if not ir.has_dtype(atom, jnp.floating):
                continue
            if (value := self.terms[atom].range.value) is not None:
                origins.update(["huge"] if abs(value) >= 0.99 * -MASKING_BIAS else [])
            elif (eqn := self.graph.definition(atom)) is None:
                origins.update(["input"] if ir.size(atom) > 1 else [])
            elif eqn.primitive.name == "log":  # of a zero
                origins.add("huge")
            elif eqn.primitive.name not in families.FUSIBLE | {"gather", "dynamic_update_slice", "scatter"}:
                origins.add(eqn.primitive.name)
            elif eqn not in seen:
                seen.add(eqn)
                stack += eqn.invars
        return origins

    def _follow(self, exp: ir.Eqn, shift: ir.Eqn, peak: ir.Var, axis: int, hiding: Hiding) -> Attention | None:
        """Walk on from the softmax through whatever keeps a hidden weight zero, up to the sums."""
        graph, scores = self.graph, shift.invars[0]
        length, maximum = ir.shape(scores)[axis], self._maximum_behind(peak)
        assert maximum is not None
        # With `where=`, the maximum is taken of the same scores, selected once more.
        selected = graph.definition(maximum.invars[0])
        same = self.terms[maximum.invars[0]] is self.terms[scores]
        if not same and not (selected and selected.primitive.name == "select_n" and self._reselects(selected, scores)):
            return None
        labels = {graph.producer[eqn.outvars[0]]: axis for eqn in (maximum, shift, exp)}
        weights = {exp.outvars[0]: axis}
        pending = sorted(graph.users[exp.outvars[0]])
        while pending:
            node = heapq.heappop(pending)
            eqn = graph.eqns[node]
            if node in labels or (label := self._label_if_zero(eqn, weights, length)) is None:
                continue
            labels[node] = label
            if label in (names := self.table[eqn].results[0]):
                weights[eqn.outvars[0]] = names.index(label)
                for user in graph.users[eqn.outvars[0]]:
                    heapq.heappush(pending, user)
        if not any(graph.eqns[node].primitive.name == "dot_general" for node in labels):
            return None
        between = graph.between(labels)
        along = {*weights, shift.outvars[0]}
        blocking = [n for n in between if not graph.pure[n] or not along.isdisjoint(ir.variables(graph.eqns[n].invars))]
        blocking += [user for user in graph.users[shift.outvars[0]] if user not in labels]
        obstacle = graph.eqns[min(blocking)] if blocking else shift if shift.outvars[0] in graph.results else None
        return Attention(exp, length, hiding, peak, labels, sorted(between.union(labels)), weights, obstacle)

    def _reselects(self, select: ir.Eqn, scores: ir.Atom) -> bool:
        fill = self._fill(select) if len(select.invars) == 3 else None
        inner = self.graph.definition(scores)
        if fill is None or inner is None or inner.primitive.name != "select_n" or self._fill(inner) != fill:
            return False
        same_mask = self.terms[inner.invars[0]] is self.terms[select.invars[0]]
        same_fill = self.terms[inner.invars[1 + fill]].range.value == self.terms[select.invars[1 + fill]].range.value
        return same_mask and same_fill and select.invars[2 - fill] in (scores, inner.invars[2 - fill])

    def _label_if_zero(self, eqn: ir.Eqn, weights: dict[ir.Var, int], length: int) -> int | None:
        """The positions' label, if hidden ones add nothing to this equation's result or are zero in it."""
        name, signature = eqn.primitive.name, self.table[eqn]
        zero = [isinstance(atom, ir.Var) and atom in weights for atom in eqn.invars]
        names = {labels[weights[atom]] for atom, labels, z in zip(eqn.invars, signature.operands, zero) if z}  # type: ignore[index]
        label = names.pop()
        if names or label is None or signature.blocks[label] != length:
            return None
        kept = label in signature.results[0]
        if kept and ir.shape(eqn.outvars[0])[signature.results[0].index(label)] != length:
            return None
        if name == "select_n":
            stays = all(z or self.terms[case].range.value == 0 for z, case in zip(zero[1:], eqn.invars[1:]))
        elif name == "div":
            stays = zero[0] and self._is_flat(eqn.invars[1], label)
        elif name == "convert_element_type":
            stays = ir.has_dtype(eqn.outvars[0], jnp.floating)
        else:
            stays = name in _VIEWS | {"mul", "reduce_sum"} or (name == "dot_general" and not kept)
        return label if stays else None


def _keeps_low_scores(convert: ir.Eqn) -> bool:
    """An 8-bit float may turn one into NaN, or into a number that is not low at all."""
    return ir.has_dtype(convert.invars[0], jnp.floating) and ir.dtype(convert.outvars[0]).itemsize >= 2


def masking_bias(dtype: np.dtype) -> Any:
    """The bound as a user's -1e9 comes out in this dtype. In float16 that is minus infinity."""
    with np.errstate(over="ignore"):
        return np.float64(MASKING_BIAS).astype(dtype)
