"""The one place that descends into the bodies of calls, loops and branches."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jaxpasses.ir import build, read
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
        carried = carries(self.parent)
        return {position: var for position, var in zip(self.sources, self.jaxpr.invars) if position not in carried}

    @property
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
    parent: str = ""
    # How often it runs for each run of the program, if every branch is taken.
    runs: int = 1
    # The named scopes around it that are not plain strings, and so not the user's.
    names: frozenset[str] = frozenset()

    def enter(self, body: Body) -> Scope:
        name = body.parent.primitive.name
        invariant = frozenset(body.fixed) if name in ("scan", "while") else None
        runs = self.runs * trip_count(body.parent)
        names = self.names.union(name for name in read.named_scopes(body.parent) if type(name) is not str)
        return Scope(invariant, self.branch_depth + (name == "cond"), name, runs, names)


def trip_count(eqn: Eqn) -> int:
    """How often an equation runs its body. For a while loop, a guess."""
    if eqn.primitive.name == "scan":
        return read.count([eqn.params["length"]])
    return 8 if eqn.primitive.name == "while" else 1


def is_branch(eqn: Eqn) -> bool:
    """A cond or switch on a run-time value, as opposed to `lax.platform_dependent`."""
    return eqn.primitive.name == "cond" and "branches_platforms" not in eqn.params


def scan_counts(eqn: Eqn) -> tuple[int, int]:
    """A scan's numbers of constants and carries. Ranks tell them in every release."""
    body = eqn.params["jaxpr"]

    def unstacked(outer: Sequence[Atom], inner: Sequence[Atom]) -> int:
        return sum(len(read.shape(a)) == len(read.shape(b)) for a, b in zip(outer, inner))

    carries = unstacked(eqn.outvars, body.outvars)
    return unstacked(eqn.invars, body.invars) - carries, carries


def while_operands(eqn: Eqn, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Split a while's operands into the test's constants, the body's constants and the carries."""
    test, body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    return list(operands[:test]), list(operands[test : test + body]), list(operands[test + body :])


def scan_operands(eqn: Eqn, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    """Split a scan's operands into constants, carries and stacked inputs."""
    consts, carried = scan_counts(eqn)
    return list(operands[:consts]), list(operands[consts : consts + carried]), list(operands[consts + carried :])


def scan_like(eqn: Eqn, step: Callable[..., Any], start: Any, xs: Any) -> tuple[Any, Any]:
    """A scan with the length, direction and unrolling of `eqn`."""
    return jax.lax.scan(step, start, xs, **{key: eqn.params[key] for key in ("length", "reverse", "unroll")})


def carries(eqn: Eqn) -> dict[int, int]:
    """By the position of each operand that a loop carries, the position of the result that it becomes."""
    name, positions = eqn.primitive.name, range(len(eqn.invars))
    if name not in ("while", "scan"):
        return {}
    carried = while_operands(eqn, positions)[2] if name == "while" else scan_operands(eqn, positions)[1]
    return {position: result for result, position in enumerate(carried)}


def bodies(eqn: Eqn) -> list[Body]:
    name = eqn.primitive.name
    if name not in _BODY_PARAMS:
        return []
    jaxprs = eqn.params["branches"] if name == "cond" else [eqn.params[key] for key in _BODY_PARAMS[name]]
    positions = list(range(len(eqn.invars)))
    sources = [positions[name == "cond" :]] * len(jaxprs)
    if name == "while":
        test, body, carried = while_operands(eqn, positions)
        sources = [test + carried, body + carried]
    return [Body(eqn, index, _closed(jaxpr), source) for index, (jaxpr, source) in enumerate(zip(jaxprs, sources))]


def as_closed(value: Any) -> Jaxpr | None:
    """A parameter as a closed jaxpr, if it is a jaxpr of either kind."""
    return _closed(value) if isinstance(value, (core.Jaxpr, core.ClosedJaxpr)) else None


def _closed(jaxpr: Any) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, core.ClosedJaxpr) else core.ClosedJaxpr(jaxpr, [])


def rewrite_bodies(eqn: Eqn, rewrite: Callable[[Body], Jaxpr]) -> Eqn:
    """Replace each body of `eqn` with one of the same type. Returns `eqn` itself if none changes."""
    old = bodies(eqn)
    if not old:
        return eqn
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
        test, body, carried = while_operands(eqn, operands)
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


def rewrite_everywhere(jaxpr: Jaxpr, rewrite: Callable[[Jaxpr, Scope], Jaxpr]) -> Jaxpr:
    """Apply `rewrite` to `jaxpr`, then to the bodies of what it returns, and so on down.

    A body with several callers is rewritten once and stays shared.
    """
    done: dict[tuple[Any, ...], Jaxpr | None] = {}

    def visit(jaxpr: Jaxpr, scope: Scope) -> Jaxpr:
        key = jaxpr.jaxpr, tuple(map(id, jaxpr.consts)), scope
        if key not in done:
            new = rewrite(jaxpr, scope)
            eqns = [rewrite_bodies(eqn, lambda body: visit(body.jaxpr, scope.enter(body))) for eqn in new.eqns]
            if any(a is not b for a, b in zip(eqns, new.eqns)):
                new = core.ClosedJaxpr(new.jaxpr.replace(eqns=eqns), new.consts)
            done[key] = None if new is jaxpr else new
        return done[key] or jaxpr

    return visit(jaxpr, Scope())
