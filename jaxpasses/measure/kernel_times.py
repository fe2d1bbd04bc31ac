"""Run a compiled program under JAX's profiler, and add up the time of each of its kernels."""

from __future__ import annotations

import collections
import pathlib
import tempfile
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax


class KernelTimes(NamedTuple):
    """By the name of an instruction, the seconds and the number of its runs in one call."""

    seconds: dict[str, float]
    runs: dict[str, float]


def record(run: Callable[[], object], module: str, calls: int) -> KernelTimes | None:
    """None if the profiler is in use already, since a process has only one."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError:
            return None
        try:
            for _ in range(calls):
                run()
        finally:
            jax.profiler.stop_trace()
        (file,) = pathlib.Path(folder).rglob("*.xplane.pb")
        profile = jax.profiler.ProfileData.from_file(str(file))
    found = KernelTimes(collections.defaultdict(float), collections.defaultdict(float))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about jaxlib's own types
        for name, nanoseconds in _kernels(profile, module):
            found.seconds[name] += nanoseconds / 1e9 / calls
            found.runs[name] += 1 / calls
    return found


def _kernels(profile: Any, module: str) -> Iterator[tuple[str, float]]:
    """A kernel that other threads finish has a second event, at its end."""
    begun, ends = [], {}
    for event in (event for plane in profile.planes for line in plane.lines for event in line.events):
        stats, end = dict(event.stats), event.start_ns + event.duration_ns
        if stats.get("hlo_module") == module and "hlo_op" in stats:
            begun.append((stats["hlo_op"], stats.get("_p"), event.start_ns, end))
        elif "_c" in stats and event.name.startswith("end: "):
            ends[stats["_c"]] = end
    for name, link, start, end in begun:
        yield name, max(end, ends.get(link, end)) - start
