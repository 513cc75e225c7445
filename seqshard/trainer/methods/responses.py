"""From prompts of the data to the model's responses."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor, nn

from seqshard.data.digests import array_digest, digest_of
from seqshard.data.document import Document
from seqshard.data.stop_tokens import end_of_turn_ids, token_list
from seqshard.errors import BatchError, DataError, shortened
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import from_all_ranks, raise_on_all_ranks
from seqshard.patches.arguments import ROUTED_EXPERTS
from seqshard.patches.batch import vision_arguments, vision_of
from seqshard.patches.state import patch_of
from seqshard.patches.structure import has_sharded_weights, output_vocabulary, transformers_model
from seqshard.pixels import join_media
from seqshard.rollout import RoutedExperts, generate
from seqshard.trainer.dataloader import empty_batch
from seqshard.trainer.faults.watch import reported_at_once
from seqshard.trainer.methods.settings import OnlineSettings
from seqshard.trainer.methods.shared import ExampleSource, RowExamples
from seqshard.trainer.sharding.base import Batch


@dataclass(frozen=True, eq=False)
class Response:
    prompt: Document
    tokens: list[int]
    """As they were sampled. Tokenizing `text` again could give others."""
    text: str
    stopped: bool
    media: dict[str, Tensor] | None = None
    """The prompt's pixels and grids, as the rollout had them. A group holds them once."""
    routed_experts: RoutedExperts | None = None
    """The rollout's, if they are to be replayed."""

    @cached_property
    def document(self) -> Document:
        return self.prompt.continued(self.tokens)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def content(self) -> np.ndarray:
        """What must be equal for a forward to compute two responses' tokens as one."""
        content = self.document.content()
        return content if self.routed_experts is None else np.stack([content, self.routed_experts.marks.numpy()], 1)

    def completion(self) -> Any:
        """Text for a prompt that is text, and else a list of one message."""
        is_text = isinstance(self.prompt.fields["prompt"], str)
        return self.text if is_text else [{"role": "assistant", "content": self.text}]

    def __str__(self) -> str:
        return f"the response {quoted(self.text)} to {quoted(self.prompt.fields['prompt'])}"


def collated(responses: list[Response], examples: ExampleSource) -> Batch:
    """One forward's batch. No image or video is decoded again."""
    if not responses:
        return empty_batch()
    batch: Batch = examples.collate([[replace(one.document, media=()) for one in responses]])
    media = ({name: values for name, values in (one.media or {}).items() if name not in batch} for one in responses)
    if experts := [one.routed_experts for one in responses if one.routed_experts is not None]:
        batch[ROUTED_EXPERTS] = RoutedExperts.join(experts)
    return batch | join_media(media)


def quoted(value: Any) -> str:
    return shortened(repr(value), 80)


