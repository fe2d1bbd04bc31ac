"""The price of one rewrite."""

from __future__ import annotations

import dataclasses

# Two passes that win about as much from the same work are told apart by no estimate. The later one keeps it.
MARGIN_OVER_A_RIVAL = 1.3
# Two offers whose own times differ by less than this share are a tie, and the earlier stands.
SHARE_OF_A_TIE = 0.1
# Other code for the same operation must be this many times as fast, since both times are estimates.
MIN_GAIN_OF_AN_ALTERNATIVE = 1.5


@dataclasses.dataclass(frozen=True)
class Gain:
    """Seconds for each run of the rewritten code.

    Attributes:
        saving: The work that it skips, on the data that suits it.
        cost: The work that it adds.
        loss: How much slower it is on the data that suits it least.
        usual: What it wins on usual data, after its costs. The default is what it wins on the best.
        obstacle: Why it gains nothing at any size. A pass that is told to take every chance still takes it.
    """

    saving: float
    cost: float
    loss: float = 0.0
    usual: float | None = None
    obstacle: str = ""

    @staticmethod
    def none(obstacle: str) -> Gain:
        return Gain(0.0, 0.0, obstacle=obstacle)

    @property
    def net(self) -> float:
        """The figure by which offers for the same work are ranked."""
        return self.saving - self.cost if self.usual is None else self.usual

    def pays(self, min_gain: float) -> bool:
        if self.obstacle:
            return not min_gain
        return self.saving > 0 and self.saving >= min_gain * self.cost

    @property
    def is_notable(self) -> bool:
        return self.saving > self.cost

    def shortfall(self) -> str:
        if self.obstacle:
            return self.obstacle
        saving = f"about {format_seconds(self.saving)}" if self.saving >= 1e-9 else "next to nothing"
        return f"too cheap: the rewrite would skip {saving} and itself cost {format_seconds(self.cost)}"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-9:.0f} ns"
