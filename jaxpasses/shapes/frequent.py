"""Give a size its own program once its padding has cost as much as compiling one would."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable
from typing import Any

from jaxpasses.shapes.programs import Account, CallPlan

MOST_KEPT = 64
# A program is put to use after calls that take this many times as long as it should to compile.
_PATIENCE = 2

# The plan at the exact size and its compilation, which is under way. None if there can be no such plan.
Started = tuple[CallPlan, list[concurrent.futures.Future[Any]]] | None


class Frequent:
    """Its clock counts predicted time, so that all processes of a job, and all runs, switch on the same call."""

    def __init__(self) -> None:
        self._now = 0.0
        self._kept: list[Account] = []
        self._pending: tuple[float, Account, CallPlan, list[concurrent.futures.Future[Any]]] | None = None

    def is_due(self, account: Account) -> bool:
        """Count a call, and say whether `settle` has anything to do."""
        self._now += account.seconds
        account.last_call = self._now
        account.lost += 0.0 if account.exact else account.loss
        pending = self._pending
        return self._now >= pending[0] if pending else account.has_paid

    def settle(self, account: Account, start: Callable[[], Started]) -> None:
        """Begin one compilation, or put to use the one that should have ended. Callers hold a lock."""
        if self._pending is None and account.has_paid:
            started = start()
            account.lost = 0.0 if started else -float("inf")
            self._pending = started and (self._now + _PATIENCE * account.compiling, account, *started)
        elif self._pending and self._now >= self._pending[0]:
            (_, ready, plan, compilations), self._pending = self._pending, None
            # If it failed, the call itself compiles, and raises as jit would.
            concurrent.futures.wait(compilations)
            ready.exact, ready.lost = plan, 0.0
            if len(self._kept) >= MOST_KEPT:
                self._kept.remove(stale := min(self._kept, key=lambda kept: kept.last_call))
                stale.exact = None
            self._kept.append(ready)
