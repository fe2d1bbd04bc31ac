"""Why a call cannot run in a bucket, in the user's terms."""

from __future__ import annotations

import dataclasses
import os
import re
import sysconfig
import traceback

import jax
import numpy as np

from jaxpasses import ir
from jaxpasses.shapes.padding import NoExactRule

_NOT_THE_USERS = tuple(
    os.path.dirname(path) + os.sep for path in (jax.__file__, np.__file__, os.path.dirname(__file__))
)

# By a pattern in the user's line or in the error.
_SPELLINGS = {
    r"\blen\(": "x.shape[0] for len(x)",
    r"\brange\(|\bfor\b.*\bin\b": "lax.scan or lax.fori_loop for a Python loop, and jnp.arange(n) for range(n)",
    r"\*\* *\(?-|\*\* *\(?\d*\.|\b(math|np|numpy)\.\w+\(": "jax.numpy on the size, as in 1 / jnp.sqrt(n)",
    r"\b(int|float)\(": "n itself, or jnp.asarray(n, dtype), for int(n) and float(n)",
    r"\b(min|max)\(.*inconclusive": "jax.core.min_dim or max_dim on sizes",
    r"divide evenly|Cannot divide|padding argument": "a spec such as '4*k', if the size is always such a multiple",
    r"inconclusive|\b(min|max)\(": "constraints=, such as ['n >= 8', 'n <= 1024'], to settle a comparison of sizes",
}
_USUAL = "x.shape[0] for len(x), lax.scan for a loop over range(n), and jax.numpy for arithmetic on a size"


@dataclasses.dataclass(frozen=True)
class PaddingObstacle:
    """`cause` reads on from the user's line, which is `source`. It names no size, so that it is reported once."""

    source: str
    cause: str

    def __str__(self) -> str:
        return f"at {self.source}, {self.cause}"


def from_error(error: Exception, origin: str) -> PaddingObstacle:
    """For a failure to trace with symbolic sizes, or to erase them."""
    if isinstance(error, NoExactRule):
        return PaddingObstacle(error.source, f"{error.operation} has no exact rule on a padded axis")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame.filename)]
    source, line = (f"{frames[-1].filename}:{frames[-1].lineno}", frames[-1].line or "") if frames else (origin, "")
    message = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
    spelling = next((text for pattern, text in _SPELLINGS.items() if re.search(pattern, f"{line} {message}")), None)
    spelling = spelling or (None if line or not frames else _USUAL)
    advice = f". Use {spelling}" if spelling else ""
    return PaddingObstacle(source, f"{f'`{line}`' if line else 'the code'} needs a fixed size ({message}){advice}")


def _is_users(file: str) -> bool:
    in_standard_library = file.startswith(sysconfig.get_path("stdlib")) and "site-packages" not in file
    return not file.startswith(_NOT_THE_USERS) and not in_standard_library


def from_difference(eqn: ir.Eqn | None, origin: str) -> PaddingObstacle:
    """For a trace at one size that is not the symbolic trace."""
    source = ir.source(eqn) if eqn else "unknown"
    operation = eqn.params.get("name", eqn.primitive.name) if eqn else "the result"
    if operation == "dot_general":
        cause = "as when einsum picks its order by size. Give it two operands at a time, or optimize=False"
    else:
        cause = (
            "as when a value that the function closes over has changed, or after a Python test on a size, such as"
            " `if n == 1`. Use jnp.where or lax.cond on jnp.asarray(n)"
        )
    return PaddingObstacle(
        origin if source == "unknown" else source, f"{operation} differs from that of other sizes, {cause}"
    )
