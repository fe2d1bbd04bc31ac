"""The arguments of one call, split as `jax.jit` splits them."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax

# An argument's position, or its keyword.
Place = int | str


class Parameters:
    """A function's parameters, and which of them its jit options make static or donate."""

    def __init__(self, fun: Callable[..., Any], jit_options: Mapping[str, Any]) -> None:
        try:
            signature = inspect.signature(fun)
        except (TypeError, ValueError):  # as for some functions written in C
            signature = inspect.signature(lambda *args, **kwargs: None)
        self.kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
        by_position = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.positional = [name for name, kind in self.kinds.items() if kind in by_position]
        self.static = self._places(jit_options.get("static_argnums"), jit_options.get("static_argnames"))
        self.donated = self._places(jit_options.get("donate_argnums"), jit_options.get("donate_argnames"))

    def _places(self, numbers: Any, names: Any) -> frozenset[Place]:
        """Given only one of the two, jit infers the other."""
        places = {*_listed(numbers), *_listed(names)}
        if numbers is None or names is None:
            places = {place for pair in enumerate(self.positional) if places & {*pair} for place in pair} | places
        return frozenset(places)

    def of_kind(self, kind: Any) -> str | None:
        return next((name for name, own in self.kinds.items() if own == kind), None)

    def name_of(self, place: Place) -> str:
        if isinstance(place, str):
            return place
        extra = place - len(self.positional)
        return self.positional[place] if extra < 0 else f"{self.of_kind(inspect.Parameter.VAR_POSITIONAL)}[{extra}]"

    def split(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        """Raises TypeError if a leaf is no array."""
        form, given, leaves = self.flatten(args, kwargs)
        return Call(self, form, given, leaves, tuple(map(jax.typeof, leaves)))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Form, dict[Place, Any], list[Any]]:
        """The call's form, the arguments that are not static, and their leaves."""
        given, static = self.separate(args, kwargs)
        leaves, tree = jax.tree.flatten(list(given.values()))
        return Form(tuple(given), tree, static), given, leaves

    def separate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[Place, Any], frozenset[Any]]:
        """The arguments that are not static, and those that are, as a key."""
        given: dict[Place, Any] = dict(enumerate(args))
        if kwargs:
            given.update(sorted(kwargs.items()))
        if not self.static:
            return given, frozenset()
        static = {}
        for place in self.static:
            place = place + len(args) if isinstance(place, int) and place < 0 else place
            if place in given:
                static[place] = given.pop(place)
        return given, frozenset((place, type(value), value) for place, value in static.items())


def _listed(option: Any) -> list[Any]:
    return [] if option is None else [option] if isinstance(option, (int, str)) else list(option)


@dataclasses.dataclass(frozen=True)
class Form:
    """All of a call but its arrays."""

    places: tuple[Place, ...]
    tree: Any
    static: frozenset[tuple[Place, type, Hashable]]

    def apply(self, fun: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        given = dict(zip(self.places, self.tree.unflatten(leaves))) | {place: value for place, _, value in self.static}
        keywords = {name: given[name] for name in sorted(place for place in given if isinstance(place, str))}
        return fun(*(given[i] for i in range(len(given) - len(keywords))), **keywords)

    def leaf_places(self) -> Iterator[Place]:
        for place, child in zip(self.places, self.tree.children()):
            yield from [place] * child.num_leaves


@dataclasses.dataclass(slots=True)
class Call:
    parameters: Parameters
    form: Form
    arguments: Mapping[Place, Any]
    leaves: Sequence[Any]
    avals: tuple[Any, ...]

    def leaf_name(self, leaf: int) -> str:
        paths = [
            self.parameters.name_of(place) + jax.tree_util.keystr(path)
            for place, value in self.arguments.items()
            for path, _ in jax.tree.leaves_with_path(value)
        ]
        return paths[leaf]

    def sharding(self, leaf: int) -> Any:
        return getattr(self.leaves[leaf], "sharding", None)
