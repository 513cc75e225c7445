"""What a check found, and how it reads."""

from dataclasses import dataclass
from typing import Literal

LOSS_LIMIT = 1e-5
_COLUMNS = ("Batch", "Tokens", "Shared", "Loss", "Loss error", "Gradient error", "Limit", "Result", "Worst parameter")


@dataclass(frozen=True)
class Comparison:
    """One batch. `parameter` is the one whose gradient comes nearest to its limit, or goes furthest beyond it."""

    batch: str
    tokens: int
    loss: float
    loss_error: float
    parameter: str
    gradient_error: float
    gradient_limit: float
    shared: int = 0
    """How many of the `tokens` were not computed, as another document begins with the same."""
    in_fp64: "Comparison | None" = None
    """The same batch again, if its error was beyond a limit by so little that rounding may be the cause."""

    @property
    def passed(self) -> bool:
        if self.in_fp64 is not None:
            return self.in_fp64.passed
        return self.loss_error <= LOSS_LIMIT and self.gradient_error <= self.gradient_limit


@dataclass(frozen=True)
class Verdict:
    status: Literal["exact", "mismatch", "refused", "not checkable"]
    reason: str = ""
    comparisons: tuple[Comparison, ...] = ()
    subject: str = ""
    media: tuple[str, ...] = ()
    """Of "image", "video" and "audio": those that its batches held."""
    ep: int = 1
    """Over how many ranks the routed experts were split for its `comparisons`."""

    @property
    def passed(self) -> bool:
        return self.status == "exact"

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = [self.subject, "", *_table(self.comparisons), ""] if self.comparisons else [self.subject]
        return "\n".join([*lines, f"{self.status.capitalize()}: {self.reason}"]).strip()


def _table(comparisons: tuple[Comparison, ...]) -> list[str]:
    """Plain text, so that no terminal's width cuts a parameter's name."""
    rows: list[tuple[str, ...]] = [_COLUMNS]
    for one in comparisons:
        rows.append(_row(one.batch, one))
        rows += [_row("  again in fp64", one.in_fp64)] if one.in_fp64 else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _row(name: str, one: Comparison) -> tuple[str, ...]:
    result = "MISMATCH" if not one.passed else "rounding" if one.in_fp64 else "ok"
    errors = (f"{error:.1e}" for error in (one.loss_error, one.gradient_error, one.gradient_limit))
    return name, str(one.tokens), str(one.shared), f"{one.loss:.5f}", *errors, result, one.parameter
