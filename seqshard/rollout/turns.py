"""Samples of several turns: between two of them, `next_turn` inserts tokens such as a tool's output."""

from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from seqshard.errors import BatchError
from seqshard.parallel.sync import from_all_ranks
from seqshard.rollout.inputs import token_ids
from seqshard.rollout.runner import Runner


class Turn(NamedTuple):
    """One that a stop token or a stop string has ended."""

    prompt: int
    """Its index in the call."""
    number: int
    """Which of that prompt's samples this is."""
    tokens: list[int]
    """Those sampled in this turn, with the one that ended it."""


Replies = list[list[int] | None]
NextTurn = Callable[[list[Turn]], Replies]
"""For each turn, the ids to insert before sampling goes on, or None to end the sample. It runs no collective."""


def ask(runner: Runner, next_turn: NextTurn, turns: list[Turn]) -> Replies:
    """Calls `next_turn` on the SP group's first rank. All its ranks get the replies, or all raise."""
    outcome: Replies | str = []
    if runner.mesh.sp_rank == 0:
        try:
            outcome = _checked(runner, turns, next_turn(list(turns)))
        except Exception as error:
            from_all_ranks(f"rank {dist.get_rank()}: {type(error).__name__}: {error}", runner.mesh.sp_group)
            raise
    outcome = from_all_ranks(outcome, runner.mesh.sp_group)[0]
    if isinstance(outcome, str):
        raise BatchError(f"next_turn failed on {outcome}")
    return outcome


def _checked(runner: Runner, turns: list[Turn], replies: object) -> Replies:
    if not isinstance(replies, list | tuple) or len(replies) != len(turns):
        found = f"{len(replies)} replies" if isinstance(replies, list | tuple) else f"a {type(replies).__name__}"
        raise BatchError(
            f"next_turn returned {found} for {len(turns)} turns. Return a list that has token ids or None for each."
        )
    placeholders = set(runner.vision.placeholders if runner.vision else ())
    checked: Replies = []
    for turn, reply in zip(turns, replies, strict=True):
        name = f"next_turn's reply to sample {turn.number} of prompt {turn.prompt}"
        checked.append(ids := None if reply is None else token_ids(name, reply, runner.vocabulary, placeholders))
        if held := placeholders.intersection(ids or ()):
            raise BatchError(f"{name} holds the placeholder {min(held)}, but only text can be inserted. Take it out.")
    return checked
