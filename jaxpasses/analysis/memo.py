"""Let one pass reuse what the last one found out about a jaxpr that it left alone."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from jaxpasses import ir

T = TypeVar("T")

_KNOWN: contextvars.ContextVar[Any] = contextvars.ContextVar("known", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Analyses fill in lazily. They last for one pipeline, so that no other thread or program affects its result."""
    if _KNOWN.get() is not None:
        yield
        return
    token = _KNOWN.set((weakref.WeakKeyDictionary(), {}))
    try:
        yield
    finally:
        _KNOWN.reset(token)


def recall(jaxpr: ir.Jaxpr, key: Any, analyse: Callable[[], T]) -> T:
    """An analysis of one jaxpr, which is dropped with it."""
    if (known := _KNOWN.get()) is None:
        return analyse()
    analyses = known[0].setdefault(jaxpr.jaxpr, {})
    key = key, *map(id, jaxpr.consts)
    if key not in analyses:
        analyses[key] = analyse()
    return analyses[key]


def shared(kind: Callable[[], T]) -> T:
    """One `kind()` for the whole pipeline."""
    if (known := _KNOWN.get()) is None:
        return kind()
    if kind not in known[1]:
        known[1][kind] = kind()
    return known[1][kind]
