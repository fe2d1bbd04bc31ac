"""Zero wherever a mask is off.

`flag * x` is such a value, and so is `where(flag, x, 0)`. Linear work keeps the zeros, and so the whole backward
pass of `where(flag, f(x), y)` has them.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator, Sequence

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import effects, memo
from jaxpasses.analysis.graph import Graph, per_graph
from jaxpasses.analysis.masks import finding, placement
from jaxpasses.analysis.masks.placement import Masking
from jaxpasses.analysis.masks.sparse import SparseValues
from jaxpasses.analysis.masks.vanishing import PRODUCTS, Along, multiplies, vanishing_results
from jaxpasses.analysis.predicates import Term
from jaxpasses.analysis.views import Step

_ORIGINS = frozenset("div dot_general exp mul reduce_sum scatter scatter-add select_n".split())
# A value keeps only its latest masks, so that a long chain of products takes linear time.
_MOST_MASKS = 4
_SAME_NUMBERS = Step.TRANSPOSE | Step.BROADCAST | Step.SQUEEZE | Step.COPY


@dataclasses.dataclass(frozen=True)
class Zero:
    """A value is zero wherever `flag` is off.

    Attributes:
        masking: How an array of flags lies in the value. A scalar flag has none, and zeroes all of it.
        origin: The equation that made the first zeros.
        operand: Its operand from which the flag follows.
        multiplied: Whether the zeros have met a product. Until then there is no work to skip, and no NaN to hide.
    """

    flag: Term
    masking: Masking | None
    origin: ir.Eqn
    operand: ir.Atom
    multiplied: bool

    @property
    def key(self) -> Hashable:
        """Equal for the zeros of the same flags."""
        return self.masking.mask if self.masking else self.flag

    def along(self, atom: ir.Atom) -> Along:
        """The value's axis for each axis of the mask, if the value has those, and has not been padded along them."""
        if self.masking is None or self.masking.exceptions:
            return ()
        mask, ties = self.masking.mask, self.masking.ties
        own = [placement.Tie(mask.stride(axis), size) for axis, size in enumerate(mask.shape)]
        along = tuple(ties.index(tie) for tie in own if tie in ties)
        return along if tuple(ir.shape(atom)[axis] for axis in along) == mask.shape else ()


class Zeros:
    """The zeros of all values of one body."""

    def __init__(self, graph: Graph) -> None:
        self._found: dict[ir.Var, list[Zero]] = {}
        self._sparse = SparseValues(graph, _scanned_zeros(graph))
        for eqn in graph.eqns:
            is_reached = not self._found.keys().isdisjoint(ir.variables(eqn.invars))
            may_have_zeros = is_reached or eqn.primitive.name in _ORIGINS
            if may_have_zeros and effects.is_pure(eqn, differentiable=graph.differentiable):
                self._visit(eqn, graph)

    def __getitem__(self, atom: ir.Atom) -> Sequence[Zero]:
        return self._found.get(atom, ()) if isinstance(atom, ir.Var) else ()

    def of_operands(self, eqn: ir.Eqn, graph: Graph) -> list[Sequence[Zero]]:
        """To arithmetic, an array of flags or of weights is itself such a value."""
        known = [self[atom] for atom in eqn.invars]
        if eqn.primitive.name in ("div", "dot_general", "mul", "reduce_sum"):
            for i, atom in enumerate(eqn.invars):
                if own := Masking.of(self._sparse.mask_of(atom, graph), atom):
                    others = [zero for zero in known[i] if zero.key != own.mask]
                    known[i] = [*others, Zero(own.mask.flag, own, eqn, atom, multiplied=False)]
        if eqn.primitive.name in PRODUCTS:
            return [[_with_factor(zero, eqn, side, graph) for zero in zeros] for side, zeros in enumerate(known)]
        return known

    def _visit(self, eqn: ir.Eqn, graph: Graph) -> None:
        operands = self.of_operands(eqn, graph)
        results: list[dict[Hashable, Zero]] = [{} for _ in eqn.outvars]
        for key in dict.fromkeys(zero.key for zeros in operands for zero in zeros):
            own = [next((zero for zero in zeros if zero.key == key), None) for zeros in operands]
            for result, zero in zip(results, _follow(eqn, own, graph)):
                if zero:
                    result[key] = zero
        for zero in _made_by(eqn, graph):
            if zero.masking or zero.key not in results[0]:
                results[0][zero.key] = zero
        for var, result in zip(eqn.outvars, results):
            if result:
                masked = [zero for zero in result.values() if zero.masking]
                self._found[var] = [zero for zero in result.values() if not zero.masking] + masked[-_MOST_MASKS:]


