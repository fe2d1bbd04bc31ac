"""Index where a program multiplies by a one-hot mask.

Legal for any ids: one that is out of range reads zeros and writes nothing, as its mask is all zero.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from jaxpasses.analysis.marks import ATTENTION_WINDOW
from jaxpasses.passes.zeros.blends import write_blend
from jaxpasses.passes.zeros.hot_sums import index_sum
from jaxpasses.rewriting import Pass, Rule
from jaxpasses.targets import Target


@dataclasses.dataclass(frozen=True)
class IndexOneHots(Pass):
    """Turn products with a one-hot mask into gathers and scatter-adds, and blends with one into writes.

    Attributes:
        min_gain: The work that is skipped must take this many times what indexing does.
    """

    min_gain: float = 2.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "min_gain")

    def _rules(self, target: Target) -> Sequence[Rule]:
        options = {"min_gain": self.min_gain, "avoids": [ATTENTION_WINDOW]}
        return [
            Rule.for_each({"dot_general", "reduce_sum"}, index_sum, **options),
            Rule.for_each({"add", "select_n"}, write_blend, **options),
        ]
