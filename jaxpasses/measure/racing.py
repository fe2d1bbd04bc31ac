"""Time two programs against each other on the user's own arguments."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.analysis import effects

# Runs a program once, and gives its results and the seconds that it took.
Runner = Callable[[], tuple[Any, float]]

_LEAST_ROUNDS = 3


def runner(program: Callable[[list[Any]], Any], leaves: Sequence[Any], donated: Sequence[bool]) -> Runner:
    """Donated arrays are copied for each run, off the clock."""

    def run() -> tuple[Any, float]:
        own = [x.copy() if gives and isinstance(x, jax.Array) else x for x, gives in zip(leaves, donated, strict=True)]
        jax.block_until_ready(own)
        start = time.perf_counter()
        results = jax.block_until_ready(program(own))
        return results, time.perf_counter() - start

    return run


def race(challenger: Runner, holder: Runner, seconds: float, deadline: float) -> tuple[float, float]:
    """The challenger's time and its speed-up. The two take turns, so that a slow moment hits both.

    It goes on for `seconds`, and until `deadline` if that gives too few rounds.
    """
    rounds: list[tuple[float, float]] = []
    end = time.perf_counter() + seconds
    while not rounds or time.perf_counter() < (end if len(rounds) >= _LEAST_ROUNDS else deadline):
        rounds.append((challenger()[1], holder()[1]))
    return statistics.median(own for own, _ in rounds), statistics.median(other / own for own, other in rounds)


def refuse_effects(jaxpr: ir.Jaxpr, who: str, remedy: str) -> None:
    eqn = effects.first_visible(jaxpr)
    if eqn is not None:
        raise ValueError(
            f"{who} runs the function many times, and would repeat the effect of {eqn.primitive.name} at"
            f" {ir.source(eqn)}. {remedy} a version without it."
        )
