"""What a report holds."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxpasses import ir
from jaxpasses.context import Remark


class Snapshot(NamedTuple):
    """A pass that changed the program, and the jaxpr that it returned."""

    pass_name: str
    jaxpr: ir.Jaxpr


@dataclasses.dataclass(frozen=True)
class Compiled:
    """One program as XLA sees it. For a platform that is not present, all but `stablehlo` is None.

    Attributes:
        stablehlo: What JAX hands to XLA.
        hlo: What XLA makes of it.
        flops: XLA's count, in which a loop's body runs once and a cond takes its slowest branch.
        bytes_accessed: Memory traffic, counted in the same way.
        scratch_bytes: The memory for temporary values.
        total_bytes: That and the memory for arguments and results.
    """

    stablehlo: str = dataclasses.field(repr=False)
    hlo: str | None = dataclasses.field(default=None, repr=False)
    flops: float | None = None
    bytes_accessed: float | None = None
    scratch_bytes: int | None = None
    total_bytes: int | None = None


@dataclasses.dataclass(frozen=True)
class Spent:
    """The measured time of one kind of operation on one line, in one call.

    Attributes:
        limit: About the least time in which the machine could do that much arithmetic and move that much memory.
    """

    _place: ir.Place
    operation: str
    seconds: float
    limit: float

    @property
    def source(self) -> str:
        return self._place.source

    @property
    def library(self) -> str:
        return self._place.library


@dataclasses.dataclass(frozen=True)
class Measurement:
    """jit's program and ours, run on the same arguments.

    Attributes:
        jit_seconds, seconds: The time of one call, under jit and under `optimize`.
        jit_bytes, bytes: The memory that XLA sets aside for arguments, results and temporary values.
        difference: How the results differ beyond rounding. Empty if they agree.
        jit_compile_seconds, compile_seconds: The time from the traced function to its compiled program.
        jit_profile, profile: Where the time of a call goes, the longest first. Empty if the profiler was in use.
        paths: For each applied remark whose code decides at run time, which path the data took.
    """

    jit_seconds: float
    seconds: float
    jit_bytes: int
    bytes: int
    difference: str = ""
    jit_compile_seconds: float = 0.0
    compile_seconds: float = 0.0
    jit_profile: Sequence[Spent] = ()
    profile: Sequence[Spent] = ()
    paths: Mapping[Remark, str] = dataclasses.field(default_factory=dict)

    @property
    def speed_up(self) -> float:
        return self.jit_seconds / self.seconds

    @property
    def agrees(self) -> bool:
        return not self.difference


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """What `optimize` does to one function, for one set of arguments.

    Attributes:
        remarks: The rewrites that were applied, and the worthwhile ones that were missed.
        before: The jaxpr that `jax.jit` would compile.
        after: The jaxpr that `optimize` compiles.
        platform: The platform whose costs decided.
        name: The function's name.
        is_optimized: Whether the function is one that `optimize` made. If not, `after` is not what it runs.
        steps: With `details=True`, the jaxpr after each pass that changed it.
        compiled_before: With `details=True`, what XLA makes of `before`.
        compiled_after: The same for `after`.
        compilations: For a function with dynamic shapes, why each of its last programs was compiled.
        measured: With `measure=True`, the times and the memory.
    """

    remarks: list[Remark]
    before: ir.Jaxpr
    after: ir.Jaxpr
    platform: str
    _: dataclasses.KW_ONLY
    name: str = "the function"
    is_optimized: bool = True
    steps: list[Snapshot] = dataclasses.field(default_factory=list)
    compiled_before: Compiled | None = None
    compiled_after: Compiled | None = None
    compilations: Sequence[Remark] = ()
    measured: Measurement | None = None
    _changed_by: Sequence[str] = dataclasses.field(default=(), compare=False)
    # For each missed remark, the work that the rewrite would have saved.
    _held_up: Mapping[Remark, Sequence[ir.Eqn]] = dataclasses.field(default_factory=dict, compare=False)
    _seconds_of_passes: float = dataclasses.field(default=0.0, compare=False)
    # An equation that a derivative took out of an optimized function.
    _inside_derivative: ir.Eqn | None = dataclasses.field(default=None, compare=False)
