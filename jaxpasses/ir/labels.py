"""Give each equation a name that survives compiling, so that a kernel can be traced back to what it stands for."""

from __future__ import annotations

import re

from jaxpasses.ir.bodies import rewrite_bodies
from jaxpasses.ir.build import assemble, constants
from jaxpasses.ir.read import Eqn, Jaxpr

_LABEL = re.compile(r"\beqn_(\d+)_\b")


class Labelled:
    """A program in which each equation lies in a named scope of its own.

    Attributes:
        eqns: By their number, the original equations, each with the body that holds it.
    """

    def __init__(self, program: Jaxpr) -> None:
        self.eqns: list[tuple[Eqn, Jaxpr]] = []
        self._done: dict[object, Jaxpr] = {}
        self.jaxpr = self._label(program)

    def path(self, name: str) -> list[int]:
        """The equation behind one of XLA's names for an operation, after those that hold it."""
        return [int(number) for number in _LABEL.findall(name.partition(";")[0]) if int(number) < len(self.eqns)]

    def _label(self, jaxpr: Jaxpr) -> Jaxpr:
        key = jaxpr.jaxpr, *map(id, jaxpr.consts)
        if key not in self._done:
            eqns = [self._with_label(eqn, jaxpr) for eqn in jaxpr.eqns]
            self._done[key] = assemble(jaxpr.invars, jaxpr.outvars, eqns, jaxpr, consts=constants(jaxpr))
        return self._done[key]

    def _with_label(self, eqn: Eqn, body: Jaxpr) -> Eqn:
        scopes = eqn.source_info.name_stack.extend(f"eqn_{len(self.eqns)}_")
        self.eqns.append((eqn, body))
        eqn = rewrite_bodies(eqn, lambda inner: self._label(inner.jaxpr))
        return eqn.replace(source_info=eqn.source_info.replace(name_stack=scopes))
