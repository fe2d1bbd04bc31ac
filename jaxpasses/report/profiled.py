"""A measured profile, grouped for reading: by line, and by operation."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

from jaxpasses import ir
from jaxpasses.report.findings import Measurement, Spent

K = TypeVar("K", bound=Hashable)

_LEAST_SHARE = 0.02
# A line is called slow if it takes this share of a call, and this many times as long as it must.
_SHARE_OF_A_SLOW_LINE, _FAR_BELOW = 0.1, 8


class Group(NamedTuple):
    """Seconds of a call under jit and under `optimize`. `slowness` is 0 unless it is far from the limit."""

    jit_seconds: float
    seconds: float
    operations: list[str]
    slowness: float


def by_line(measured: Measurement, most: int) -> dict[ir.Place, Group]:
    return _grouped(measured, lambda one: one._place, most)


def by_operation(measured: Measurement, most: int) -> dict[str, Group]:
    return _grouped(measured, lambda one: one.operation, most)


def _grouped(measured: Measurement, key: Callable[[Spent], K], most: int) -> dict[K, Group]:
    sides: dict[K, tuple[list[Spent], list[Spent]]] = collections.defaultdict(lambda: ([], []))
    for side, profile in enumerate((measured.jit_profile, measured.profile)):
        for one in profile:
            sides[key(one)][side].append(one)

    def share(group: Group) -> float:
        return max(group.jit_seconds / measured.jit_seconds, group.seconds / measured.seconds)

    groups = {name: _group(plain, ours, measured) for name, (plain, ours) in sides.items()}
    largest = sorted(groups.items(), key=lambda pair: -share(pair[1]))[:most]
    return {name: group for name, group in largest if share(group) >= _LEAST_SHARE}


def _group(plain: Sequence[Spent], ours: Sequence[Spent], measured: Measurement) -> Group:
    jit_seconds, seconds = (sum(one.seconds for one in side) for side in (plain, ours))
    longest = plain or ours  # The user knows the operations as they were written.
    operations = [one.operation for one in longest[:3] if one.seconds >= longest[0].seconds / 4]
    limit = sum(one.limit for one in ours)
    is_slow = seconds >= _SHARE_OF_A_SLOW_LINE * measured.seconds and 0 < _FAR_BELOW * limit < seconds
    return Group(jit_seconds, seconds, list(dict.fromkeys(operations)), seconds / limit if is_slow else 0.0)
