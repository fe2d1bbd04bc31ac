"""Turn each largest group of supported equations into a named call.

    a = sin(x); print(a); b = cos(a) + sin(y)   ->   a = outlined_0(x); print(a); b = outlined_1(a, y)

Legal when no path leads from a group through other equations back into it. Paths follow the order of
effects and ref accesses as well as data.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxpasses import ir
from jaxpasses.passes.outlining.partition import partition
from jaxpasses.rewriting import Offer, Pass, Rule, Site
from jaxpasses.rewriting.wording import plural
from jaxpasses.targets import Target


@dataclasses.dataclass(frozen=True)
class OutlineSubgraphs(Pass):
    """Turn each group of supported equations into a jit named `<name>_0`, `<name>_1` and so on.

    Attributes:
        supported: Says whether an equation may join a group. It sees the equations inside plain jits. If
            it refuses a loop or a cond, it is asked about the equations in their bodies.
        wrap: A decorator for each group's function, such as `jax.checkpoint`. The function takes arrays
            and returns a tuple of arrays, whose shapes and dtypes the decorator must keep.
        name: The start of each call's name.
    """

    supported: Callable[[ir.Eqn], bool]
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None
    name: str = "outlined"

    def __post_init__(self) -> None:
        if not callable(self.supported):
            raise TypeError(f"OutlineSubgraphs: supported must be a function of an equation, not {self.supported!r}")
        if self.wrap is not None and not callable(self.wrap):
            raise TypeError(f"OutlineSubgraphs: wrap must be a decorator, such as jax.checkpoint, not {self.wrap!r}")

    def _rules(self, target: Target) -> Sequence[Rule]:
        names: set[str] = set()

        def is_new_call(eqn: ir.Eqn) -> bool:
            return eqn.primitive.name == "jit" and eqn.params["name"] in names

        return [Rule(None, functools.partial(self._propose, names), enters=lambda eqn: not is_new_call(eqn))]

    def _propose(self, names: set[str], site: Site) -> Iterator[Offer]:
        graph = site.graph
        supported = [_can_be_outlined(eqn) and bool(self.supported(eqn)) for eqn in graph.eqns]
        for nodes in partition(graph.order, supported):
            name = f"{self.name}_{len(names)}"
            names.add(name)
            eqns = [graph.eqns[node] for node in nodes]
            inputs, outputs = ir.free_variables(eqns), graph.order.escaping(nodes)
            call = functools.partial(self._call, name, eqns, inputs, outputs)
            remark = f"{plural(len(eqns), 'equation')} became the call {name}"
            yield Offer.replaying(call, inputs, remark, at=eqns[0], replaces=nodes, outputs=outputs)

    def _call(
        self, name: str, eqns: Sequence[ir.Eqn], inputs: list[ir.Var], outputs: list[ir.Var], outer: ir.Values
    ) -> Sequence[Any]:
        # Refs are closed over, since JAX refuses arguments that may be the same ref.
        arrays = [var for var in inputs if not ir.is_ref(var)]

        def group(*args: Any) -> tuple[Any, ...]:
            values = ir.Values({**outer, **dict(zip(arrays, args, strict=True))})
            values.replay(eqns)
            return tuple(values.read_all(outputs))

        def call(*args: Any) -> list[Any]:
            results = jax.tree.leaves((self.wrap(group) if self.wrap else group)(*args))
            got = [(jax.typeof(x).shape, str(jax.typeof(x).dtype)) for x in results]
            if got != (want := [(ir.shape(var), str(ir.dtype(var))) for var in outputs]):
                raise TypeError(f"OutlineSubgraphs: wrap changed the results of {name} from {want} to {got}")
            return results

        group.__name__ = group.__qualname__ = call.__name__ = call.__qualname__ = name
        return jax.jit(call)(*outer.read_all(arrays))


def _can_be_outlined(eqn: ir.Eqn) -> bool:
    """A ref is made and ended in one jaxpr: no call can return one, or end its caller's."""
    return not any(map(ir.is_ref, eqn.outvars)) and eqn.primitive.name not in ("freeze", "free_ref")
