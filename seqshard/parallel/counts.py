"""The two token counts of a rank, which every rank derives by the same rule."""

from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class TokenCounts:
    """One entry for each rank of an SP group, or of all replicas."""

    real: tuple[int, ...]
    """What each rank counts in a loss or a statistic, perhaps nothing."""

    @property
    def held(self) -> tuple[int, ...]:
        """The rows that each rank computes and sends: a filler keeps one without a token in the collectives."""
        return tuple(max(count, 1) for count in self.real)

    @property
    def edges(self) -> list[int]:
        """Where each rank's held rows start, and where the last one's end."""
        return [0, *accumulate(self.held)]

    @property
    def total(self) -> int:
        return sum(self.real)

    @property
    def fillers(self) -> int:
        return sum(self.held) - self.total
