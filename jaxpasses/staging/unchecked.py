"""A warm call with dynamic shapes leaves it to jit to check its arguments. If they have changed, jit traces."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

_CHECKED = object()
# `_CHECKED`, or the owner of the exact function that is being called unchecked.
_STATE: contextvars.ContextVar[object] = contextvars.ContextVar("state", default=None)


class OtherCall(Exception):
    """A call that skipped its checks has turned out to differ from those that a program was made for."""


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Anything may be traced inside."""
    token = _STATE.set(_CHECKED)
    try:
        yield
    finally:
        _STATE.reset(token)


def require_checked() -> None:
    """For the start of a bucket's trace."""
    if _STATE.get() is not _CHECKED:
        raise OtherCall


def call_without_tracing(owner: object, jitted: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """For an exact function, which others may trace at any time. Its trace starts with `require_allowed(owner)`."""
    token = _STATE.set(owner)
    try:
        return jitted(*args, **kwargs)
    finally:
        _STATE.reset(token)


def require_allowed(owner: object) -> None:
    if _STATE.get() is owner:
        raise OtherCall
