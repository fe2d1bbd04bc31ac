"""The rates of each platform."""

import os

from jaxpasses.targets.model.rates import Products
from jaxpasses.targets.model.target import Target


def _cores() -> int:
    """As many as XLA's own pool of threads has."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    given = os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or ""
    return int(given) if given.isdecimal() else usable or 1


_TARGETS = {
    "cpu": Target(
        "cpu",
        flop=7e-12,
        element=5e-11,
        byte=2e-11,
        fresh_byte=6e-11,
        kernel=2e-7,
        branch=5e-7,
        call=5e-6,
        products=Products(of_integers=8),
        cores=_cores(),
    ),
    # The rates are the published peaks of an H100 SXM, so that a saving is never overrated. The last three times are
    # assumptions. Nothing was timed.
    "gpu": Target(
        "gpu",
        flop=1 / 495e12,
        element=1 / 33.5e12,
        byte=1 / 3.35e12,
        fresh_byte=1 / 3.35e12,
        kernel=2e-6,
        branch=3e-5,
        call=1e-5,
        products=Products(495 / 1979, 495 / 989, 495 / 67, at_highest_precision=495 / 67, of_integers=495 / 33.5),
    ),
    # Guesses. A product at the highest precision takes six passes.
    "tpu": Target(
        "tpu",
        flop=1e-14,
        element=3e-13,
        byte=1e-12,
        fresh_byte=1e-12,
        kernel=1e-6,
        branch=2e-5,
        call=1e-5,
        products=Products(at_highest_precision=6),
    ),
}


def for_platform(platform: str) -> Target:
    """The costs of a platform. One that we do not know gets the most cautious."""
    return _TARGETS.get(platform, _TARGETS["gpu"])
