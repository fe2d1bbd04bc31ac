"""Where an equation was written: in the user's code, and in the library that it called."""

from __future__ import annotations

import os
import pathlib
import re
import sys
import traceback
from collections.abc import Iterable
from typing import NamedTuple

import jax
from jax.extend import source_info_util

from jaxpasses.ir import private
from jaxpasses.ir.read import Eqn

_OUR_ROOT = os.path.dirname(os.path.dirname(__file__)) + os.sep
_JAX_ROOT = os.path.dirname(jax.__file__) + os.sep
_INSTALLED = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_FRAME = re.compile(r"^(.*?:\d+)(?::\d+)? \(.*\)$", re.MULTILINE)

source_info_util.register_exclusion(_OUR_ROOT)
private.hide_frames_of(_OUR_ROOT)


class Place(NamedTuple):
    """Two frames of a traceback, each as "file:line", or empty if there is none.

    Attributes:
        user: The innermost one that is not in an installed package.
        innermost: The innermost one that is not in JAX.
    """

    user: str = ""
    innermost: str = ""

    @classmethod
    def of_frames(cls, innermost_first: Iterable[str]) -> Place:
        frames = [frame for frame in innermost_first if not frame.startswith(("<frozen", _JAX_ROOT))]
        return cls(next((frame for frame in frames if not _INSTALLED.match(frame)), ""), frames[0] if frames else "")

    @property
    def source(self) -> str:
        return self.user or self.innermost or "unknown"

    @property
    def library(self) -> str:
        """Such as "keras/src/backend/jax/numpy.py:144", or empty if the user's own code made the equation."""
        return _INSTALLED.sub("", self.innermost) if _INSTALLED.match(self.innermost) else ""

    def called_from(self, caller: Place) -> Place:
        """A body's tracebacks end where the body begins, so the equation that holds it has the rest."""
        return Place(self.user or caller.user, self.innermost or caller.innermost)


def place(eqn: Eqn) -> Place:
    # A deep stack takes long to print, and the first frame is often enough.
    first = Place.of_frames(_FRAME.findall(source_info_util.summarize(eqn.source_info)))
    if first.user or not first.innermost:
        return first
    return Place.of_frames(_frames(eqn))


def files(eqn: Eqn) -> list[pathlib.Path]:
    """The files outside JAX whose code made this equation, innermost first."""
    return [pathlib.Path(frame.rpartition(":")[0]) for frame in _frames(eqn)]


def _frames(eqn: Eqn) -> list[str]:
    return _FRAME.findall(source_info_util.summarize(eqn.source_info, sys.maxsize))[::-1]


def source(eqn: Eqn) -> str:
    """The user's "file:line" that made this equation, or else the library's."""
    return place(eqn).source


def shortened(source: str) -> str:
    """A "file:line" without its folders. A library's keeps those within its package."""
    return _INSTALLED.sub("", source) if _INSTALLED.match(source) else os.path.basename(source)


def short_source(eqn: Eqn) -> str:
    return shortened(source(eqn))


def seen_from(eqn: Eqn, holder: Eqn) -> Eqn:
    """An equation of a body, with the traceback that leads to it from outside `holder`."""
    inner, outer = eqn.source_info.traceback, holder.source_info.traceback
    if outer is None:
        return eqn
    return eqn.replace(source_info=eqn.source_info.replace(traceback=outer if inner is None else inner + outer))


def running_line() -> str:
    """The "file:line" of the user's that is being run, or "" if only libraries are on the stack."""
    frames = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None))
    return Place.of_frames(one for one in frames if not one.startswith((_OUR_ROOT, os.path.dirname(os.__file__)))).user
