"""Callbacks and prints, which get arrays of the true shapes and give such arrays back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxpasses import ir
from jaxpasses.shapes import expressions
from jaxpasses.shapes.padding import NoExactRule, Sizes


def _on_true_shapes(eqn: ir.Eqn, sizes: Sizes, callback: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `callback` to take the sizes, and then padded arrays."""
    if eqn.params.get("partitioned") or any(ir.has_dtype(atom, jax.dtypes.extended) for atom in eqn.invars):
        raise NoExactRule.of(eqn, "of shards or keys")
    names, padded = list(sizes.buckets), [sizes.shape(var) for var in eqn.outvars]
    given, returned = ([list(map(expressions.of, ir.shape(a))) for a in side] for side in (eqn.invars, eqn.outvars))

    def wrapped(*args: Any) -> list[Any]:
        true = dict(zip(names, map(int, args)))
        cuts = [tuple(slice(dim.at(true)) for dim in dims) for dims in given]
        results = callback(*(jax.device_put(np.asarray(x)[cut]) for x, cut in zip(args[len(names) :], cuts)))
        results = [np.asarray(result) for result in results or ()]
        expected = [tuple(dim.at(true) for dim in dims) for dims in returned]
        if [result.shape for result in results] != expected:
            raise ValueError(f"the callback must return the shapes {expected}, not {[x.shape for x in results]}")
        return [
            np.pad(x, [(0, size - n) for size, n in zip(shape, x.shape)]) if shape else x
            for x, shape in zip(results, padded)
        ]

    return wrapped


def _callback(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    changed = {"callback": _on_true_shapes(eqn, sizes, eqn.params["callback"])}
    if "result_avals" in eqn.params:
        changed["result_avals"] = tuple(map(sizes.aval, eqn.outvars))  # type: ignore[assignment]
    return ir.bind(eqn, [*map(sizes.scalars.get, sizes.buckets), *operands], **changed)


def _print(eqn: ir.Eqn, sizes: Sizes, operands: list[Any]) -> list[Any]:
    show = _on_true_shapes(eqn, sizes, lambda *args: eqn.primitive.impl(*args, **eqn.params))
    jax.debug.callback(show, *map(sizes.scalars.get, sizes.buckets), *operands, ordered=eqn.params["ordered"])
    return []


RULES = {**dict.fromkeys(["debug_callback", "io_callback", "pure_callback"], _callback), "debug_print": _print}
