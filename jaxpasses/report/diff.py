"""Two jaxprs as one listing, an equation to a line.

JAX's own printer renames every later variable when an equation is added, so a diff of its text is all noise.
Here equations are matched by what they compute and where they were written, and the matched ones share names.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import string
import textwrap
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from jaxpasses import ir

Kind = Literal["same", "moved", "added", "removed"]

_MOST_LISTED = 8
_LONGEST_PARAMETER = 48


class Line(NamedTuple):
    kind: Kind
    depth: int
    text: str
    source: str
    is_equation: bool


@dataclasses.dataclass(eq=False)
class _Value:
    """A variable in one use of its jaxpr. Results get their names when they are first printed."""

    type: str
    name: str = ""


@dataclasses.dataclass(eq=False)
class _Entry:
    """An equation, or the first or last line of a body. `path` names the bodies around it."""

    path: tuple[str, ...]
    operation: str
    results: Sequence[_Value]
    operands: Sequence[_Value]
    source: str = ""
    is_equation: bool = False

    @property
    def key(self) -> Hashable:
        # A loop or a cond is the same one even when its operands have changed.
        types = () if self.operation in ("cond", "scan", "while") else (*self.results, *self.operands)
        return self.operation, self.source, *(value.type for value in types if self.is_equation)


def diff(before: ir.Jaxpr, after: ir.Jaxpr) -> list[Line]:
    """The lines of `after`, with those of `before` that are gone. An equation that changed its body has moved."""
    old, new = _listing(before), _listing(after)
    origins: dict[_Entry, _Entry] = {}
    _match(old, new, origins, lambda entry: (entry.path, entry.key))
    _match([e for e in old if e.is_equation], new, origins, lambda entry: entry.key)

    names = _names()
    for entry in old:
        _name(entry, names)
    for entry, match in origins.items():
        if len(entry.results) == len(match.results):
            for value, was in zip(entry.results, match.results):
                value.name = was.name
    for entry in new:
        _name(entry, names)
    return [_line(entry, kind) for entry, kind in _merged(old, new, origins)]


def _match(
    old: Sequence[_Entry], new: Sequence[_Entry], origins: dict[_Entry, _Entry], key: Callable[[_Entry], Hashable]
) -> None:
    """Pair up the entries that are still single and have equal keys, first with first."""
    taken, waiting = set(origins.values()), collections.defaultdict[Hashable, collections.deque](collections.deque)
    for entry in old:
        if entry not in taken:
            waiting[key(entry)].append(entry)
    for entry in new:
        if entry not in origins and (queue := waiting.get(key(entry))):
            origins[entry] = queue.popleft()


def _merged(old: list[_Entry], new: list[_Entry], origins: dict[_Entry, _Entry]) -> Iterator[tuple[_Entry, Kind]]:
    """A removed entry follows the kept one before it, once any new body around that one has ended."""
    followers: dict[_Entry | None, list[_Entry]] = {match: [] for match in origins.values()}
    latest: list[_Entry] = []
    for entry in old:
        if entry in followers:
            latest = followers[entry]
        else:
            latest.append(entry)
    waiting: list[_Entry] = []
    for entry in new:
        if waiting and len(entry.path) <= len(waiting[0].path):
            yield from ((gone, "removed") for gone in waiting)
            waiting = []
        match = origins.get(entry)
        yield entry, "added" if match is None else "same" if match.path == entry.path else "moved"
        waiting += followers.get(match, ())
    yield from ((gone, "removed") for gone in waiting)


def _listing(jaxpr: ir.Jaxpr) -> list[_Entry]:
    return list(_body(ir.flatten(jaxpr, differentiable=False), (), "inputs", {}, ""))


def _body(
    jaxpr: ir.Jaxpr, path: tuple[str, ...], label: str, given: dict[ir.Var, _Value], where: str
) -> Iterator[_Entry]:
    """Inputs that are `given` keep the names that they have outside."""
    values = dict(given)

    def define(variables: Sequence[ir.Var]) -> list[_Value]:
        fresh = [_Value(_type(var), "_" * ir.is_dropped(var)) for var in variables]
        values.update(zip(variables, fresh))
        return fresh

    def read(atom: ir.Atom) -> _Value:
        return values[atom] if isinstance(atom, ir.Var) else _Value(_type(atom), _literal(atom))

    yield _Entry(path, label, define([var for var in (*jaxpr.invars, *jaxpr.constvars) if var not in given]), [], where)
    path = (*path, label)
    for eqn in jaxpr.eqns:
        bodies, source = ir.bodies(eqn), ir.source(eqn)
        fixed = [{var: read(atom) for var, atom in body.fixed.items()} for body in bodies]
        passed_on = {id(value) for inputs in fixed for value in inputs.values()}
        is_index = eqn.primitive.name == "cond"
        operands = [v for v in map(read, eqn.invars[: 1 if is_index else None]) if is_index or id(v) not in passed_on]
        yield _Entry(path, _operation(eqn), define(eqn.outvars), operands, source, is_equation=True)
        for body, inputs in zip(bodies, fixed):
            yield from _body(body.jaxpr, (*path, eqn.primitive.name), _label(body), inputs, source)
    yield _Entry(path, "return", [], list(map(read, jaxpr.outvars)), where)


def _label(body: ir.Body) -> str:
    if body.parent.primitive.name == "cond":
        return f"branch {body.index}"
    return "body" if body.gives_results else "test"


def _type(atom: ir.Atom) -> str:
    return str(ir.aval(atom).str_short(short_dtypes=True))


def _literal(atom: ir.Literal) -> str:
    if ir.shape(atom) or not ir.has_dtype(atom, np.number, np.bool_):
        return "constant"
    return str(np.asarray(atom.val, ir.dtype(atom)))


def _operation(eqn: ir.Eqn) -> str:
    """The primitive, with the parameters that the types do not already show."""
    if ir.bodies(eqn):
        return eqn.primitive.name
    shown = [
        f"{name}={textwrap.shorten(str(value), _LONGEST_PARAMETER, placeholder='…')}"
        for name, value in eqn.params.items()
        if name not in ("shape", "new_sizes", "sizes")
        and _is_plain(value)
        and value not in ((), "")
        and value is not False
    ]
    return eqn.primitive.name + (f"[{' '.join(shown)}]" if shown else "")


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else isinstance(value, (int, float, str))


def _names() -> Iterator[str]:
    for length in itertools.count(1):
        yield from map("".join, itertools.product(string.ascii_lowercase, repeat=length))


def _name(entry: _Entry, names: Iterator[str]) -> None:
    for value in entry.results:
        value.name = value.name or next(names)


def _line(entry: _Entry, kind: Kind) -> Line:
    results = _listed([f"{value.name}:{value.type}" for value in entry.results])
    operands = _listed([value.name for value in entry.operands])
    parts = (results, "=" * bool(results), entry.operation) if entry.is_equation else (entry.operation, results)
    text = " ".join(filter(None, [*parts, operands]))
    return Line(kind, len(entry.path), text, entry.source * entry.is_equation, entry.is_equation)


def _listed(items: list[str]) -> str:
    if len(items) > _MOST_LISTED:
        items = [*items[: _MOST_LISTED - 2], f"…{len(items) - _MOST_LISTED + 2} more"]
    return " ".join(items)
