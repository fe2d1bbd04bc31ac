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
from jaxpasses.shapes.obstacles import PaddingObstacle

# The caller waits for this share of a compilation: the trace and the passes. XLA works in the background.
_IN_THE_FOREGROUND = 0.4

# By the number of a leaf, the three shapes for `transfer.resize`.
Resizes = Mapping[int, tuple[transfer.Shape, ...]]


def listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


@dataclasses.dataclass
class Program:
    """One bucket's program, or with no buckets that of one exact size.

    Attributes:
        jitted: Takes a list of the true sizes and the values of `floats`, and then the call's arguments.
        opened: For each argument with a dynamic axis, the number of its first leaf. It is passed as a list of its
            padded leaves. The others are passed as they are, so that only jit looks at their leaves.
    """

    buckets: Mapping[str, int]
    floats: Sequence[ir.Var]
    symbolic: ir.Jaxpr
    erased: ir.Jaxpr
    jitted: Any
    opened: Mapping[int, int]
    donated: frozenset[int]
    is_compiled: bool = False

    @property
    def scalar_count(self) -> int:
        return len(self.buckets) + len(self.floats)

    def lower(self, arguments: Sequence[Any]) -> Any:
        def like(aval: Any, leaf: Any = None) -> Any:
            sharding = getattr(leaf, "sharding", None) if getattr(leaf, "committed", True) else None
            return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)

        avals, count, padded = self.erased.in_avals, self.scalar_count, list(arguments)
        for number, first in self.opened.items():
            padded[number] = list(map(like, avals[count + first :], jax.tree.leaves(arguments[number])))
        return self.jitted.lower(list(map(like, avals[:count])), *padded)

    def compile_aside(self, arguments: Sequence[Any]) -> list[concurrent.futures.Future[Any]]:
        """Compile in another thread, if one can start. If that does not compile, or fails, the call itself does."""
        lowered, settings = self.lower(arguments), ir.trace_settings()
        try:
            pool = concurrent.futures.ThreadPoolExecutor(1)
            # Settings may be local to this thread.
            compilation = pool.submit(lambda: ir.trace_settings() is settings and lowered.compile())
        except RuntimeError:  # The main thread has ended.
            return []
        pool.shutdown(wait=False)
        return [compilation]

    @functools.cached_property
    def is_harmless(self) -> bool:
        """Whether it surely ends and leaves no trace, even at a size for which it is the wrong program."""
        loops = any(eqn.primitive.name == "while" for eqn in ir.walk(self.symbolic))
        return not self.donated and not loops and all(map(effects.is_pure, self.erased.eqns))


@dataclasses.dataclass(frozen=True, slots=True)
class Launch:
    """How arguments of one size enter a program."""

    program: Program
    scalars: list[Any]
    pads: Resizes

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        """Callers allow transfers."""
        padded, donated, copies = list(arguments), self.program.donated, []
        for number, first in self.program.opened.items():
            padded[number] = leaves = jax.tree.leaves(arguments[number])
            for i, leaf in enumerate(leaves):
                if shapes := self.pads.get(first + i):
                    leaves[i] = transfer.resize(leaf, *shapes, may_stay_on_host=first + i not in donated)
                    copies += [(leaf, leaves[i])] if first + i in donated else []
        results: list[Any] = self.program.jitted(self.scalars, *padded)
        for leaf, copy in copies:
            # Donating the padded copy stands for donating the argument.
            if isinstance(leaf, jax.Array) and copy is not leaf and copy.is_deleted():
                leaf.delete()
        return results

    @property
    def padding(self) -> float:
        """The share of the dynamic arguments' elements that is padding."""
        used, held = (sum(math.prod(shapes[i]) for shapes in self.pads.values()) for i in (0, 1))
        return 1 - used / held if held else 0.0

    @contextlib.contextmanager
    def head_start(self, arguments: Sequence[Any]) -> Iterator[list[Any] | None]:
        """Let XLA work while Python confirms the size. Gives the results, if it is safe to compute them already."""
        if not self.program.is_compiled:
            compilations = self.program.compile_aside(arguments)
            yield None
            concurrent.futures.wait(compilations)
        elif self.program.is_harmless and not self.program.floats:
            with jax.transfer_guard("allow"):
                results = self(arguments)
            yield results
        else:
            yield None


@dataclasses.dataclass(eq=False, slots=True)
class Account:
    """Predicted seconds for the calls of one size: for each call, lost in each to padding, and to compile."""

    seconds: float
    loss: float
    compiling: float
    lost: float = 0.0
    last_call: float = 0.0
    exact: CallPlan | None = None

    @property
    def has_paid(self) -> bool:
        return self.lost >= _IN_THE_FOREGROUND * self.compiling


@dataclasses.dataclass(frozen=True, slots=True)
class CallPlan:
    """How calls of one size run. Without a launch they run at that exact size."""

    summary: str
    obstacle: PaddingObstacle | None = None
    launch: Launch | None = None
    trims: Resizes = dataclasses.field(default_factory=dict)
    tree: Any = None
    # The layouts that the user asked for, which trimming would lose.
    layouts: Mapping[int, Any] = dataclasses.field(default_factory=dict)
    # Set if this size may get a program of its own.
    account: Account | None = None

    def run(self, arguments: Sequence[Any], results: list[Any] | None = None) -> Any:
        """`results` are the padded ones, if they are at hand."""
        assert self.launch is not None
        if transfer.is_guarded():
            with jax.transfer_guard("allow"):
                return self.run(arguments, results)
        if results is None:
            results = self.launch(arguments)
        for leaf, shapes in self.trims.items():
            results[leaf] = transfer.resize(results[leaf], *shapes)
        for leaf, layout in self.layouts.items():
            results[leaf] = jax.device_put(results[leaf], Format(layout, results[leaf].sharding))
        return self.tree.unflatten(results)
