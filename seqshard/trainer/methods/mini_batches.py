"""Cut a rollout into the mini-batches of its optimizer steps, and those into forwards."""

from dataclasses import dataclass, field
from itertools import compress

import numpy as np
from torch import Tensor

from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import from_all_ranks
from seqshard.trainer.methods.batching import Batching, in_forwards
from seqshard.trainer.methods.responses import Response
from seqshard.trainer.methods.settings import OnlineSettings
from seqshard.trainer.sharding.base import Batch


@dataclass
class Scored:
    """A replica's responses, group after group."""

    responses: list[Response]
    rewards: Tensor
    """[prompts, samples]."""
    places: list[int]
    """Of the prompts, among all of the step's."""


@dataclass
class MiniBatch:
    parts: list[list[int]]
    """The indices of each forward's responses. Every replica has equally many forwards."""
    sequences: int
    """This and the next three count the responses of all replicas, also those that are in no forward."""
    targets: int
    tokens: int
    with_media: int
    forwards: list[Batch] = field(default_factory=list)
    """With their experience, or none if they would add nothing to the gradient."""


def plan_mini_batches(
    scored: Scored, is_needed: Tensor, settings: OnlineSettings, batching: Batching, shares_prefixes: bool, mesh: Mesh
) -> list[MiniBatch]:
    """`is_needed` has the groups that may add to the gradient. Every rank must make this call."""
    responses, count = scored.responses, settings.mini_batches
    numbers = np.repeat([mini_batch_of(place, count) for place in scored.places], batching.group_size)
    # As in TRL and verl, a response that is masked out counts as a sequence without targets.
    has_targets = np.array([one.stopped or not settings.mask_truncated for one in responses], dtype=bool)
    is_trained = has_targets & is_needed.numpy().repeat(batching.group_size)
    own = []
    for is_in in (numbers == number for number in range(count)):
        sizes = batching.sizes(responses, shares_prefixes, (is_in & is_trained).tolist())
        targets = sum(one.document.target_count for one in compress(responses, is_in & has_targets))
        with_media = sum(bool(one.media) for one in compress(responses, is_in))
        own.append((sizes, int(is_in.sum()), targets, sum(map(len, compress(responses, is_in))), with_media))

    mini_batches = []
    for number, replicas in enumerate(zip(*from_all_ranks(own)[:: mesh.sp_size], strict=True)):
        all_sizes, *counts = zip(*replicas, strict=True)
        indices = np.flatnonzero(is_trained & (numbers == number)).tolist()
        parts = in_forwards(indices, all_sizes[mesh.dp_rank], max(map(len, all_sizes)))
        sequences, targets, tokens, with_media = map(sum, counts)
        mini_batches.append(MiniBatch(parts, sequences, targets, tokens, with_media))
    return mini_batches


def mini_batch_of(place: int, count: int) -> int:
    """The sum of the place's digits in base `count`, modulo that.

    Each run of `count` places goes to every mini-batch once. Unlike the plain remainder, this also spreads a replica's
    prompts evenly if they are every second or every eighth.
    """
    return (place + mini_batch_of(place // count, count)) % count if place and count > 1 else 0
