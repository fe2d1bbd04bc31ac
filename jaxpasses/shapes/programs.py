"""A bucket's compiled program, and how a call of one size runs in it."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.experimental.layout import Format

from jaxpasses import ir
from jaxpasses.analysis import effects
from jaxpasses.shapes import transfer
from jaxpasses.shapes.obstacles import Obstacle

# By the number of a leaf, the three shapes for `transfer.resize`.
Resizes = Mapping[int, tuple[transfer.Shape, ...]]


def listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


@dataclasses.dataclass
class Program:
    """One bucket's program. `jitted` takes the true sizes, the values of `floats`, and the padded leaves."""

    buckets: Mapping[str, int]
    floats: Sequence[ir.Var]
    symbolic: ir.Jaxpr
    erased: ir.Jaxpr
    jitted: Any
    donated: frozenset[int]
    is_compiled: bool = False

    @property
    def scalar_count(self) -> int:
        return len(self.buckets) + len(self.floats)

    def lower(self, leaves: Sequence[Any]) -> Any:
        def like(aval: Any, leaf: Any = None) -> Any:
            sharding = getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None
            return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)

        avals, count = self.erased.in_avals, self.scalar_count
        return self.jitted.lower(*map(like, avals[:count]), *map(like, avals[count:], leaves))

    @functools.cached_property
    def is_harmless(self) -> bool:
        """Whether it surely ends and leaves no trace, even at a size for which it is the wrong program."""
        loops = any(eqn.primitive.name == "while" for eqn in ir.walk(self.symbolic))
        return not self.donated and not loops and all(map(effects.is_pure, self.erased.eqns))


@dataclasses.dataclass(frozen=True, slots=True)
class Launch:
    """How arguments of one size enter a program."""

    program: Program
    scalars: Sequence[Any]
    pads: Resizes

    def __call__(self, leaves: Sequence[Any]) -> list[Any]:
        padded, donated = list(leaves), self.program.donated
        with jax.transfer_guard("allow"):
            for leaf, shapes in self.pads.items():
                padded[leaf] = transfer.resize(leaves[leaf], *shapes, may_stay_on_host=leaf not in donated)
            results = self.program.jitted(*self.scalars, *padded)
        for leaf in donated & self.pads.keys():
            # Donating the padded copy stands for donating the argument.
            if isinstance(leaves[leaf], jax.Array) and padded[leaf] is not leaves[leaf] and padded[leaf].is_deleted():
                leaves[leaf].delete()
        return list(results)

    @property
    def padding(self) -> float:
        """The share of the dynamic arguments' elements that is padding."""
        used, held = (sum(math.prod(shapes[i]) for shapes in self.pads.values()) for i in (0, 1))
        return 1 - used / held if held else 0.0

    @contextlib.contextmanager
    def head_start(self, leaves: Sequence[Any]) -> Iterator[list[Any] | None]:
        """Let XLA work while Python confirms the size. Gives the results, if it is safe to compute them already."""
        if self.program.is_compiled:
            yield self(leaves) if self.program.is_harmless and not self.program.floats else None
            return
        lowered, settings = self.program.lower(leaves), ir.trace_settings()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            # Settings may be local to this thread. If the other does not compile, or fails, the call itself does.
            pool.submit(lambda: ir.trace_settings() is settings and lowered.compile())
            yield None


@dataclasses.dataclass(frozen=True, slots=True)
class Plan:
    """How calls of one size run. Without a launch they run at that exact size."""

    summary: str
    obstacle: Obstacle | None = None
    launch: Launch | None = None
    trims: Resizes = dataclasses.field(default_factory=dict)
    tree: Any = None
    # The layouts that the user asked for, which trimming would lose.
    layouts: Mapping[int, Any] = dataclasses.field(default_factory=dict)

    def finish(self, results: list[Any]) -> Any:
        with jax.transfer_guard("allow"):
            for leaf, shapes in self.trims.items():
                results[leaf] = transfer.resize(results[leaf], *shapes)
            for leaf, layout in self.layouts.items():
                results[leaf] = jax.device_put(results[leaf], Format(layout, results[leaf].sharding))
        return self.tree.unflatten(results)
