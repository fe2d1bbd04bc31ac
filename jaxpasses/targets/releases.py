"""What holds only for some releases of XLA. Each fact names the releases on which it was seen."""

from __future__ import annotations

import jaxlib.version

from jaxpasses.targets.target import Target

_RELEASE = jaxlib.version.__version_info__


def overwrites_own_update(target: Target) -> bool:
    """Whether a write that stands beside a reshape may run in place, though its update reads the same buffer.

    `dynamic_update_slice(x, x[:-1], [1])[None]` then repeats `x[0]`. Seen on 0.10.2 and 0.11.1, and not on 0.12.2.
    """
    return target.platform == "cpu" and _RELEASE < (0, 12, 2)


def copies_around_branches(target: Target) -> bool:
    """Whether a buffer stays in place only if the first branch passes it through and one other writes it.

    Seen on 0.10.2, and not on 0.12.2.
    """
    return _RELEASE < (0, 12, 2)
