"""Decide, alike on the ranks of an SP group, which handoffs are used."""

import warnings
from typing import Any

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

    opened, verdicts = {}, {}
    for index, (prompt, handoff) in enumerate(offers):
        if origin is not None and handoff is not None:
            try:
                opened[index] = origin.open(handoff, prompt, template, reuse_prefix)
                verdicts[index] = ("", str(opened[index][1]))
            except Rejection as rejection:
                verdicts[index] = (rejection.reason, str(rejection))

    handed: dict[Prompt, tuple[State, int]] = {}
    # One rank's copy may be damaged, and a prefill needs them all.
    by_rank = gather_from_group(verdicts, runner.mesh)
    for index in verdicts:
        found = sorted({verdict[index] for verdict in by_rank})
        reason, message = found[-1]
        if not reason and len(found) > 1:
            reason, message = "prompt", "the ranks of the SP group were given different ones"
        if reason:
            counters.rejections[reason] += 1
            warnings.warn(
                f"The handoff of prompt {index} is not used, because {message}. The prompt is computed here instead.",
                HandoffWarning,
                stacklevel=3,
            )
        else:
            handed.setdefault(offers[index][0], opened[index])
    for prompt, (_, length) in handed.items():
        counters.reused_tokens += length
        counters.prefilled_tokens += len(prompt.tokens) - 1 - length
    return handed


def gather_from_group(value: Any, mesh: Mesh) -> list[Any]:
    """Each SP rank's `value`."""
    values = [value] * mesh.sp_size
    if mesh.sp_size > 1:
        dist.all_gather_object(values, value, group=mesh.sp_group)
    return values
