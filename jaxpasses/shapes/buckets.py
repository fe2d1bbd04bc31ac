"""The sizes that are allowed, and those to which they are padded."""

from __future__ import annotations

import ast
import dataclasses
import itertools
import numbers
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from jaxpasses.shapes import expressions
from jaxpasses.shapes.expressions import Expression
from jaxpasses.shapes.specs import Solution

_COMPARE = {"<=": operator.le, ">=": operator.ge, "==": operator.eq}
# `jax.export` has no strict comparisons.
_SPELLINGS = {ast.LtE: ("<=", 0), ast.GtE: (">=", 0), ast.Eq: ("==", 0), ast.Lt: ("<=", -1), ast.Gt: (">=", 1)}


# For each name, the least size of its bucket and the bucket.
Ranges = Mapping[str, tuple[int, int]]

_NARROWEST = 4


def halved(bounds: tuple[int, int], size: int) -> tuple[int, int]:
    """The part of a bucket that holds `size`. A wide bucket is cut at a power of two, and another in the middle."""
    least, most = bounds
    if most - least < _NARROWEST:
        return bounds
    middle = 2 ** ((most - 1).bit_length() - 1) if most > 2 * least else (least - 1 + most) // 2
    return (least, middle) if size <= middle else (middle + 1, most)


def default_buckets() -> Iterator[int]:
    """Few while padding is cheap. From 256 on, less than a third of a bucket is padding."""
    yield from (4, 32, 128)
    for power in itertools.count(7):
        yield from (2 << power, 3 << power)


@dataclasses.dataclass(frozen=True)
class Constraint:
    text: str
    left: Expression
    relation: str
    right: Expression

    @property
    def names(self) -> frozenset[str]:
        return self.left.names | self.right.names

    def holds(self, sizes: Mapping[str, int]) -> bool:
        return bool(_COMPARE[self.relation](self.left.at(sizes), self.right.at(sizes)))

    def __str__(self) -> str:
        return f"{self.left} {self.relation} {self.right}"


def _parse_constraint(text: Any) -> Iterator[Constraint]:
    if not isinstance(text, str):
        raise TypeError(f"a constraint must be a string such as 'n <= 1024', not {text!r}")
    try:
        tree = expressions.syntax_tree(text)
        if not isinstance(tree, ast.Compare) or any(type(op) not in _SPELLINGS for op in tree.ops):
            raise ValueError("it needs one of <=, >=, <, > and ==")
        sides = list(map(expressions.from_tree, [tree.left, *tree.comparators]))
    except ValueError as error:
        raise ValueError(f"the constraint {text!r} must read like 'n <= 1024': {error}") from None
    for left, op, right in zip(sides, tree.ops, sides[1:]):
        relation, shift = _SPELLINGS[type(op)]
        if shift:
            right = Expression("+" if shift > 0 else "-", (right, Expression(1)))
        yield Constraint(text.strip(), left, relation, right)


def _parse_buckets(sizes: Any, name: str) -> tuple[int, ...]:
    listed = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    listed = list(listed) if isinstance(listed, Iterable) else [listed]
    if not listed or not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in listed):
        raise ValueError(f"the buckets of {name} must be positive whole numbers such as [64, 256], not {sizes!r}")
    return tuple(sorted({int(size) for size in listed}))


class Limits:
    """`constraints=` and `buckets=`, for the dimensions `names`."""

    def __init__(self, constraints: Any, buckets: Any, names: Collection[str]) -> None:
        if isinstance(constraints, str) or not isinstance(constraints, Iterable):
            constraints = [] if constraints is None else [constraints]
        self._constraints = [one for text in constraints for one in _parse_constraint(text)]
        self._buckets: dict[str, tuple[int, ...]] = {}
        self._common: tuple[int, ...] = ()
        if isinstance(buckets, Mapping):
            self._buckets = {str(name).strip(): _parse_buckets(sizes, name) for name, sizes in buckets.items()}
        elif buckets is not None:
            self._common = _parse_buckets(buckets, "every dimension")
        used = {name: f"the constraint {one.text!r}" for one in self._constraints for name in one.names}
        for name, user in (used | dict.fromkeys(self._buckets, "buckets")).items():
            if name not in names:
                known = (
                    f"The specs name {', '.join(sorted(names))}."
                    if names
                    else "Name it in a spec, as in {'x': 'n, _'}."
                )
                raise ValueError(f"{user} names the dimension {name!r}, which dynamic does not. {known}")

    def constraints(self, names: Collection[str]) -> list[Constraint]:
        return [one for one in self._constraints if one.names <= {*names}]

    def check(self, solution: Solution) -> None:
        for one in self.constraints(solution.sizes):
            if not one.holds(solution.sizes):
                found = " and ".join(map(solution.describe, sorted(one.names)))
                raise ValueError(f"the constraint {one.text!r} does not hold for {found}")
        for name, size in solution.sizes.items():
            if (given := self._given(name)) and size > given[-1]:
                raise ValueError(f"{solution.describe(name)} is past its last bucket, {given[-1]}")

    def _given(self, name: str) -> tuple[int, ...]:
        return self._buckets.get(name, self._common)

    def is_given(self, name: str) -> bool:
        return bool(self._given(name))

    def _largest(self, name: str) -> int | None:
        """The bound that a constraint such as `n <= 1024` sets."""
        bounds = [
            limit.at({})
            for one in self._constraints
            for own, limit, relation in [(one.left, one.right, "<="), (one.right, one.left, ">=")]
            if own == Expression(name) and not limit.names and one.relation in (relation, "==")
        ]
        return min(bounds, default=None)

    def ranges(self, name: str) -> Iterator[tuple[int, int]]:
        """The least and the largest size of each bucket."""
        least, largest = 1, self._largest(name)
        for bucket in self._given(name) or default_buckets():
            if largest is not None and bucket >= largest:
                yield least, largest
                return
            yield least, bucket
            least = bucket + 1

    def range_of(self, name: str, size: int) -> tuple[int, int]:
        return next(found for found in self.ranges(name) if size <= found[1])

    def ranges_to_compile(self, name: str, size: int) -> list[tuple[int, int]]:
        """All that a size can reach if there is a last one, and otherwise those up to `size`."""
        ranges = self.ranges(name)
        if not self._given(name) and self._largest(name) is None:
            ranges = itertools.takewhile(lambda found: found[0] <= size, ranges)
        own = self.constraints([name])
        return [(a, b) for a, b in ranges if any(all(one.holds({name: n}) for one in own) for n in range(a, b + 1))]
