"""What a pass knows about its target, and how it reports."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
from absl import logging

from jaxpasses import ir

_PLATFORM_ALIASES = {"cuda": "gpu", "rocm": "gpu"}


@dataclasses.dataclass(frozen=True)
class Remark:
    """One rewrite that was applied, or a worthwhile one that was missed.

    Attributes:
        source: The user's "file:line". If no code of the user's led there, it is the library's.
        library: The line of the installed package that made the operation, if one did.
    """

    pass_name: str
    applied: bool
    message: str
    source: str
    library: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass
class Context:
    """The second argument of every pass.

    Attributes:
        platform: "cpu", "gpu" or "tpu". "cuda" and "rocm" become "gpu".
        device_count: How many devices the program runs on.
        strict: Whether a NaN that is multiplied by an exact zero must survive.
        remarks: What passes have reported so far.
        differentiable: Whether the result may still be differentiated. `optimize` runs its passes
            after every derivative has been taken, and so sets this to False.
        pass_name: The name that new remarks carry.
    """

    platform: str = dataclasses.field(default_factory=jax.default_backend)
    device_count: int = 1
    strict: bool = False
    remarks: list[Remark] = dataclasses.field(default_factory=list)
    _: dataclasses.KW_ONLY
    differentiable: bool = True
    pass_name: str = "pass"
    # Whether the program is one step of a loop that its caller holds.
    _in_callers_loop: bool = dataclasses.field(default=False, repr=False, compare=False)
    # The passes that run with this one.
    _pipeline: Sequence[object] = dataclasses.field(default=(), repr=False, compare=False)
    # For each missed rewrite, the work that it would have saved.
    _held_up: dict[Remark, list[ir.Eqn]] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    # For each applied rewrite with a price, the share of the program's time that it saves at best.
    _savings: dict[Remark, float] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.platform, str):
            raise TypeError(f"platform must be a name such as 'cpu', 'gpu' or 'tpu', not {self.platform!r}")
        name = self.platform.strip().lower()
        self.platform = _PLATFORM_ALIASES.get(name, name)

    def applied(self, eqn: ir.Eqn, message: str) -> None:
        """Report a rewrite of `eqn`."""
        self._add(eqn, message, applied=True)

    def missed(self, eqn: ir.Eqn, message: str) -> None:
        """Report why a worthwhile rewrite of `eqn` was not made."""
        self._add(eqn, message, applied=False)

    def _add(
        self, eqn: ir.Eqn, message: str, applied: bool, holds_up: Sequence[ir.Eqn] = (), saving: float | None = None
    ) -> None:
        place = ir.place(eqn)
        remark = Remark(self.pass_name, applied, message, place.source, place.library)
        if not applied:
            self._held_up.setdefault(remark, []).extend([eqn, *holds_up])
        elif saving is not None:
            self._savings[remark] = self._savings.get(remark, 0.0) + saving
        outcome = "applied" if applied else "missed"
        logging.vlog(1, "jaxpasses: %s %s at %s: %s", outcome, remark.pass_name, remark.source, remark.message)
        self.remarks.append(remark)


def without_repeats(remarks: list[Remark]) -> list[Remark]:
    """Passes run several times, and meet again what they missed before."""
    last_applied = {(remark.pass_name, remark.source): i for i, remark in enumerate(remarks) if remark.applied}
    standing = [r for i, r in enumerate(remarks) if r.applied or i > last_applied.get((r.pass_name, r.source), -1)]
    return list(dict.fromkeys(standing))
