"""The result of `explain`, and its text form."""

from __future__ import annotations

import dataclasses
import os

from jaxpasses import ir
from jaxpasses.context import Remark


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `optimize` does to one function, for one set of arguments.

    Attributes:
        remarks: The rewrites that were applied, and the worthwhile ones that were missed.
        before: The jaxpr that `jax.jit` would compile.
        after: The jaxpr that `optimize` compiles.
        platform: The platform whose costs decided.
    """

    remarks: list[Remark]
    before: ir.Jaxpr
    after: ir.Jaxpr
    platform: str

    def __repr__(self) -> str:
        rows = [
            ("applied" if remark.applied else "missed", remark.pass_name, os.path.basename(remark.source))
            for remark in self.remarks
        ]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join([*map(str.ljust, row, widths), remark.message]) for row, remark in zip(rows, self.remarks)]
        if self.after is self.before:
            lines.append(f"Nothing to gain on {self.platform}: the program compiles as under jax.jit.")
        return "\n".join(lines) or "The passes changed the program without a remark."
