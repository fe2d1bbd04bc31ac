"""Ask XLA about a jaxpr, compiled as the user's own call would be."""

from __future__ import annotations

import functools
import time
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.report.findings import Compiled


class Compiler:
    """Compiles jaxprs for `platform` with the donations and shardings of `traced`, each jaxpr once."""

    def __init__(self, traced: jax.stages.Traced, platform: str, device_count: int) -> None:
        self.donated = [argument.donated for argument in jax.tree.leaves(traced.args_info)]
        self._name, self._platform = traced.fun_name, platform
        self._is_present = platform == jax.default_backend()
        self._placed: list[Any] = []
        self._results: list[Any] = []
        if self._is_present and device_count > 1:
            # Only the compiled call knows what became of the options and of the arguments' own shardings.
            call: Any = traced.lower().compile()
            self._placed = call.in_tree.flatten_up_to(call.input_shardings)
            self._results = call.out_tree.flatten_up_to(call.output_shardings)
        self._lowered = functools.cache(self._lower)
        self.executable = functools.cache(self._compile)
        self.seconds: dict[ir.Jaxpr, float] = {}

    def _compile(self, jaxpr: ir.Jaxpr) -> jax.stages.Compiled:
        start = time.perf_counter()
        compiled = self._lowered(jaxpr).compile()
        self.seconds[jaxpr] = time.perf_counter() - start
        return compiled

    def figures(self, jaxpr: ir.Jaxpr) -> Compiled:
        stablehlo = self._lowered(jaxpr).as_text()
        if not self._is_present:
            return Compiled(stablehlo)
        compiled = self.executable(jaxpr)
        work: Any = compiled.cost_analysis() or {}
        memory: Any = compiled.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        # XLA gives a negative count for a program with a call whose cost it does not know.
        flops, traffic = (count if (count := work.get(key, 0.0)) >= 0 else None for key in ("flops", "bytes accessed"))
        scratch = memory.temp_size_in_bytes
        return Compiled(stablehlo, compiled.as_text(), flops, traffic, scratch, scratch + held)

    def _lower(self, jaxpr: ir.Jaxpr) -> jax.stages.Lowered:
        def run(*args: Any) -> list[Any]:
            return ir.evaluate(jaxpr, args)

        run.__name__ = self._name
        # A padded program takes the true sizes first.
        extra = len(jaxpr.in_avals) - len(self.donated)
        options: dict[str, Any] = {"donate_argnums": [extra + i for i, gives in enumerate(self.donated) if gives]}
        if self._placed:
            options |= {"in_shardings": [None] * extra + self._placed, "out_shardings": self._results}
        staged = jax.jit(run, **options).trace(*jaxpr.in_avals)
        if self._is_present:
            return staged.lower()
        return staged.lower(lowering_platforms=("cuda" if self._platform == "gpu" else self._platform,))