def zero_where(atom: ir.Atom, graph: Graph) -> Sequence[Zero]:
    """The masks that make `atom` zero wherever they are off."""
    return zeros_of(graph)[atom]


@per_graph
def zeros_of(graph: Graph) -> Zeros:
    return memo.recall(graph.jaxpr, (Zeros, graph.differentiable, graph.known_inputs), lambda: Zeros(graph))


def _scanned_zeros(graph: Graph) -> Iterator[ir.Var]:
    """What a scan steps through, if that has zeros, as the gates of a loop over experts do."""
    if graph.outer is None or graph.outer[1].parent.primitive.name != "scan":
        return
    outer, body = graph.outer
    for position, var in zip(body.sources, graph.jaxpr.invars):
        stacked = body.parent.invars[position]
        if len(ir.shape(stacked)) > len(ir.shape(var)) and any(zero.masking for zero in zero_where(stacked, outer)):
            yield var


def _with_factor(zero: Zero, product: ir.Eqn, side: int, graph: Graph) -> Zero:
    """Note the other factor, unless it is one of the values that the mask hides."""
    own, other = product.invars[side], product.invars[1 - side]
    # A cotangent's factors are derivatives of the hidden values.
    if zero.masking is None or _is_cotangent(own, graph) or (source := _float_source(other, graph)) is None:
        return zero
    signature, varying = graph.axes[product], graph.view(other, _SAME_NUMBERS).axes
    tied = {label for label, tie in zip(signature.operands[side], zero.masking.ties) if tie}
    shared = tied.intersection(label for axis, label in enumerate(signature.operands[1 - side]) if axis in varying)
    is_hidden = None in varying or shared == tied or not shared.issubset(signature.results[0])
    is_small_cotangent = _is_cotangent(other, graph) and ir.size(source) <= zero.masking.mask.size
    if is_hidden and not is_small_cotangent:
        return zero
    return dataclasses.replace(zero, masking=zero.masking.times([source]))


def _float_source(atom: ir.Atom, graph: Graph) -> ir.Var | None:
    """What a value was spread from, if that may hold a NaN or an infinity."""
    source, value = graph.view(atom, _SAME_NUMBERS).source, graph.constant(atom)
    if not isinstance(source, ir.Var) or not ir.has_dtype(source, jnp.inexact) or graph.range(source).is_flag:
        return None
    return None if value is not None and math.isfinite(value) else source


def _is_cotangent(atom: ir.Atom, graph: Graph) -> bool:
    maker = graph.producer(graph.view(atom, _SAME_NUMBERS).source)
    return maker is not None and ir.is_backward(maker)


