"""Try each contender once, and compare its loss and gradients with the reference's. That also warms it up."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from benchmarks.harness import ranks
from benchmarks.harness.report import Report
from benchmarks.harness.timing import seconds

Value = TypeVar("Value")
OURS = "seqshard"
OUT_OF_MEMORY = "It ran out of memory."


class Outcome(NamedTuple):
    loss: Tensor
    gradients: list[Tensor]


class Limits(NamedTuple):
    loss: float
    """Relative to the loss, or to 1 if that is more."""
    gradient: float
    """Relative L2, for each weight."""


class Unavailable(Exception):
    """A contender cannot run here, for the reason given."""


def require_gpu() -> None:
    if not ranks.ON_GPU:
        raise Unavailable("Its kernels need a GPU.")


def attempt(report: Report, name: str, work: Callable[[], Value], at: str | None = None) -> Value | None:
    """None on every rank, if `work` raised on any. That is reported, and an error of seqshard's fails the case.

    `at` names one of several sizes, at which seqshard too may run out of memory.
    """
    try:
        value, problem = work(), None
    except torch.OutOfMemoryError:
        if name == OURS and at is None:
            raise
        problem = (OUT_OF_MEMORY, False)
    except Unavailable as error:
        problem = (str(error), False)
    except ModuleNotFoundError as error:
        if name == OURS:
            raise
        problem = (f"It needs {error.name}, which is not installed.", (error.name or "").startswith(OURS))
    except Exception as error:
        if name == OURS:
            raise
        problem = (f"It raised {type(error).__name__}: {' '.join(str(error).split())[:400]}", name.startswith(OURS))
    problems = [one for one in ranks.gather(problem) if one]
    if not problems:
        return value
    reason, is_ours = problems[0]
    report.unmeasured(name, reason if at is None else f"At {at}: {reason}")
    if is_ours:
        report.fail(f"{name} could not run.")
    ranks.release_memory()
    return None


def errors_of(actual: Outcome, expected: Outcome) -> list[float]:
    """Of the loss and of the worst gradient, on any rank."""
    pairs = zip(actual.gradients, expected.gradients, strict=True)
    gradient = torch.stack([_relative_error(*pair) for pair in pairs]).max().item()
    loss = abs(actual.loss.item() - expected.loss.item()) / max(abs(expected.loss.item()), 1)
    # torch's max keeps a NaN, and Python's may not.
    return torch.tensor(ranks.gather((loss, gradient))).amax(0).tolist()


def compare(report: Report, name: str, actual: Outcome, expected: Outcome, limits: Limits) -> float:
    """Gives the error of the worst gradient on any rank."""
    loss, gradient = errors_of(actual, expected)
    if not (loss <= limits.loss and gradient <= limits.gradient):
        report.fail(
            f"{name} disagrees with the reference: its loss by {loss:.1e} and its worst gradient by {gradient:.1e}, "
            f"where {limits.loss:g} and {limits.gradient:g} are allowed."
        )
    return gradient


def admit(
    report: Report, steps: Mapping[str, Callable[[], Outcome]], expected: Outcome, limits: Limits
) -> dict[str, float]:
    """The worst gradient of each one that runs."""
    errors = {}
    for name, step in steps.items():
        if (outcome := attempt(report, name, step)) is not None:
            errors[name] = compare(report, name, outcome, expected, limits)
            del outcome
            # A second step is cheap there, and a peer's kernel may yet take the process down.
            again = f"{1e3 * seconds(step):.1f} ms, " if ranks.ON_GPU else ""
            report.progress(f"{name}: {again}worst gradient {errors[name]:.1e}")
    return errors


def _relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    difference = torch.linalg.vector_norm(actual - expected, dtype=torch.float32)
    return difference / torch.linalg.vector_norm(expected, dtype=torch.float32).clamp_min(1e-30)
