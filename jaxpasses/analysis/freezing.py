"""Proofs that a loop has nothing left to do once some flags all have one value."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

import jax.numpy as jnp

from jaxpasses import ir
from jaxpasses.analysis import families
from jaxpasses.analysis.graph import Graph
from jaxpasses.analysis.predicates import Term, Terms
from jaxpasses.analysis.views import Step

# A flag that stays set is made by one of these from its old value.
_LATCHES = frozenset({"and", "max", "min", "mul", "or", "select_n"})
# Of an array whose elements are all one number, these give that number.
_PICKING = frozenset("dynamic_slice reduce_and reduce_max reduce_min reduce_or rev slice tile".split())


@dataclasses.dataclass(frozen=True)
class Freeze:
    """From a trip on which all of `flags` equal `value`, no later trip changes what is read afterwards.

    Attributes:
        eqns: They compute the flags from the body's inputs.
        is_scheduled: Whether those are only slices, counters and constants. If not, the flags stay as they are.
        erasing: The equations that would multiply by a zero or add one, and so might have changed a NaN or a sign.
        needs_plus_zero: Whether a negative zero among the flags could be told from the zero that was assumed.
    """

    flags: ir.Var
    value: int
    eqns: Sequence[ir.Eqn]
    is_scheduled: bool
    erasing: Sequence[ir.Eqn]
    needs_plus_zero: bool


def find_freezes(
    loop: ir.Loop, body: Graph, read: Collection[int], counters: Collection[int], most: int
) -> Iterator[Freeze]:
    """`read` has the numbers of the results that are read, and `counters` those of the carries that only count."""
    for flags in list(dict.fromkeys(_candidates(loop, body)))[:most]:
        eqns = [body.eqns[node] for node in sorted(body.order.ancestors(body.order.producers([flags])))]
        sources = set(ir.free_variables(eqns, [flags]))
        carried = [carry for carry in loop.carries if carry.old in sources and carry.new is not carry.old]
        is_scheduled = all(carry.number in counters for carry in carried)
        reads_slices = not sources.isdisjoint(loop.slices)
        if (reads_slices and not is_scheduled) or not (reads_slices or carried) or (is_scheduled and not loop.is_scan):
            continue
        for value in (0, 1):
            terms = _Assuming(body.jaxpr, body.known_inputs)
            terms.assume(flags, terms.constant(value))
            frozen = {carry.old for carry in loop.carries if terms[carry.new] is terms[carry.old]}
            stays = is_scheduled or all(carry.old in frozen for carry in carried)
            results = [loop.body.outvars[number] for number in read if number not in counters]
            if stays and _are_steady(results, frozen | set(ir.bodies(loop.eqn)[-1].fixed), body, terms):
                yield Freeze(
                    flags, value, eqns, is_scheduled, terms.erasing, not value and _shows_its_sign(flags, body)
                )


def _candidates(loop: ir.Loop, body: Graph) -> Iterator[ir.Var]:
    for carry in loop.carries:
        maker = body.producer(carry.new)
        is_latched = maker and maker.primitive.name in _LATCHES and carry.old in maker.invars
        steers_others = sum(len(body.users(var)) for var in ir.variables([carry.old, carry.new])) > 1
        if is_latched and _may_be_flags(carry.old) and (steers_others or ir.has_dtype(carry.old, jnp.bool_)):
            yield carry.old
    for eqn in reversed(body.eqns):
        operands = {"select_n": eqn.invars[:1], "cond": eqn.invars[:1], "mul": eqn.invars}.get(eqn.primitive.name, ())
        for atom in operands:
            source = body.view(atom, Step.SPREAD).source
            is_flag = body.range(source).is_flag or (eqn.primitive.name == "mul" and source in loop.slices)
            if isinstance(source, ir.Var) and is_flag and _may_be_flags(source):
                yield source


def _shows_its_sign(var: ir.Var, body: Graph) -> bool:
    """Whether anything but products reads a float, so that the sign of its zeros may count."""
    if not ir.has_dtype(var, jnp.floating):
        return False
    users = [user for user in body.users(var) if user.primitive.name != "mul"]
    is_viewed = all(user.primitive.name in families.REARRANGING | families.IDENTICAL for user in users)
    return var in body.order.results or not is_viewed or any(_shows_its_sign(one.outvars[0], body) for one in users)


def _may_be_flags(var: ir.Var) -> bool:
    if ir.has_dtype(var, jnp.float8_e8m0fnu):  # It has no zero.
        return False
    return ir.has_dtype(var, jnp.bool_, jnp.integer, jnp.floating) and ir.size(var) > 0


def _are_steady(results: Sequence[ir.Atom], fixed: set[ir.Var], body: Graph, terms: _Assuming) -> bool:
    """Whether some values are the same on all trips on which the `fixed` inputs are."""
    steady = {terms[var] for var in (*fixed, *body.jaxpr.constvars)}

    def is_steady(atom: ir.Atom) -> bool:
        return isinstance(atom, ir.Literal) or terms[atom] in steady or terms[atom].range.value is not None

    for eqn in body.eqns:
        if all(map(is_steady, eqn.invars)):
            steady.update(terms[var] for var in eqn.outvars)
    return all(map(is_steady, results))


class _Assuming(Terms):
    """The terms of a body in which some values are given. These follow zeros, ones and decided conds too."""

    @functools.cached_property
    def erasing(self) -> list[ir.Eqn]:
        return []

    def _of_results(self, eqn: ir.Eqn) -> list[Term]:
        name, args = eqn.primitive.name, [self[atom] for atom in eqn.invars]
        numbers = [arg.range.value if ir.size(atom) else None for arg, atom in zip(args, eqn.invars)]
        if name == "select_n" and numbers[0] in range(len(args) - 1):
            return [args[1 + int(numbers[0] or 0)]]
        if name == "cond" and numbers[0] in range(len(eqn.params["branches"])):
            return self._through(eqn.params["branches"][int(numbers[0] or 0)], args[1:])
        if (name in _PICKING and numbers[0] is not None) or (name == "reduce_sum" and numbers[0] == 0):
            return [args[0]]
        if name in ("mul", "add", "sub", "add_any") and (term := self._by_identity(eqn, args)):
            return [term]
        return super()._of_results(eqn)

    def _by_identity(self, eqn: ir.Eqn, args: Sequence[Term]) -> Term | None:
        name, (result,) = eqn.primitive.name, eqn.outvars
        for own, other in [(0, 1), (1, 0)][: 1 if name == "sub" else 2]:
            number = args[other].range.value
            is_same_shape = ir.shape(eqn.invars[own]) == ir.shape(result) or args[own].uniform
            if (name == "mul" and number == 0) or (number == int(name == "mul") and is_same_shape):
                # Even `x + 0` changes the sign of a zero.
                if ir.has_dtype(result, jnp.inexact) and args[own].range.value is None and not number:
                    self.erasing.append(eqn)
                return args[other] if name == "mul" and number == 0 else args[own]
        return None

    def _through(self, branch: ir.Jaxpr, args: Sequence[Term]) -> list[Term]:
        inner = _Assuming(branch)
        inner.made = self.made
        for var, term in zip(branch.invars, args):
            inner.assume(var, term)
        results = [inner[atom] for atom in branch.outvars]
        self.erasing.extend(inner.erasing)
        return results
