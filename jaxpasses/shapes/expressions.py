"""Sizes written in `jax.export`'s syntax, such as "2*n + 1".

A symbolic dimension prints in that syntax, which is the public way to look inside one.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Pow: "^", ast.FloorDiv: "floordiv", ast.Mod: "mod"}
_FUNCTIONS = ("floordiv", "mod", "max", "min")
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "^": operator.pow,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    # Spelled so that they serve integers, NumPy arrays and tracers alike.
    "max": lambda a, b: (a >= b) * a + (a < b) * b,
    "min": lambda a, b: (a <= b) * a + (a > b) * b,
}
_MOST_TRIED = 2**16


@dataclasses.dataclass(frozen=True)
class Expression:
    """A number, a name, or an operator with two operands."""

    head: int | str
    operands: tuple[Expression, ...] = ()

    @functools.cached_property
    def names(self) -> frozenset[str]:
        if self.operands:
            return self.operands[0].names | self.operands[1].names
        return frozenset([self.head] if isinstance(self.head, str) else [])

    def at(self, sizes: Mapping[str, Any]) -> Any:
        """The value, given one for each name."""
        if isinstance(self.head, int):
            return self.head
        if not self.operands:
            return sizes[self.head]
        return _ARITHMETIC[self.head](*(operand.at(sizes) for operand in self.operands))

    def bounds(self, largest: Mapping[str, int]) -> tuple[int, int]:
        """Bounds on the value while each name goes from 1 to its `largest`."""
        is_short = len(self.names) == 1 and self.operands and largest[name := min(self.names)] <= _MOST_TRIED
        if is_short and self.fits(np.int64, largest):
            with np.errstate(divide="ignore"):
                values = self.at({name: np.arange(1, largest[name] + 1)})
            return int(values.min()), int(values.max())
        return self._bounds_from(lambda operand: operand.bounds(largest), largest)

    def fits(self, dtype: Any, largest: Mapping[str, int]) -> bool:
        """Whether no step of the computation can wrap around in this integer type."""
        low, high = self._loose_bounds(largest)
        limits = np.iinfo(dtype)
        return limits.min <= low and high <= limits.max and all(part.fits(dtype, largest) for part in self.operands)

    def _loose_bounds(self, largest: Mapping[str, int]) -> tuple[int, int]:
        return self._bounds_from(lambda operand: operand._loose_bounds(largest), largest)

    def _bounds_from(self, of_operand: Callable[[Expression], Any], largest: Mapping[str, int]) -> tuple[int, int]:
        if isinstance(self.head, int):
            return self.head, self.head
        if not self.operands:
            return 1, largest[self.head]
        left, right = map(of_operand, self.operands)
        if self.head == "mod":
            return min(0, right[0] + 1), max(0, right[1] - 1)
        # The other operators are monotone in each operand, on either side of zero.
        inner = [size for size in (-1, 1) if right[0] < size < right[1]]
        others = [size for size in (*right, *inner) if size or self.head != "floordiv"]
        corners = [_ARITHMETIC[self.head](a, b) for a, b in itertools.product(left, others)]
        return min(corners), max(corners)

    def __str__(self) -> str:
        if not self.operands:
            return str(self.head)
        if self.head in _FUNCTIONS:
            return f"{self.head}({self.operands[0]}, {self.operands[1]})"
        loose = ("+", "-")
        left, right = (
            f"({side})" if side.head in loose and (self.head not in loose or i) else str(side)
            for i, side in enumerate(self.operands)
        )
        return f"{left} {self.head} {right}" if self.head in loose else f"{left}{self.head}{right}"


def syntax_tree(text: str) -> ast.expr:
    """Raises ValueError unless `text` is a Python expression, once `^` stands for a power."""
    try:
        return ast.parse(" ".join(text.replace("^", "**").split()), mode="eval").body
    except SyntaxError:
        raise ValueError(f"{text!r} is not an expression") from None


def from_tree(node: ast.expr) -> Expression:
    match node:
        case ast.Constant(int(number)):
            return Expression(number)
        case ast.Name(name) if name not in _FUNCTIONS:
            return Expression(name)
        case ast.BinOp(_, ast.FloorDiv() | ast.Mod(), ast.Constant(0)):
            pass
        case ast.UnaryOp(ast.USub(), operand):
            return Expression("-", (Expression(0), from_tree(operand)))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return Expression(_OPERATORS[type(op)], (from_tree(left), from_tree(right)))
        case ast.Call(ast.Name(name), [left, right], []) if name in _FUNCTIONS:
            return Expression(name, (from_tree(left), from_tree(right)))
    raise ValueError(f"{ast.unparse(node)!r} is not a size, such as n, 4 or 2*n + 1")


@functools.lru_cache(maxsize=4096)
def parse(text: str) -> Expression:
    return from_tree(syntax_tree(text))


def of(dimension: Any) -> Expression:
    """The expression of a symbolic or static dimension."""
    return parse(str(dimension)) if jax.export.is_symbolic_dim(dimension) else Expression(int(dimension))
