"""Find the masks that keep scores out of a softmax."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxpasses import ir
from jaxpasses.analysis import families, views
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.marks import PADDING
from jaxpasses.analysis.masks.bounds import bounds

# A bias this low hides a position whose score is known to be moderate.
MASKING_BIAS = -1e9
# Half of the way up from a hidden score this low, a weight still underflows to zero in any dtype.
_HIGHEST_HIDDEN_SCORE = -1e4
# How many equations to search for where a term comes from.
_FURTHEST_ORIGIN = 64

_VIEWS = families.IDENTICAL | families.REARRANGING
_PASSING_ON = families.FUSIBLE | {"gather", "dynamic_update_slice", "scatter"}


@dataclasses.dataclass(frozen=True)
class ScoreMask:
    """Hides positions along `axis` of `operand`.

    Attributes:
        hidden_when: For a select's predicate, the value that hides. For a bias, None.
        sign: -1 for a bias that is subtracted.
        limit: The highest bias that hides.
        places: For each axis of `operand`, that of the softmax along which it lies, if any.
    """

    operand: ir.Var
    axis: int
    hidden_when: bool | None
    sign: int = 1
    limit: float = MASKING_BIAS
    places: tuple[int | None, ...] = ()

    def shows(self, value: Any) -> Any:
        """Where a value of `operand` hides nothing."""
        if self.hidden_when is not None:
            return (value > 0) ^ self.hidden_when
        return ~(self.sign * value <= _rounded(self.limit, ir.dtype(self.operand)))

    def shown_bounds(self, graph: Graph, chosen: dict[int, Any]) -> tuple[Any, Any]:
        """Where it surely hides nothing, and where it may not. `chosen` is as for `bounds`."""
        first, second = map(self.shows, bounds(self.operand, graph, chosen))
        return first & second, first | second


@dataclasses.dataclass(frozen=True)
class Addend:
    """A term of the hidden scores, which may lift them.

    It is `factor * operand`. With a partner, it is a matrix product that `factor * |operand| * |partner|` bounds.
    """

    operand: ir.Atom
    factor: float
    partner: ir.Atom | None = None


@dataclasses.dataclass(frozen=True)
class Hiding:
    """What keeps hidden scores out of a softmax.

    Attributes:
        floor: But for the addends, hidden scores lie below twice this. They weigh nothing if each row's largest
            score lies above it, and the addends lift them by less than half of the way up to it.
        doubt: The sum with a bias that a large score could outweigh, if the masks count on such a bias.
    """

    masks: tuple[ScoreMask, ...] = ()
    addends: tuple[Addend, ...] = ()
    floor: float = -np.inf
    doubt: ir.Eqn | None = None

    @property
    def operands(self) -> list[ir.Atom]:
        terms = (atom for addend in self.addends for atom in (addend.operand, addend.partner) if atom is not None)
        return [*(mask.operand for mask in self.masks), *terms]


class _Step(NamedTuple):
    """What one equation does to the scores, which are its operand at `position`."""

    position: int
    mask: ScoreMask | None = None
    fill: float | None = None
    addend: Addend | None = None
    factor: float = 1.0


class _Found(NamedTuple):
    """A mask, the equation that applies it, how low it puts a score, and what is added afterwards."""

    mask: ScoreMask
    eqn: ir.Eqn
    level: float
    addends: tuple[Addend, ...]


def find_hiding(scores: ir.Atom, axis: int, graph: Graph, *, reads_all_keys: bool = False) -> Hiding:
    """The masks of a softmax.

    Args:
        reads_all_keys: Whether new code can afford one pass over the queries and keys, to bound their product.
    """
    found, terms = _walk_back(scores, axis, graph, reads_all_keys)
    if not found:
        return Hiding()
    floor = max(one.level for one in found) / 2
    biases = [one for one in found if one.mask.hidden_when is None]
    outweighed = [one for one in biases if "lowest" not in _origins(one.mask.operand, graph)]
    if outweighed and terms is not None:
        return Hiding(tuple(one.mask for one in found), terms, floor)
    # Of scores that have no bound, only the lowest number of their type is sure to hide all.
    sure = [one for one in found if one not in outweighed or "huge" not in _origins(one.mask.operand, graph)]
    if not sure:
        return Hiding(tuple(one.mask for one in found), found[-1].addends, floor, doubt=found[0].eqn)
    masks = (dataclasses.replace(one.mask, limit=_lowest(one.eqn.outvars[0])) for one in sure)
    return Hiding(tuple(masks), sure[-1].addends, floor)


def _walk_back(
    scores: ir.Atom, axis: int, graph: Graph, reads_all_keys: bool
) -> tuple[list[_Found], tuple[Addend, ...] | None]:
    """The masks on the way back from the softmax, and all terms of the scores if each has a bound."""
    found, walked = [], []
    # What is done to the scores after the point that the walk has reached.
    scale, highest_fill = 1.0, -np.inf
    addends: list[Addend] = []
    places: tuple[int | None, ...] = tuple(range(len(ir.shape(scores))))
    while (eqn := graph.producer(scores)) and (step := _step_back(eqn, axis, graph)):
        walked.append(graph.order.node(eqn))
        # Even a select that hides whole rows may raise what an earlier mask had hidden.
        if step.fill is not None:
            highest_fill = max(highest_fill, step.fill * scale)
        level = highest_fill if step.fill is not None else max(highest_fill, MASKING_BIAS * scale)
        # A term that is made from the masked scores, such as their maximum, cannot be bounded beforehand.
        if step.mask and level <= _HIGHEST_HIDDEN_SCORE and not graph.order.between(walked):
            found.append(_Found(dataclasses.replace(step.mask, places=places), eqn, level, tuple(addends)))
        if step.addend:
            addends.append(Addend(step.addend.operand, step.addend.factor * scale))
        scale *= step.factor

        kept = views.kept_axes(eqn, step.position)
        if axis not in kept:
            return found, None
        scores, axis = eqn.invars[step.position], kept.index(axis)
        places = tuple(None if own is None else places[own] for own in kept)
    if eqn is None or graph.order.between([*walked, graph.order.node(eqn)]):
        return found, None
    if eqn.primitive.name == "tanh" and scale < -_HIGHEST_HIDDEN_SCORE / 10:  # a soft cap
        return found, tuple(addends)
    if eqn.primitive.name == "dot_general" and reads_all_keys:
        (summed, _), _ = eqn.params["dimension_numbers"]
        left, right = eqn.invars
        depth = ir.count([ir.shape(left)[axis] for axis in summed])
        return found, (*addends, Addend(left, scale * depth, right))
    return found, None


def _step_back(eqn: ir.Eqn, axis: int, graph: Graph) -> _Step | None:
    name = eqn.primitive.name
    if not graph.order.pure[graph.order.node(eqn)]:
        return None
    if name == "select_n" and (case := hiding_case(eqn, graph)) is not None:
        mask = None if PADDING.is_on(eqn) else _mask(eqn.invars[0], axis, graph, hidden_when=bool(case))
        return _Step(2 - case, mask, fill=graph.constant(eqn.invars[1 + case]))
    if name in ("add", "sub"):
        position, sign = (_scores_in_sum(eqn, graph), 1) if name == "add" else (0, -1)
        if position is None:
            return None
        bias = eqn.invars[1 - position]
        mask = _mask(bias, axis, graph, hidden_when=None, sign=sign) if _may_mask(bias, graph) else None
        return _Step(position, mask, addend=Addend(bias, sign))
    if name in ("mul", "div"):
        return _scaling(eqn, graph)
    if name in _VIEWS or (name == "convert_element_type" and _keeps_low_scores(eqn)):
        return _Step(0)
    return None


def _mask(operand: ir.Atom, axis: int, graph: Graph, *, hidden_when: bool | None, sign: int = 1) -> ScoreMask | None:
    if not isinstance(operand, ir.Var) or is_flat(operand, axis, graph):
        return None
    return ScoreMask(operand, axis, hidden_when, sign)


def is_flat(atom: ir.Atom, axis: int, graph: Graph) -> bool:
    """Whether a value is the same at all positions."""
    return not ir.shape(atom) or axis not in graph.view(atom, views.Step.BROADCAST).axes


def hiding_case(select: ir.Eqn, graph: Graph) -> int | None:
    """The case of a two-way select that is a constant low enough to hide."""
    if len(select.invars) != 3:
        return None
    (result,) = select.outvars
    limit = max(float(_rounded(MASKING_BIAS, ir.dtype(result))), _lowest(result))
    for case, atom in enumerate(select.invars[1:]):
        if (value := graph.constant(atom)) is not None and value <= limit:
            return case
    return None


def _scaling(eqn: ir.Eqn, graph: Graph) -> _Step | None:
    """A product or a quotient with a positive constant."""
    is_product = eqn.primitive.name == "mul"
    for position in (0, 1) if is_product else (0,):
        value = graph.constant(eqn.invars[1 - position])
        if value is not None and 0 < value < np.inf:
            return _Step(position, factor=value if is_product else 1 / value)
    return None


def _scores_in_sum(add: ir.Eqn, graph: Graph) -> int | None:
    """Which operand carries the scores: the one that comes from a product."""
    return next((i for i, atom in enumerate(add.invars) if "dot_general" in _origins(atom, graph)), None)


def _may_mask(bias: ir.Atom, graph: Graph) -> bool:
    """Whether a bias is made from a huge constant, or comes from where we cannot see."""
    origins = _origins(bias, graph)
    return "huge" in origins or ("input" in origins and "dot_general" not in origins)


def _origins(atom: ir.Atom, graph: Graph) -> set[str]:
    """The primitives that a float comes from.

    Beside them stand "input" for an array, "huge" for a very large constant and "lowest" for its type's limit.
    """
    largest = -_lowest(atom)
    seen: set[ir.Eqn] = set()
    origins, stack = set(), [atom]
    while stack and len(seen) < _FURTHEST_ORIGIN:
        atom = stack.pop()
        if not ir.has_dtype(atom, jnp.floating):
            continue
        if (value := graph.constant(atom)) is not None:
            if abs(value) >= 0.99 * -MASKING_BIAS:  # as it rounds in bfloat16
                origins.update(["huge", "lowest"] if abs(value) >= largest else ["huge"])
        elif (eqn := graph.producer(atom)) is None:
            if ir.size(atom) > 1:
                origins.add("input")
        elif eqn.primitive.name == "log":  # of a zero
            origins.update(["huge", "lowest"])
        elif eqn.primitive.name not in _PASSING_ON:
            origins.add(eqn.primitive.name)
        elif eqn not in seen:
            seen.add(eqn)
            stack += eqn.invars
    return origins


def _keeps_low_scores(convert: ir.Eqn) -> bool:
    """An 8-bit float may turn one into NaN, or into a number that is not low at all."""
    return ir.has_dtype(convert.invars[0], jnp.floating) and ir.dtype(convert.outvars[0]).itemsize >= 2


def _lowest(atom: ir.Atom) -> float:
    return float(jnp.finfo(ir.dtype(atom)).min)


def _rounded(bias: float, dtype: np.dtype) -> Any:
    """A bias as it comes out in this dtype. In float16, -1e9 is minus infinity."""
    with np.errstate(over="ignore"):
        return np.float64(bias).astype(dtype)
