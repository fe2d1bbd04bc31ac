"""Ask XLA about a jaxpr, compiled as the user's own call would be."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.report.findings import Compiled


def compiler(traced: jax.stages.Traced, platform: str, device_count: int) -> Callable[[ir.Jaxpr], Compiled]:
    """A function that compiles jaxprs for `platform` with the donations and shardings of `traced`."""
    arguments = jax.tree.leaves(traced.args_info)
    is_present = platform == jax.default_backend()
    placed: list[Any] = []
    results: list[Any] = []
    if is_present and device_count > 1:
        # Only the compiled call knows what became of the options and of the arguments' own shardings.
        call: Any = traced.lower().compile()
        placed = call.in_tree.flatten_up_to(call.input_shardings)
        results = call.out_tree.flatten_up_to(call.output_shardings)

    def compile_jaxpr(jaxpr: ir.Jaxpr) -> Compiled:
        def run(*args: Any) -> list[Any]:
            return ir.evaluate(jaxpr, args)

        run.__name__ = traced.fun_name
        # A padded program takes the true sizes first.
        extra = len(jaxpr.in_avals) - len(arguments)
        donated = [extra + i for i, argument in enumerate(arguments) if argument.donated]
        options: dict[str, Any] = {"donate_argnums": donated}
        if placed:
            options |= {"in_shardings": [None] * extra + placed, "out_shardings": results}
        staged = jax.jit(run, **options).trace(*jaxpr.in_avals)
        if not is_present:
            return Compiled(staged.lower(lowering_platforms=("cuda" if platform == "gpu" else platform,)).as_text())
        return _figures(staged.lower())

    return compile_jaxpr


def _figures(lowered: jax.stages.Lowered) -> Compiled:
    compiled = lowered.compile()
    work: Any = compiled.cost_analysis() or {}
    memory: Any = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    # XLA gives a negative count for a program with a call whose cost it does not know.
    flops, traffic = (count if (count := work.get(key, 0.0)) >= 0 else None for key in ("flops", "bytes accessed"))
    scratch = memory.temp_size_in_bytes
    return Compiled(lowered.as_text(), compiled.as_text(), flops, traffic, scratch, scratch + held)
