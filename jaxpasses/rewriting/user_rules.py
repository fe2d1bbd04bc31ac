"""`rule`, which makes a pass of a user's function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis.graph import Graph
from jaxpasses.rewriting import alternatives
from jaxpasses.rewriting.answers import Refusal, Rewrite
from jaxpasses.rewriting.offers import Hazard, Miss, Note, Offer, Proposal
from jaxpasses.rewriting.passes import Pass
from jaxpasses.rewriting.rules import Rule, Site
from jaxpasses.targets import Target
from jaxpasses.targets.gain import MIN_GAIN_OF_AN_ALTERNATIVE

Proposer = Callable[[ir.Eqn, Graph], Rewrite | Sequence[Rewrite] | Refusal | None]


def rule(*primitives: Any, speed_only: bool = False) -> Callable[[Proposer], UserPass]:
    """Make a pass of a function `(eqn, graph)` that returns a `Rewrite`, a `Refusal` or None.

    The function is shown each equation of the given primitives, in every loop, cond and call. It may also return
    a list of `Rewrite`s that all keep the result. The fastest is then taken, if it clearly beats the original.

    Args:
        *primitives: Names such as "pow", or primitives such as `jax.lax.pow_p`.
        speed_only: Whether the rule keeps every result. Such a rule is treated like the default passes: it is
            repeated with them, run after an outer derivative, and left out with a warning if it fails.
    """
    listed = [one for group in primitives for one in (group if isinstance(group, list | tuple | set) else [group])]
    names = [getattr(one, "name", one) for one in listed]
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f'rule() needs the names of primitives, as in @rule("pow"), not {primitives!r}')
    if speed_only not in (True, False):
        raise TypeError(f"speed_only must be True or False, not {speed_only!r}")
    return lambda propose: UserPass(frozenset(name.strip() for name in names), propose, bool(speed_only))


class UserPass(Pass):
    """The pass that `rule` makes."""

    def __init__(self, primitives: frozenset[str], propose: Proposer, speed_only: bool) -> None:
        self.__name__ = getattr(propose, "__name__", type(propose).__name__)
        try:
            inspect.signature(propose).bind("eqn", "graph")
        except TypeError as error:
            raise TypeError(f"the rule {self.__name__} must take (eqn, graph): {error}") from None
        self.__doc__ = propose.__doc__
        self._primitives, self._propose, self.speed_only = primitives, propose, speed_only

    def __repr__(self) -> str:
        return self.__name__

    @property
    def _name(self) -> str:
        return self.__name__

    def _rules(self, target: Target) -> Sequence[Rule]:
        return [
            Rule.for_each(
                self._primitives, self._checked_proposal, min_gain=MIN_GAIN_OF_AN_ALTERNATIVE, inside_first=True
            )
        ]

    def _lost_callback(self, before: ir.Jaxpr, after: ir.Jaxpr) -> Note | None:
        """A rule that may change results may also mean to drop a callback."""
        return super()._lost_callback(before, after) if self.speed_only else None

    def _checked_proposal(self, eqn: ir.Eqn, site: Site) -> Proposal | list[Offer]:
        answer, graph = self._propose(eqn, site.graph), site.graph
        if answer is None:
            return None
        if isinstance(answer, Refusal):
            return Miss(answer.reason)
        if isinstance(answer, Rewrite):
            return Offer(*self._checked(answer, eqn, graph))
        if isinstance(answer, list | tuple) and all(isinstance(one, Rewrite) for one in answer):
            return [alternatives.priced(eqn, *self._checked(one, eqn, graph), graph, Hazard.NONE) for one in answer]
        raise TypeError(f"{self._place(eqn)} must return a Rewrite, a list of them, a Refusal or None, not {answer!r}")

    def _checked(self, rewrite: Rewrite, eqn: ir.Eqn, graph: Graph) -> tuple[ir.Jaxpr, list[ir.Atom], str]:
        """Its code, its inputs and its remark."""
        inputs = [rewrite.inputs] if isinstance(rewrite.inputs, ir.Atom) else list(rewrite.inputs)
        for atom in inputs:
            if not _is_at_hand(atom, eqn, graph):
                raise TypeError(f"{self._place(eqn)} gave the input {atom!r}, which is no value that precedes it")
        code = ir.trace_at(eqn, functools.partial(self._results, rewrite.fun, eqn), inputs, lower=True)
        if added := {effect for effect in code.effects if not hasattr(effect, "input")} - set(eqn.effects):
            raise TypeError(f"{self._place(eqn)} adds the effect {added.pop()}; a rewrite can add none")
        return code, inputs, str(rewrite.remark or "rewritten")

    def _results(self, fun: Any, eqn: ir.Eqn, *args: Any) -> list[Any]:
        results = [jnp.asarray(result) for result in jax.tree.leaves(fun(*args))]
        if len(results) != len(eqn.outvars):
            raise TypeError(f"{self._place(eqn)} must give {len(eqn.outvars)} results, not {len(results)}")
        return [self._fitted(result, var, eqn) for result, var in zip(results, eqn.outvars)]

    def _fitted(self, result: jax.Array, var: ir.Var, eqn: ir.Eqn) -> jax.Array:
        """Elementwise primitives broadcast, so a rewrite that ignores an operand may lack its axes."""
        shape, dtype = ir.shape(var), ir.dtype(var)
        stretches = result.ndim in (0, len(shape)) and all(n in (1, m) for n, m in zip(result.shape, shape))
        if result.dtype != dtype and result.weak_type and jnp.result_type(result, dtype) == dtype:
            result = result.astype(dtype)
        if result.dtype != dtype or not stretches:
            raise TypeError(f"{self._place(eqn)} gives {jax.typeof(result)} in the place of {var.aval}")
        missing = tuple(ir.varying_axes(var) - ir.varying_axes(ir.Var(jax.typeof(result))))
        result = jax.lax.pcast(result, missing, to="varying") if missing else result
        return result if result.shape == shape else jnp.broadcast_to(result, shape)

    def _place(self, eqn: ir.Eqn) -> str:
        return f"the rule {self.__name__}, for the {eqn.primitive.name} at {ir.source(eqn)},"


def _is_at_hand(atom: object, eqn: ir.Eqn, graph: Graph) -> bool:
    if not isinstance(atom, ir.Var):
        return isinstance(atom, ir.Literal)
    if atom in graph.order.node_of:
        return graph.order.node_of[atom] < graph.order.node(eqn)
    return atom in graph.jaxpr.invars or atom in graph.jaxpr.constvars
