"""Choose passes and their options by timing them on the user's own arguments."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from jaxpasses import ir, passes
from jaxpasses.context import Context
from jaxpasses.explain import explain
from jaxpasses.measure import comparing, racing
from jaxpasses.optimize import optimize, unbind, unwrap
from jaxpasses.passes.spellings.registry import SPELLINGS
from jaxpasses.pipeline import AnyPass, Pipeline, name_of
from jaxpasses.staging.calls import Parameters
from jaxpasses.targets import format_seconds

# A candidate must win by this much, or noise would choose.
_MARGIN = 1.03
_SECONDS_PER_RACE = 1.0

_ALTERNATIVES: dict[type, list[dict[str, Any]]] = {
    passes.CompactLanes: [{"chunk": 4}, {"chunk": 16}, {"chunk": 64}, {"max_share": 1.0}, {"min_gain": 1.0}],
    passes.FoldTransposes: [{"max_rows": 16}],
    passes.FunctionalizeConds: [{"min_gain": 32.0}, {"min_gain": 0.5}],
    passes.TransposeKVCache: [{"order": "bhsd"}, {"order": "bhds"}],
    passes.WindowAttention: [{"windows": [16 << i for i in range(10)]}, {"windows": [64, 256, 1024, 4096]}],
}


class Passes(tuple[AnyPass, ...]):
    """Passes that print as the code that makes them, given `from jaxpasses import passes`."""

    def __repr__(self) -> str:
        return f"[{', '.join(map(_as_code, self))}]"


def _as_code(one: Any) -> str:
    if getattr(passes, type(one).__name__, None) is not type(one):
        return name_of(one)
    changed = {f.name: value for f in dataclasses.fields(one) if (value := getattr(one, f.name)) != f.default}
    options = (f"{key}={name_of(value) if callable(value) else repr(value)}" for key, value in changed.items())
    return f"passes.{type(one).__name__}({', '.join(options)})"


def tune(fun: Callable[..., Any], budget: float = 60, **options: Any) -> Callable[..., Passes]:
    """Make a function that takes the arguments of `fun` and returns the fastest passes for them.

    Each candidate is compiled, checked against jit's results, and timed beside the best so far. Progress goes
    to standard error. No passes at all, which is plain jit, is among the candidates.

    Args:
        fun: A function without effects. An optimized one keeps its options, and its passes are the start.
        budget: The seconds to spend. jit and the starting passes are timed however long that takes.
        **options: Any keyword of `optimize`. Donated arguments are copied for each run.
    """
    if not callable(fun):
        raise TypeError(f"tune() needs a function, not {fun!r}")
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real) or not budget > 0:
        raise ValueError(f"budget must be a positive number of seconds, not {budget!r}")

    def tuned(*args: Any, **kwargs: Any) -> Passes:
        if args and isinstance(args[-1], Context):
            raise TypeError("tune(fun) is not a pass. Call it with the arguments of fun: passes=tune(fun)(*args)")
        function, args = unbind(fun, args)
        plain, own = unwrap(function)
        return _Search(plain, own | options, args, kwargs, time.perf_counter() + budget).run()

    return tuned


class _Search:
    """Changes one choice at a time, and keeps each change that is faster."""

    def __init__(
        self, fun: Callable[..., Any], options: dict[str, Any], args: Any, kwargs: Mapping[str, Any], deadline: float
    ) -> None:
        self._start = Pipeline.create(options.pop("passes", None), strict=False, verify=False)
        self._fun, self._options, self._args, self._kwargs, self._deadline = fun, options, args, kwargs, deadline
        self._programs: set[int] = set()
        self._best, self._best_passes = self._compile(self._start.required), self._start.required
        racing.refuse_effects(ir.open_deferred_call(self._best.trace(*args, **kwargs).jaxpr)[0], "tune()", "Tune")
        self._call = Parameters(fun, options).split(args, kwargs)

    def run(self) -> Passes:
        self._is_new(self._best)
        run = self._runner(self._best)
        self._expected, _ = run()
        _say(f"jax.jit takes {format_seconds(run()[1])}")
        # Where they are as fast, the starting passes win: other arguments may give them more to skip.
        longest = self._try("the starting passes", self._start.passes, margin=1 / _MARGIN)
        if len(self._programs) == 1:
            _say("the starting passes give jit's program")
        for label, index, replacement in self._changes():
            if time.perf_counter() + longest > self._deadline:
                _say("the budget is spent")
                break
            chosen = list(self._so_far)
            chosen[index] = replacement
            longest = max(longest, self._try(label, chosen, margin=_MARGIN))
        best = Passes(one for one in self._best_passes if one is not None)
        _say(f"the fastest is passes={best!r}")
        return best

    @property
    def _so_far(self) -> Sequence[Any]:
        """Until something beats jit, changes are made to the starting passes."""
        return self._best_passes if len(self._best_passes) == len(self._start.passes) else self._start.passes

    def _changes(self) -> Iterator[tuple[str, int, Any]]:
        """First for the passes that had something to say about this function, then for the others."""
        report = explain(self._compile(self._start.passes))(*self._args, **self._kwargs)
        remarks, primitives = report.remarks, ir.primitives_within(report.before)
        remarked, applied = {r.pass_name for r in remarks}, {r.pass_name for r in remarks if r.applied}
        optional = [(i, one) for i, one in enumerate(self._start.passes) if one not in self._start.required]
        for index, one in optional:
            if name_of(one) in applied - {"Simplify"}:
                yield f"without {name_of(one)}", index, None
        for index, one in sorted(optional, key=lambda pair: name_of(pair[1]) not in remarked):
            if isinstance(one, passes.Respell):
                variants = self._respellings(one, index, primitives)
            else:
                variants = (dataclasses.replace(one, **change) for change in _ALTERNATIVES.get(type(one), ()))  # type: ignore[type-var]
            yield from ((_as_code(changed).removeprefix("passes."), index, changed) for changed in variants)

    def _respellings(self, start: passes.Respell, index: int, primitives: Collection[str]) -> Iterator[Any]:
        """Each spelling that might apply is forced, and then forbidden. What has won stays."""
        for name in (one.name for one in SPELLINGS if any(name in primitives for name in one.primitives)):
            for option in ("prefer", "avoid"):
                best = self._so_far[index] or start
                yield dataclasses.replace(best, **{option: (*getattr(best, option), name)})

    def _compile(self, chosen: Sequence[Any]) -> Any:
        return optimize(self._fun, passes=[one for one in chosen if one is not None], **self._options)

    def _is_new(self, candidate: Any) -> bool:
        program = hash(candidate.lower(*self._args, **self._kwargs).as_text())
        is_new = program not in self._programs
        self._programs.add(program)
        return is_new

    def _try(self, label: str, chosen: Sequence[Any], margin: float) -> float:
        """Returns the time that trying took."""
        start, candidate = time.perf_counter(), self._compile(chosen)
        if (self._speed_up(label, candidate) if self._is_new(candidate) else 1.0) > margin:
            self._best, self._best_passes = candidate, tuple(chosen)
        return time.perf_counter() - start

    def _speed_up(self, label: str, candidate: Any) -> float:
        run = self._runner(candidate)
        if difference := comparing.difference(run()[0], self._expected):
            _say(f"{label}: rejected, because {difference}")
            return 0.0
        length = min(_SECONDS_PER_RACE, (self._deadline - time.perf_counter()) / 8)
        seconds, speed_up = racing.race(run, self._runner(self._best), length, self._deadline)
        own, best = map(format_seconds, (seconds, seconds * speed_up))
        _say(f"{label}: {own} against {best} for the best so far, {speed_up:.2f}x its speed")
        return speed_up

    def _runner(self, candidate: Any) -> racing.Runner:
        call = self._call
        donated = [place in call.parameters.donated for place in call.form.leaf_places()]
        return racing.runner(functools.partial(call.form.apply, candidate), call.leaves, donated)


def _say(message: str) -> None:
    print(f"tune: {message}", file=sys.stderr, flush=True)
