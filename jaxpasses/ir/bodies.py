"""The one place that descends into the bodies of calls, loops and branches."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxpasses.ir import build, read
from jaxpasses.ir.loops import Loop, trip_count
from jaxpasses.ir.read import Atom, Eqn, Jaxpr, Var

# The parameters that hold a body. Other primitives' jaxprs (a scatter's combiner, a Pallas kernel)
# obey rules of their own and are left alone.
_BODY_PARAMS = {
    "cond": ("branches",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "scan": ("jaxpr",),
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
    "closed_call": ("call_jaxpr",),
    "eval_jaxpr": ("call_jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}
# These run their one body once, on their operands as they are.
CALLS = frozenset(_BODY_PARAMS) - {"cond", "while", "scan", "shard_map"}


@dataclasses.dataclass(frozen=True)
class Body:
    """A nested jaxpr. `sources` gives, for each of its inputs, the position of the operand that feeds it."""

    parent: Eqn
    index: int
    jaxpr: Jaxpr
    sources: Sequence[int]

    @property
    def gives_results(self) -> bool:
        """False for the test of a while loop."""
        return self.parent.primitive.name != "while" or self.index == 1

    @functools.cached_property
    def readers(self) -> dict[int, Var]:
        """By the position of each operand that is not carried, the input that gets it, or its slices or shards."""
        loop = Loop.of(self.parent)
        carried = {carry.position for carry in loop.carries} if loop else ()
        return {position: var for position, var in zip(self.sources, self.jaxpr.invars) if position not in carried}

    @functools.cached_property
    def fixed(self) -> dict[Var, Atom]:
        """The inputs that always equal an operand, with that operand."""
        pairs = ((var, self.parent.invars[position]) for position, var in self.readers.items())
        return {var: atom for var, atom in pairs if read.shape(var) == read.shape(atom)}


@dataclasses.dataclass(frozen=True)
class Scope:
    """Where a jaxpr stands in the program."""

    # In a loop's body, the inputs that are the same on every iteration; elsewhere None.
    invariant: frozenset[Var] | None = None
    branch_depth: int = 0
    # How often it runs for each run of the program, if every branch is taken.
    runs: int = 1
    # Whether it is the whole program, and one step of a loop that its caller holds.
    in_callers_loop: bool = False

    def enter(self, body: Body) -> Scope:
        name = body.parent.primitive.name
        invariant = frozenset(body.fixed) if name in ("scan", "while") else None
        runs = self.runs * trip_count(body.parent)
        return Scope(invariant, self.branch_depth + (name == "cond"), runs)


def is_branch(eqn: Eqn) -> bool:
    """A cond or switch on a run-time value, as opposed to `lax.platform_dependent`."""
    return eqn.primitive.name == "cond" and "branches_platforms" not in eqn.params


def bodies(eqn: Eqn) -> list[Body]:
    name = eqn.primitive.name
    if name not in _BODY_PARAMS:
        return []
    jaxprs = eqn.params["branches"] if name == "cond" else [eqn.params[key] for key in _BODY_PARAMS[name]]
    positions = list(range(len(eqn.invars)))
    sources = [positions[1:] if name == "cond" else positions] * len(jaxprs)
    if name == "while":
        test, body, carried, _ = Loop(eqn).split(positions)
        sources = [test + carried, body + carried]
    return [Body(eqn, index, _closed(jaxpr), source) for index, (jaxpr, source) in enumerate(zip(jaxprs, sources))]


def as_closed(value: Any) -> Jaxpr | None:
    """A parameter as a closed jaxpr, if it is a jaxpr of either kind."""
    return _closed(value) if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)) else None


def _closed(jaxpr: Any) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, [])


def rewrite_bodies(eqn: Eqn, rewrite: Callable[[Body], Jaxpr]) -> Eqn:
    """Replace each body of `eqn` with one of the same type. Returns `eqn` itself if none changes."""
    if eqn.primitive.name not in _BODY_PARAMS:
        return eqn
    old = bodies(eqn)
    new = _within(eqn, lambda: [rewrite(body) for body in old])
    if all(jaxpr is body.jaxpr for jaxpr, body in zip(new, old)):
        return eqn
    return eqn.replace(params={**eqn.params, **_body_params(eqn, new)})


def bind_with_bodies(eqn: Eqn, operands: Sequence[Any], jaxprs: Sequence[Jaxpr]) -> list[Any]:
    """Apply a loop, branch or call with bodies whose shapes may differ from its own."""
    if eqn.primitive.name.startswith("custom_"):
        return build.evaluate(jaxprs[0], operands)  # its derivative rule is for the old shapes
    return build.bind(eqn, operands, **_body_params(eqn, [build.without_constants(jaxpr, eqn) for jaxpr in jaxprs]))


def bind_with_leading(eqn: Eqn, leading: Sequence[Any], operands: Sequence[Any], jaxprs: Sequence[Jaxpr]) -> list[Any]:
    """Apply a cond, while or call with bodies that take the operands `leading` before their own."""
    name, count = eqn.primitive.name, len(leading)
    if name == "optimized":
        return build.bind(eqn, [*leading, *operands], call_jaxpr=jaxprs[0])
    if name == "while":
        test, body, carried, _ = Loop(eqn).split(operands)
        counts = {"cond_nconsts": count + len(test), "body_nconsts": count + len(body)}
        eqn, operands = eqn.replace(params=eqn.params | counts), [*test, *leading, *body, *carried]
    elif isinstance(eqn.params.get("prevent_cse"), tuple):
        eqn = eqn.replace(params=eqn.params | {"prevent_cse": (False,) * count + eqn.params["prevent_cse"]})
    first = name == "cond"
    return bind_with_bodies(eqn, [*operands[:first], *leading, *operands[first:]], jaxprs)


def _body_params(eqn: Eqn, jaxprs: Sequence[Jaxpr]) -> dict[str, Any]:
    if eqn.primitive.name == "cond":
        return {"branches": tuple(jaxprs)}
    return {
        key: jaxpr if isinstance(eqn.params[key], core.ClosedJaxpr) else jaxpr.jaxpr
        for key, jaxpr in zip(_BODY_PARAMS[eqn.primitive.name], jaxprs, strict=True)
    }


def _within(eqn: Eqn, work: Callable[[], list[Jaxpr]]) -> list[Jaxpr]:
    """Code for a shard_map's body can only be traced inside `jax.shard_map`."""
    if eqn.primitive.name != "shard_map":
        return work()
    results: list[Jaxpr] = []
    enter = jax.shard_map(
        lambda: results.extend(work()),
        mesh=eqn.params["mesh"],
        in_specs=(),
        out_specs=None,
        axis_names=eqn.params["newly_manual_axes"],
        check_vma=eqn.params["check_vma"],
    )
    with eqn.ctx.manager:
        jax.eval_shape(enter)
    return results


