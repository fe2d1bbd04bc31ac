"""What the table of axes says about one equation."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Hashable, Mapping, Sequence

from jaxpasses import ir

Labels = tuple[int | None, ...]
# Where each of some cut axes lies in a value. None if the value does not have it.
Axes = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True)
class Signature:
    """A label for each dimension of an equation's operands and results, as in einsum.

    Along a label that reaches a result, position `i` of the results depends only on position `i` of the
    operands. A label that reaches no result is reduced over. None marks a dimension whose positions mix
    in some other way, or an operand's that is stretched.

    Attributes:
        blocks: For each label, into how many equal blocks all its dimensions can be cut. A reshape ties
            dimensions of different sizes, and then only blocks correspond.
        inner: For each body, the labels at each place in it. A place is a variable, an operand as
            (equation, number), or a result as (None, number).
        meetings: The labels of every value in the bodies, at any depth.
        mixers: For an unlabelled (result, axis) of a loop or branch, the equation inside that mixes it.
        is_harmless: Whether it may run on fewer positions of the labels that it reduces.
    """

    operands: Sequence[Labels]
    results: Sequence[Labels]
    blocks: Mapping[int, int]
    inner: Sequence[Mapping[Hashable, Labels]] = ()
    meetings: Collection[Labels] = ()
    mixers: Mapping[tuple[int, int], ir.Eqn] = dataclasses.field(default_factory=dict)
    is_harmless: bool = False


def common_blocks(eqn: ir.Eqn, operands: Sequence[Labels], results: Sequence[Labels]) -> dict[int, int]:
    blocks: dict[int, int] = {}
    for atom, names in zip([*eqn.invars, *eqn.outvars], [*operands, *results]):
        for size, name in zip(ir.shape(atom), names):
            if name is not None:
                blocks[name] = math.gcd(blocks.get(name, 0), size if isinstance(size, int) else 1)
    return blocks
