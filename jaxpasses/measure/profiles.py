"""Where a program's measured time goes, by the user's line and by operation, and which paths it took."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from jaxpasses import ir, targets
from jaxpasses.analysis import families
from jaxpasses.context import Remark
from jaxpasses.measure import hlo, kernel_times, racing
from jaxpasses.report.findings import Spent
from jaxpasses.rewriting.wording import plural
from jaxpasses.targets.model.limits import least_seconds

_SECONDS, _MOST_CALLS = 0.3, 10
_NOWHERE = ir.Place()


class Profile:
    """One program's kernels, each with the equations that it stands for."""

    def __init__(
        self, program: ir.Labelled, module: hlo.Module, times: kernel_times.KernelTimes, platform: str
    ) -> None:
        self._program, self._module, self._times = program, module, times
        self._target = targets.for_platform(platform)
        self._own_place = functools.cache(lambda number: ir.place(program.eqns[number][0]))

    @staticmethod
    def of(program: ir.Labelled, executable: Any, run: racing.Runner, seconds: float, platform: str) -> Profile | None:
        """`run` calls `executable`, which is `program` compiled, and takes about so many seconds."""
        text = executable.as_text()
        name = text.split(None, 2)[1].rstrip(",")
        times = kernel_times.record(run, name, calls=min(max(int(_SECONDS / seconds), 1), _MOST_CALLS))
        return Profile(program, hlo.Module(text), times, platform) if times and times.seconds else None

    def spent(self, seconds: float) -> list[Spent]:
        """Kernels run side by side, so their times are scaled to add up to the `seconds` of a call."""
        times: dict[tuple[ir.Place, str], float] = collections.defaultdict(float)
        limits: dict[tuple[ir.Place, str], float] = collections.defaultdict(float)
        for name, time in self._times.seconds.items():
            kernel = self._module.instructions.get(name)
            inner = list(self._module.within(kernel)) if kernel else []
            if kernel is None or any(one.name in self._times.seconds for one in inner):  # a loop or a branch
                continue
            # What XLA has added has no name, and counts for the equation that it leads to.
            named = (self._weights([one, *self._module.within(one)]) for one in self._module.downstream(kernel))
            weights = next(filter(None, named), {})
            for path, weight in weights.items():
                eqn, body = self._program.eqns[path[-1]]
                operation = "copy" if kernel.opcode == "copy" else eqn.primitive.name
                key, share = (self._place(path), operation), weight / sum(weights.values())
                times[key] += time * share
                # A loop that became one kernel does not show its trips, and so counts as at its limit.
                is_loop = any(one.opcode == "while" for one in (kernel, *inner))
                limits[key] += (
                    time * share if is_loop else self._times.runs[name] * least_seconds(eqn, body, self._target)
                )
            if not weights:
                times[_NOWHERE, f"XLA's own {kernel.opcode}"] += time
        scale = seconds / (sum(times.values()) or 1.0)
        found = [Spent(place, name, time * scale, limits[place, name]) for (place, name), time in times.items()]
        return sorted(found, key=lambda one: -one.seconds)

    def _weights(self, instructions: Iterable[hlo.Instruction]) -> dict[tuple[int, ...], float]:
        """The equations of one kernel share its time as their estimates do."""
        weights = {}
        for path in dict.fromkeys(tuple(self._program.path(one.op_name)) for one in instructions):
            if path:
                eqn, body = self._program.eqns[path[-1]]
                estimate = 0.0 if ir.bodies(eqn) else self._target.timing(body).seconds(eqn)
                moving = 0.0 if eqn.primitive.name in families.REARRANGING else self._target.traffic(eqn.outvars) / 4
                weights[path] = estimate + (0.0 if ir.bodies(eqn) else moving) + self._target.element
        return weights

    def _place(self, path: Sequence[int]) -> ir.Place:
        return functools.reduce(lambda caller, number: self._own_place(number).called_from(caller), path, _NOWHERE)

    def what_ran(self, remark: Remark) -> str:
        """How the branches, or else the loops, at the line of a remark ran in one call."""
        for opcode, describe in (("conditional", self._branches), ("while", self._trips)):
            found = [
                one for one in self._module.instructions.values() if one.opcode == opcode and self._is_at(one, remark)
            ]
            if found:
                return describe(found)
        return ""

    def _is_at(self, instruction: hlo.Instruction, remark: Remark) -> bool:
        path = self._program.path(instruction.op_name)
        is_own = bool(path) and self._program.eqns[path[-1]][0].primitive.name in {*ir.LOOPS, "cond"}
        return is_own and self._place(path).source == remark.source

    def _runs(self, computation: str) -> float:
        return max((self._times.runs.get(one.name, 0.0) for one in self._module.computations[computation]), default=0.0)

    def _branches(self, conds: Sequence[hlo.Instruction]) -> str:
        """The original work stands in the slowest branch. A rewrite may add other conds, which only lead to it."""
        reached = [cond for cond in conds if cond.name in self._times.runs]
        if not reached:
            return "its branch was not reached, or ran inside one kernel, where the profiler cannot see"
        times = {cond.name: self._branch_times(cond) for cond in reached}
        longest, total, whole = max(map(max, times.values())), 0.0, 0.0
        for cond in (cond for cond in reached if max(times[cond.name]) == longest):
            total += self._times.runs[cond.name]
            whole += self._runs(cond.calls[times[cond.name].index(longest)])
        if round(whole) >= round(total):
            return f"it skipped nothing: the full work ran in {_of(total, total)}"
        return f"it took a shorter path in {_of(total - whole, total)}"

    def _branch_times(self, cond: hlo.Instruction) -> list[float]:
        """Estimates of what XLA has left in each branch. A loop of chunks counts once."""

        def estimate(computation: str) -> float:
            own = self._module.computations[computation]
            return sum(self._weights([*own, *(inner for one in own for inner in self._module.within(one))]).values())

        return list(map(estimate, cond.calls))

    def _trips(self, loops: Sequence[hlo.Instruction]) -> str:
        trips = [round(self._runs(loop.calls[-1])) for loop in loops]
        if not any(loop.name in self._times.runs for loop in loops):
            return "its loop was not reached, or ran as one kernel, where the profiler cannot see"
        return f"its {'loop' if len(loops) == 1 else 'loops'} made {plural(sum(trips), 'trip')}"


def _of(some: float, total: float) -> str:
    return f"{round(some):,} of {plural(round(total), 'run')}"