def rewrite_nested(jaxpr: Jaxpr, rewrite: Callable[[Body], Jaxpr]) -> Jaxpr:
    """`rewrite_bodies` for each equation. Returns `jaxpr` itself if no body changes."""
    changed = {}
    for node in _nesting_nodes(jaxpr.jaxpr):
        if (eqn := rewrite_bodies(jaxpr.eqns[node], rewrite)) is not jaxpr.eqns[node]:
            changed[node] = eqn
    if not changed:
        return jaxpr
    eqns = [changed.get(node, eqn) for node, eqn in enumerate(jaxpr.eqns)]
    return core.ClosedJaxpr(jaxpr.jaxpr.replace(eqns=eqns), jaxpr.consts)


def primitives_within(jaxpr: Jaxpr) -> frozenset[str]:
    """The names of the primitives in a jaxpr and its bodies, at any depth."""
    return _primitives_within(jaxpr.jaxpr)


@read.per_jaxpr
def _primitives_within(jaxpr: core.Jaxpr) -> frozenset[str]:
    inner = (primitives_within(body.jaxpr) for node in _nesting_nodes(jaxpr) for body in bodies(jaxpr.eqns[node]))
    return frozenset(read.nodes_by_primitive(jaxpr)).union(*inner)


@read.per_jaxpr
def _nesting_nodes(jaxpr: core.Jaxpr) -> list[int]:
    nodes = read.nodes_by_primitive(jaxpr)
    return sorted(node for name in nodes.keys() & _BODY_PARAMS.keys() for node in nodes[name])


def rewrite_everywhere(
    jaxpr: Jaxpr, rewrite: Callable[[Jaxpr], Jaxpr], *, only_with: frozenset[str] | None = None
) -> Jaxpr:
    """Apply `rewrite` to `jaxpr`, then to the bodies of what it returns, and so on down.

    A body with several callers is rewritten once and stays shared. One that has none of the primitives
    `only_with`, at any depth, is left alone.
    """
    done: dict[tuple[Any, ...], Jaxpr | None] = {}

    def visit(jaxpr: Jaxpr) -> Jaxpr:
        if only_with and only_with.isdisjoint(primitives_within(jaxpr)):
            return jaxpr
        key = jaxpr.jaxpr, *map(id, jaxpr.consts)
        if key not in done:
            new = rewrite_nested(rewrite(jaxpr), lambda body: visit(body.jaxpr))
            done[key] = None if new is jaxpr else new
        return done[key] or jaxpr

    return visit(jaxpr)
