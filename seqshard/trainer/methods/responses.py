"""From prompts of the data to the model's responses."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqshard.data.document import Document
from seqshard.data.stop_tokens import end_of_turn_ids, token_list
from seqshard.errors import BatchError, DataError, EngineError, RolloutError, shortened
from seqshard.parallel.sync import from_all_ranks, raise_on_all_ranks
from seqshard.patches.arguments import ROUTED_EXPERTS
from seqshard.patches.batch import vision_arguments, vision_of
from seqshard.patches.state import patch_of
from seqshard.patches.structure import has_sharded_weights, output_vocabulary, transformers_model
from seqshard.pixels import join_media
from seqshard.rollout import Engine, NextTurn, RoutedExperts, Sample, Turn, generate
from seqshard.rollout.engine import in_background
from seqshard.trainer.dataloader import empty_batch
from seqshard.trainer.faults.watch import reported_at_once
from seqshard.trainer.methods.settings import OnlineSettings
from seqshard.trainer.methods.shared import ExampleSource, Means, RowExamples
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
    log_probs: list[float] | None = None
    """One for each token, if something other than the trained model has sampled them."""
    env_mask: list[int] | None = None
    """If there are several turns: 1 for each token that was sampled, and 0 for one that was inserted."""
    extras: dict[str, Any] = field(default_factory=dict)
    """Further columns for the reward functions, on the SP group's first rank."""
    messages: list[dict[str, Any]] | None = None
    """With tools or an environment: the model's turns, with their calls, and the tools' results."""
    calls: Counter[str] = field(default_factory=Counter)
    """Its tool calls, by how they ended."""
    lease: object = None
    """Keeps its environment from the next episode while a reward may still ask it."""

    @cached_property
    def document(self) -> Document:
        return self.prompt.continued(self.tokens, self.env_mask)

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)

    def content(self) -> np.ndarray:
        """What must be equal for a forward to compute two responses' tokens as one."""
        content = self.document.content()
        return content if self.routed_experts is None else np.stack([content, self.routed_experts.marks.numpy()], 1)

    def completion(self) -> Any:
        """Text for a prompt that is text, and else a list of messages."""
        if self.messages is not None:
            return deepcopy(self.messages)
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


def sampler_log_probs(responses: list[Response]) -> Tensor:
    """[1, tokens], aligned with the log-probs of their forward. NaN where a response has none."""
    values = torch.full((1, sum(map(len, responses))), torch.nan)
    for one, end in zip(responses, accumulate(map(len, responses)), strict=True):
        if one.log_probs is not None:
            values[0, end - 1 - len(one.tokens) : end - 1] = torch.tensor(one.log_probs)
    return values


def quoted(value: Any) -> str:
    return shortened(repr(value), 80)


