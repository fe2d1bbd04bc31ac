"""How much code the rewrites may add. XLA's time to compile a program grows with its size."""

from __future__ import annotations

import functools

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.targets.model.target import Target

# A chain of choices on many flags would otherwise nest as deep as it is long.
_DEEPEST_BRANCH = 16
# Nesting may move as many equations as the program has, or this many if that is more.
_LEAST_MOVES = 1000

# How many equations one branch may repeat in its further cases.
MOST_COPIES = 64

# A program may double, or grow by this many equations if that is more.
_LEAST_BUDGET = 4000


class Budget:
    """The one budget of growth. A rewrite gets the part of it that equals the share of the time that it can save."""

    def __init__(self, program: ir.Jaxpr, target: Target) -> None:
        self._program, self._target = program, target

    @functools.cached_property
    def _time(self) -> float:
        return self._target.at_worst.timing(self._program).of_body

    @functools.cached_property
    def _size(self) -> int:
        return sum(map(ir.code_size, self._program.eqns))

    def allows_nesting(self, graph: Graph) -> bool:
        """Each level of branches moves the code below it once more, so a long body nests less deep."""
        depth = graph.scope.branch_depth
        return not depth or (depth < _DEEPEST_BRANCH and depth * len(graph.eqns) < max(self._size, _LEAST_MOVES))

    def share(self, seconds: float) -> float:
        return seconds / self._time if self._time else 0.0

    def allowance(self, saving: float) -> float:
        return self.share(saving) * max(self._size, _LEAST_BUDGET)
