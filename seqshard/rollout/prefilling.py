"""Compute prompts' states: in one sharded forward of the SP group, or on one rank from the state of a prefix."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from seqshard.mixers.base import State
from seqshard.mixers.decode import DecodeCache
from seqshard.mixers.prefill import PrefillCache
from seqshard.mixers.sharding import shard_state
from seqshard.parallel.documents import Documents
from seqshard.parallel.layout import Layout
from seqshard.patches.replay import RoutedExperts
from seqshard.patches.vision.media import join
from seqshard.patches.vision.sharded_encoder import EncoderShare
from seqshard.rollout.inputs import Prompt
from seqshard.rollout.runner import Runner

_EXTENSION_TOKENS = 256
_EXTENSION_SCORES = 2**22  # for each head, in a step


def prefill_states(
    runner: Runner,
    prompts: list[Prompt],
    wanted: Sequence[Sequence[Prompt]],
    *,
    to_host: bool = False,
    routing: dict[Prompt, RoutedExperts] | None = None,
) -> dict[Prompt, State]:
    """The state before the last token, of those `prompts` that are in this rank's entry of `wanted`.

    The prompts share one forward, each as a document. A prompt of one token has no state, and gets no entry.
    Each layer's state stays on that layer's device, or with `to_host` leaves it as soon as it has arrived.
    If the runner records, `routing` gets the experts of all these prompts, again without their last tokens.
    """
    prompts = [prompt for prompt in prompts if len(prompt.tokens) > 1]
    if not runner.anyone(bool(prompts)):
        return {}
    ids = torch.tensor([token for prompt in prompts for token in prompt.tokens[:-1]], dtype=torch.long)
    documents = _documents(prompts, multimodal=runner.has_three_axes)
    layout = Layout.cut(documents, runner.mesh, runner.device, freedom=runner.patch.freedom)
    encoder_share = None
    if runner.vision:
        media = [replace(one, rows=one.rows[:-1]) for prompt in prompts if (one := prompt.media)]
        with runner.sync() as sync:  # a file that one rank decodes may be faulty
            encoder_share = EncoderShare.plan(*runner.vision, join(media), layout, sync)

    numbers = [[number for number, prompt in enumerate(prompts) if prompt in own] for own in map(set, wanted)]
    cache = PrefillCache(layout, numbers, to_host, striped=runner.shards_cache)
    runner.prefill(ids, layout, encoder_share, cache)
    if runner.recording is not None and routing is not None and prompts:
        # As bytes, because no backend sends int16.
        experts = layout.gather(runner.recording.take().view(torch.uint8))[0].cpu().view(torch.int16)
        parts = experts.split([len(prompt.tokens) - 1 for prompt in prompts])
        routing.update(zip(prompts, map(RoutedExperts.of, parts), strict=True))
    runner.counters.prefilled_tokens += len(ids)
    runner.counters.received_bytes += cache.received_bytes
    return {prompts[number]: state for number, state in zip(numbers[runner.mesh.sp_rank], cache.states, strict=True)}


def _documents(prompts: list[Prompt], multimodal: bool) -> Documents:
    none = torch.zeros((0, 3) if multimodal else (0,), dtype=torch.long)
    positions = torch.cat([none, *(prompt.positions[:-1] for prompt in prompts)])
    starts = torch.zeros(len(positions), dtype=torch.bool)
    starts[firsts := [0, *accumulate(len(prompt.tokens) - 1 for prompt in prompts)][:-1]] = True
    blocks = [prompt.blocks + first for prompt, first in zip(prompts, firsts, strict=True)]
    # With the last token, which may be the one that decides between LongRoPE's frequencies.
    largest = max((prompt.largest_position for prompt in prompts), default=0)
    documents = Documents((1, len(positions)), torch.arange(len(positions)), starts, positions, largest)
    return replace(documents, blocks=torch.cat([documents.blocks, *blocks]))


def extend(runner: Runner, prompt: Prompt, state: State, length: int) -> State:
    """The state of a prompt's first `length` tokens -> that of all but its last. The rest must be text."""
    state = shard_state(state, runner.mesh) if runner.shards_cache else state
    rest = torch.tensor(prompt.tokens[length:-1], dtype=torch.long)
    if not len(rest):
        return state
    width = min(_EXTENSION_TOKENS, max(_EXTENSION_SCORES // len(prompt.tokens), 1))
    cache = DecodeCache.lone(state, length, width)
    for fed in range(0, len(rest), width):
        ids = rest[fed : fed + width]
        positions = prompt.positions[length + fed :][: len(ids)].reshape(len(ids), -1).amax(1)
        runner.anyone(True)
        runner.step(ids, positions, prompt.largest_position, cache.advance({0: fed}, len(ids)), scored=slice(1))
    return cache.state()