class Sampler:
    """Rolls the trained model out, or has an `engine` do so, with the seeds and stop tokens that each prompt needs."""

    rewards: Sequence[Callable[..., Any]] = ()
    """The reward functions that it brings."""
    extras: Collection[str] | None = ()
    """The names in its responses' `extras`, or None if they may be any."""
    is_async = False
    """On the SP group's first rank: whether it runs async code of the user's."""

    def __init__(
        self, model: nn.Module, examples: ExampleSource, settings: OnlineSettings, processor: Any, engine: Engine | None
    ) -> None:
        inner = transformers_model(model)
        self._model, self._examples, self._mesh, self._engine = model, examples, patch_of(inner).mesh, engine
        self._turn_ends, self._media_names = set(end_of_turn_ids(processor)), vision_arguments(inner)
        self._settings, self._options = settings, settings.model_dump(include={"max_new_tokens", "top_k", "top_p"})
        self._processor = processor
        if settings.stop_strings:
            self._options |= {"stop_strings": settings.stop_strings, "tokenizer": examples.tokenizer}
        if vision := vision_of(inner):
            # A sampled placeholder would have no pixels, and the forward would refuse the batch.
            placeholders = vision.placeholders
            self._options["suppress_tokens"] = [one for one in placeholders if one < output_vocabulary(inner.config)]

    def suppress(self, ids: list[int]) -> None:
        """These are never sampled either."""
        if ids:
            self._options["suppress_tokens"] = sorted({*self._options.get("suppress_tokens", ()), *ids})

    def start(
        self, prompts: list[Document], seeds: list[int], *, trains: bool, ahead: bool = False
    ) -> Callable[[], list[Response]]:
        """Gives the function that finishes the rollout, and returns each prompt's responses, one after another.

        Every rank must make both calls. With `ahead`, an engine samples between the two.
        """
        return self._start(prompts, seeds, self._settings.sampling(trains), ahead)

    def _start(
        self,
        prompts: list[Document],
        seeds: list[int],
        sampling: dict[str, Any],
        ahead: bool,
        next_turn: NextTurn | None = None,
    ) -> Callable[[], list[Response]]:
        with raise_on_all_ranks(DataError):
            media = [self._media(prompt) if prompt.media else None for prompt in prompts]
        calls = []
        for stops, places in self._by_stop_tokens(prompts):
            own_media = [media[at] for at in places]
            options = {**self._options, **sampling, "stop_tokens": stops}
            options |= {"seed": [seeds[at] for at in places], "media": own_media if any(own_media) else None}
            options |= {"next_turn": partial(_for_places, next_turn, places)} if next_turn else {}
            calls.append((places, self._begin([prompts[at].ids.tolist() for at in places], options, ahead)))

        def finish() -> list[Response]:
            groups = {at: group for places, call in calls for at, group in zip(places, call(), strict=True)}
            return [self._response(prompt, one, media[at]) for at, prompt in enumerate(prompts) for one in groups[at]]

        return finish

    def log(self, responses: list[Response], means: Means) -> None:
        """Adds what it knows of them beyond their tokens."""

    def generate(self, prompts: Sequence[Sequence[int]], options: dict[str, Any]) -> list[list[Sample]]:
        raise RolloutError(
            "trainer.generate was called outside of rollout_func, or on another thread. Call it there, with all the "
            "prompts that are to be sampled together. Elsewhere, all ranks call seqshard.rollout.generate."
        )

    def _begin(self, ids: list[list[int]], options: dict[str, Any], ahead: bool) -> Callable[[], list[list[Sample]]]:
        if self._engine is None:
            return partial(self._generate, ids, options)
        if not ids or self._mesh.sp_rank:
            return partial(self._receive, list)
        job = partial(self._engine.generate, ids, **options)
        return partial(self._receive, in_background(job).result if ahead else job)

    def _generate(self, ids: list[list[int]], options: dict[str, Any]) -> list[list[Sample]]:
        # With unsharded weights, a rollout raises only within its SP group. With sharded ones it raises on all
        # ranks, and one that has failed alone must not wait here for those that wait for it.
        barrier = nullcontext() if has_sharded_weights(self._model) else raise_on_all_ranks(BatchError)
        with barrier, reported_at_once():
            return generate(self._model, ids, **options, **self._settings.memory_options)

    def _receive(self, result: Callable[[], list[list[Sample]]]) -> list[list[Sample]]:
        """What the engine gave the SP group's first rank."""
        with raise_on_all_ranks(EngineError):
            groups = result()
        return from_all_ranks(groups, self._mesh.sp_group)[0]

    def _response(self, prompt: Document, sample: Sample, media: dict[str, Tensor] | None) -> Response:
        text, log_probs = self._text(sample.tokens, sample.stopped), None if self._engine is None else sample.log_probs
        return Response(
            prompt, sample.tokens, text, sample.stopped, media, sample.routed_experts, log_probs, sample.env_mask
        )

    def _text(self, tokens: list[int], stopped: bool) -> str:
        """A tokenizer need not count the template's end of turn among its special tokens."""
        is_closed = stopped and tokens[-1] in self._turn_ends
        tokenizer, tokens = self._examples.tokenizer, tokens[:-1] if is_closed else tokens
        if not isinstance(self._examples, RowExamples) or not self._examples.text_tokens:
            return tokenizer.decode(tokens, skip_special_tokens=True)
        special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        hidden = special - set(self._examples.text_tokens)
        return tokenizer.decode([token for token in tokens if token not in hidden])

    def _eos_tokens(self) -> set[int]:
        configured = token_list(transformers_model(self._model).generation_config.eos_token_id)
        return {*configured, *token_list(self._examples.tokenizer.eos_token_id)}

    def _by_stop_tokens(self, prompts: list[Document]) -> list[tuple[list[int], list[int]]]:
        """Each rollout's stop tokens, and the places of its prompts. Every rank gets as many rollouts."""
        stops = self._eos_tokens()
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


def _for_places(next_turn: NextTurn, places: list[int], turns: list[Turn]) -> Any:
    """The engine numbers the prompts of its own call."""
    return next_turn([Turn(places[one.prompt], one.number, one.tokens) for one in turns])
