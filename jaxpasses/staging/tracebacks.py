"""Make an error in the user's code read as it does under `jax.jit`."""

from __future__ import annotations

import os

import jax

_OURS, _JAXS = (os.path.dirname(file) + os.sep for file in (os.path.dirname(__file__), jax.__file__))


def drop_own_frames(error: BaseException) -> None:
    """Cut the frames that lead from jaxpasses to the user's code. Like JAX's, they stay if filtering is off.

    Follow it with a bare `raise`, which does not add the current frame again.
    """
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_code.co_filename.startswith((_OURS, _JAXS)):
        entry = entry.tb_next
    if jax.config.jax_traceback_filtering != "off":  # type: ignore[attr-defined]
        error.__traceback__ = entry