class Sampler:
    """Rolls the trained model out, with the seeds and the stop tokens that each prompt needs."""

    def __init__(self, model: nn.Module, examples: ExampleSource, settings: OnlineSettings, processor: Any) -> None:
        inner = transformers_model(model)
        self._model, self._examples, self._mesh = model, examples, patch_of(inner).mesh
        self._turn_ends, self._media_names = set(end_of_turn_ids(processor)), vision_arguments(inner)
        self._options = settings.model_dump(include={"max_new_tokens", "num_samples", "temperature", "top_k", "top_p"})
        self._replays = settings.replay_routing
        if vision := vision_of(inner):
            # A sampled placeholder would have no pixels, and the forward would refuse the batch.
            placeholders = vision.placeholders
            self._options["suppress_tokens"] = [one for one in placeholders if one < output_vocabulary(inner.config)]

    def __call__(self, batches: list[list[Document]], seed: int, seen: Counter[str], *, trains: bool) -> list[Response]:
        """Each prompt's responses, one after another. Every rank must make this call, with as many batches.

        `seen` counts the prompts that have been answered under this `seed`, which is below 2**64.
        """
        prompts = [prompt for batch in batches for prompt in batch]
        # Under one seed, equal prompts would get equal responses.
        seeds = [seed + 2**64 * count for count in _earlier_copies(batches, seen, self._mesh)]
        with raise_on_all_ranks(DataError):
            media = [self._media(prompt) if prompt.media else None for prompt in prompts]
        groups: dict[int, Any] = {}
        for stops, places in self._by_stop_tokens(prompts):
            ids, own_seeds = [prompts[at].ids.tolist() for at in places], [seeds[at] for at in places]
            own_media = [media[at] for at in places]
            options = {**self._options, "stop_tokens": stops, "media": own_media if any(own_media) else None}
            options["record_routing"] = self._replays and trains
            # With unsharded weights, a rollout raises only within its SP group. With sharded ones it raises on all
            # ranks, and one that has failed alone must not wait here for those that wait for it.
            barrier = nullcontext() if has_sharded_weights(self._model) else raise_on_all_ranks(BatchError)
            with barrier, reported_at_once():
                groups |= dict(zip(places, generate(self._model, ids, seed=own_seeds, **options), strict=True))
        return [
            Response(
                prompt, one.tokens, self._text(one.tokens, one.stopped), one.stopped, media[at], one.routed_experts
            )
            for at, prompt in enumerate(prompts)
            for one in groups[at]
        ]

    def _text(self, tokens: list[int], stopped: bool) -> str:
        """A tokenizer need not count the template's end of turn among its special tokens."""
        is_closed = stopped and tokens[-1] in self._turn_ends
        tokenizer, tokens = self._examples.tokenizer, tokens[:-1] if is_closed else tokens
        if not isinstance(self._examples, RowExamples) or not self._examples.text_tokens:
            return tokenizer.decode(tokens, skip_special_tokens=True)
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        hidden = special - set(self._examples.text_tokens)
        return tokenizer.decode([token for token in tokens if token not in hidden])

    def _by_stop_tokens(self, prompts: list[Document]) -> list[tuple[list[int], list[int]]]:
        """Each rollout's stop tokens, and the places of its prompts. Every rank gets as many rollouts."""
        configured = token_list(transformers_model(self._model).generation_config.eos_token_id)
        stops = {*configured, *token_list(self._examples.tokenizer.eos_token_id)}
        if self._turn_ends <= stops:
            return [(sorted(stops), list(range(len(prompts))))]
        kinds = [self._is_chat(prompt, self._turn_ends - stops) for prompt in prompts]
        return [
            (
                sorted(stops | self._turn_ends if is_chat else stops),
                [at for at, one in enumerate(kinds) if one == is_chat],
            )
            for is_chat in sorted(set().union(*from_all_ranks(set(kinds))))
        ]

    @staticmethod
    def _is_chat(prompt: Document, turn_ends: set[int]) -> bool:
        """A text may have been written with the template beforehand."""
        return not isinstance(prompt.fields["prompt"], str) or any(token in prompt.ids for token in turn_ends)

    def _media(self, prompt: Document) -> dict[str, Any]:
        return {
            name: values for name, values in self._examples.collate([[prompt]]).items() if name in self._media_names
        }


def _earlier_copies(batches: list[list[Document]], seen: Counter[str], mesh: Mesh) -> list[int]:
    """For each of this replica's prompts, how many equal ones come before it in the order of all replicas' data."""
    everyone = from_all_ranks([list(map(_identity, batch)) for batch in batches])
    counts = []
    for side_by_side in zip(*everyone[:: mesh.sp_size], strict=True):
        for replica, identities in enumerate(side_by_side):
            for identity in identities:
                counts += [seen[identity]] if replica == mesh.dp_rank else []
                seen[identity] += 1
    return counts


def _identity(prompt: Document) -> str:
    files = [file.digest.hex() for placed in prompt.media for file in placed.medium.files]
    return digest_of(array_digest(prompt.ids), files)
