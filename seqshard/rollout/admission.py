"""Decide, alike on the ranks of an SP group, which handoffs are used."""

import warnings
from typing import Any, NamedTuple

import torch.distributed as dist

from seqshard.errors import BatchError
from seqshard.parallel.mesh import Mesh
from seqshard.rollout.counters import Counters
from seqshard.rollout.decoding import filler_step
from seqshard.rollout.handoff import Handoff, Rejection
from seqshard.rollout.origin import Origin
from seqshard.rollout.prompts import Prompt, one_for_each
from seqshard.rollout.runner import Runner
from seqshard.rollout.state import State


class HandoffWarning(UserWarning):
    """A handoff was damaged or did not fit, so its prompt was computed again."""


class _Verdict(NamedTuple):
    """One rank's. Without a reason, the handoff is good for `length` tokens."""

    reason: str = ""
    message: str = ""
    length: int = 0


def read_handoffs(given: Any, count: int) -> list[Handoff | None]:
    handoffs = list(one_for_each("handoffs", given, count))
    for index, handoff in enumerate(handoffs):
        if not isinstance(handoff, Handoff | None):
            raise BatchError(
                f"handoffs[{index}] is a {type(handoff).__name__}. Pass None, Handoff(data) or Handoff.load(path)."
            )
    return handoffs


def admit(
    runner: Runner,
    origin: Origin | None,
    offers: list[tuple[Prompt, Handoff | None]],
    reuse_prefix: bool,
    counters: Counters,
) -> dict[Prompt, tuple[State, int]]:
    """Each prompt's state, on the host, with the tokens that it covers. The others are left to be prefilled."""
    is_offered = any(handoff is not None for _, handoff in offers)
    if not runner.anyone(is_offered):
        return {}
    # Only a forward shows what the layers hold, and in which dtype.
    template = filler_step(runner).state()

    opened: dict[int, tuple[State, int]] = {}
    verdicts = {}
    with runner.meeting():
        for index, (prompt, handoff) in enumerate(offers):
            if origin is not None and handoff is not None:
                try:
                    opened[index] = origin.open(handoff, prompt, template, reuse_prefix)
                    verdicts[index] = _Verdict(length=opened[index][1])
                except Rejection as rejection:
                    verdicts[index] = _Verdict(rejection.reason, str(rejection))

    handed: dict[Prompt, tuple[State, int]] = {}
    by_rank = gather_from_group(verdicts, runner.mesh)
    with runner.meeting():  # a filter may turn the warning into an error
        for index in verdicts:
            verdict = _common({own[index] for own in by_rank})
            if not verdict.reason:
                handed.setdefault(offers[index][0], opened[index])
                continue
            counters.rejections[verdict.reason] += 1
            message = f"The handoff of prompt {index} is not used, because {verdict.message}."
            warnings.warn(f"{message} The prompt is computed here instead.", HandoffWarning, stacklevel=3)
    for prompt, (_, length) in handed.items():
        counters.reused_tokens += length
        counters.prefilled_tokens += len(prompt.tokens) - 1 - length
    return handed


def _common(verdicts: set[_Verdict]) -> _Verdict:
    """One rank's copy may be damaged, and a prefill needs them all."""
    worst = max(verdicts)
    if worst.reason or len(verdicts) == 1:
        return worst
    return _Verdict("prompt", "the ranks of the SP group were given different ones")


def gather_from_group(value: Any, mesh: Mesh) -> list[Any]:
    """Each SP rank's `value`."""
    values = [value] * mesh.sp_size
    if mesh.sp_size > 1:
        dist.all_gather_object(values, value, group=mesh.sp_group)
    return values