def _made_by(eqn: ir.Eqn, graph: Graph) -> Iterator[Zero]:
    name = eqn.primitive.name
    if name == "mul":
        for operand, other in (eqn.invars, eqn.invars[::-1]):
            if _is_scalar_flag(operand, graph) and not _is_losses_cotangent(other, graph):
                yield Zero(graph.terms[operand], None, eqn, operand, multiplied=True)
    elif name == "select_n" and len(eqn.invars) == 3:
        which, *cases = eqn.invars
        for case in (1, 0):
            if graph.constant(cases[1 - case]) != 0:
                continue
            if _is_scalar_flag(which, graph):
                flag = graph.terms[which]
                yield Zero(flag if case else graph.terms.negate(flag), None, eqn, which, multiplied=False)
            elif masking := Masking.of(finding.taking_case(eqn, case, graph), which):
                yield Zero(masking.mask.flag, masking, eqn, which, multiplied=False)
    elif name in ("scatter", "scatter-add") and graph.constant(eqn.invars[0]) == 0:
        if masking := Masking.of(finding.named_by(eqn, graph), eqn.invars[0]):
            yield Zero(masking.mask.flag, masking, eqn, eqn.invars[1], multiplied=False)
    elif name == "exp":
        masking = Masking.of(finding.left_by_filling(eqn.invars[0], graph), eqn.outvars[0])
        if masking and (tested := _tested_at_run_time(masking, eqn.outvars[0])):
            yield Zero(masking.mask.flag, tested, eqn, eqn.invars[0], multiplied=False)


def _is_scalar_flag(atom: ir.Atom, graph: Graph) -> bool:
    span = graph.range(atom)
    return span.is_flag and span.value is None and graph.terms[atom].uniform


def _is_losses_cotangent(atom: ir.Atom, graph: Graph) -> bool:
    """Whether it is one number of a backward pass that may not be finite, such as the `1 / n` of an empty batch."""
    source = _float_source(atom, graph) if _is_cotangent(atom, graph) else None
    return source is not None and ir.size(source) == 1 and source not in graph.constants


def _follow(eqn: ir.Eqn, operands: Sequence[Zero | None], graph: Graph) -> Sequence[Zero | None]:
    """For each result of `eqn`, the zeros of one flag that it keeps."""
    *_, zero = known = list(filter(None, operands))
    multiplied = multiplies(eqn) or any(other.multiplied for other in known)
    is_zero = [
        own is not None or graph.constant(atom) == 0 or (not zero.masking and graph.terms[atom] is zero.flag)
        for own, atom in zip(operands, eqn.invars)
    ]
    if zero.masking is None:
        kept = dataclasses.replace(zero, multiplied=multiplied)
        return [kept if vanishes else None for vanishes in vanishing_results(eqn, is_zero, graph)]

    is_quotient = eqn.primitive.name == "div" and not graph.constant(eqn.invars[1])
    # An array of flags that this equation reads has its origin here.
    zero = next((other for other in known if other.origin is eqn), zero)
    results: list[Zero | None] = []
    for i, vanishes in enumerate(vanishing_results(eqn, is_zero, graph, trusts_divisors=True)):
        masking = _in_result(eqn, operands, i, graph) if vanishes else None
        # A cotangent is multiplied by the divisor's reciprocal. Any other 0 / 0 must stay NaN.
        if masking and is_quotient and not ir.is_backward(eqn):
            masking = _tested_at_run_time(masking, eqn.outvars[0])
        kept = dataclasses.replace(zero, masking=masking, multiplied=multiplied or is_quotient)
        results.append(kept if masking else None)
    return results


def _in_result(eqn: ir.Eqn, operands: Sequence[Zero | None], result: int, graph: Graph) -> Masking | None:
    name = eqn.primitive.name
    found = [
        placement.across(zero.masking, eqn, position, len(eqn.invars) + result, graph)
        for position, zero in enumerate(operands[:1] if name == "div" else operands)
        if zero and zero.masking
    ]
    if name in PRODUCTS:
        return max(filter(None, found), key=lambda masking: masking.positions, default=None)
    return functools.reduce(lambda a, b: a and b and a.joined(b), found) if found else None


def _tested_at_run_time(masking: Masking, var: ir.Var) -> Masking | None:
    """A value that is zero off the mask on all but odd data. If it is as small as the mask, new code can look."""
    if ir.size(var) != masking.positions:
        return None
    return dataclasses.replace(masking, exceptions=(*masking.exceptions, (var, masking.ties)))
