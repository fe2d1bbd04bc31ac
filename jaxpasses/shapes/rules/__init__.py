"""How each family of primitives runs on padded arrays.

A rule gets the equation, the sizes and the padded operands. Its results may have any amount of padding.
"""

from __future__ import annotations

from typing import Any

from jaxpasses import ir
from jaxpasses.shapes.padding import Sizes
from jaxpasses.shapes.rules import callbacks, indexing, layout, matrices, mixing, windows

_RULES = {**callbacks.RULES, **indexing.RULES, **layout.RULES, **matrices.RULES, **mixing.RULES, **windows.RULES}


def apply(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    return _RULES.get(eqn.primitive.name, mixing.by_labels)(eqn, sizes, operands)
