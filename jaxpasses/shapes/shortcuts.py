"""Find a warm call's plan without looking at the arguments that have no dynamic axis.

jit looks at those anyway. If it finds them changed, it traces the plan's program, which then raises `OtherCall`.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.shapes.programs import CallPlan
from jaxpasses.staging.calls import Parameters, Place

# Calls that differ only in the other arguments share a key. Once they have displaced each other so often, it is unused.
_MOST_DROPS = 4


class Shortcuts:
    def __init__(self, parameters: Parameters, most: int) -> None:
        self._parameters, self._most = parameters, most
        self._dynamic: list[Place] = []
        self._plans: dict[Hashable, CallPlan] = {}
        self._drops: collections.Counter[Hashable] = collections.Counter()

    def find(self, args: Any, kwargs: Any) -> tuple[Hashable, CallPlan, list[Any]] | None:
        """The call's key, its plan, and its arguments that are not static."""
        try:
            given, static = self._parameters.separate(args, kwargs)
            plan = self._plans.get(key := self._key(given, static))
        except TypeError:
            return None
        return (key, plan, list(given.values())) if plan else None

    def add(self, args: Any, kwargs: Any, plan: CallPlan) -> None:
        given, static = self._parameters.separate(args, kwargs)
        opened = plan.launch.program.opened if plan.launch else {}
        places = [place for number, place in enumerate(given) if number in opened]
        if not set(places).issubset(self._dynamic) or len(self._plans) + len(self._drops) >= self._most:
            self._plans, self._drops = {}, collections.Counter()
            self._dynamic = list(dict.fromkeys([*self._dynamic, *places]))
        if self._drops[key := self._key(given, static)] < _MOST_DROPS:
            self._plans[key] = plan

    def drop(self, key: Hashable) -> None:
        # An exact function serves many sizes under one key, so a new size is no displacement.
        if (plan := self._plans.pop(key, None)) and plan.launch:
            self._drops[key] += 1

    def _key(self, given: dict[Place, Any], static: Hashable) -> Hashable:
        leaves, tree = jax.tree.flatten([given.get(place) for place in self._dynamic])
        return tuple(given), static, tree, ir.trace_settings(), *map(_type_of, leaves)


def _type_of(leaf: Any) -> Hashable:
    """Quicker than `jax.typeof`. jit checks what it leaves out, such as a weak type."""
    return getattr(leaf, "shape", None), getattr(leaf, "dtype", None), getattr(leaf, "sharding", None)
