"""Check a rollout's prompts and their images, and work out their positions."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import torch
import xxhash
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.parallel.documents import Documents, find_documents
from seqshard.patches.arguments import without_none
from seqshard.patches.batch import Vision, vision_arguments
from seqshard.patches.rope import frequency_limits
from seqshard.patches.vision.encoder import KINDS_ARGUMENT, TEXT, raw_bytes
from seqshard.patches.vision.identity import digest_of_item
from seqshard.patches.vision.media import Media, find_media, with_blocks, with_multimodal_positions
from seqshard.rollout.runner import Runner


@dataclass(frozen=True, eq=False)
class Prompt:
    tokens: list[int]
    positions: Tensor
    """[tokens], or [tokens, 3] where they are multimodal."""
    blocks: Tensor
    """As `Documents.blocks`."""
    media: Media | None
    """Whenever the model has a vision encoder, also for text alone."""
    media_digest: str | None
    """Of the images and videos, their places and their positions."""
    long_frequencies: tuple[int, ...]
    """The LongRoPE limits that it is beyond. Only prompts that agree in these can share a forward."""
    seed: int = 0

    @cached_property
    def last_position(self) -> float:
        return self.positions[-1].max().item()

    @cached_property
    def largest_position(self) -> float:
        return self.positions.max().item()

    @cached_property
    def digest(self) -> bytes:
        return xxhash.xxh3_128_digest(repr((self.tokens, self.media_digest)).encode())

    @property
    def stream(self) -> bytes:
        """What its samples' noise is drawn from."""
        return self.digest + f"{self.seed},".encode()


def read_prompts(runner: Runner, prompts: Any, media: Any, new_tokens: int) -> list[Prompt]:
    """Each must have room for `new_tokens`."""
    if not isinstance(prompts, Sequence) or isinstance(prompts, str | bytes):
        raise BatchError(f"prompts is a {type(prompts).__name__}. Pass a list of prompts, each a list of token ids.")
    limits, read = frequency_limits(runner.decoder), []
    for index, (tokens, extras) in enumerate(zip(prompts, one_for_each("media", media, len(prompts)), strict=True)):
        try:
            read.append(_read(runner, tokens, extras, limits))
            _check_room(read[-1], new_tokens, runner.patch.position_limit, limits)
        except BatchError as error:
            raise BatchError(f"Prompt {index}: {error}") from None
    return read


def with_seeds(prompts: list[Prompt], seed: Any) -> list[Prompt]:
    return [replace(prompt, seed=one) for prompt, one in zip(prompts, seeds_of(seed, len(prompts)), strict=True)]


def seeds_of(seed: Any, count: int) -> list[int]:
    seeds = seed if isinstance(seed, list | tuple) else [seed] * max(count, 1)
    are_integers = all(isinstance(one, Integral) and not isinstance(one, bool) for one in seeds)
    if not are_integers or (seeds is seed and len(seeds) != count):
        raise BatchError(f"seed must be a whole number, or a list with one for each prompt, not {seed!r}.")
    return list(map(int, seeds[:count]))


def one_for_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if given is None:
        return [None] * count
    if not isinstance(given, list | tuple) or len(given) != count:
        raise BatchError(f"{name} must be a list with one entry, perhaps None, for each of the {count} prompts.")
    return given


def token_ids(name: str, given: Any, vocabulary: int, placeholders: Container[int] = ()) -> list[int]:
    given = given.tolist() if hasattr(given, "tolist") else given
    ids = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else None
    if ids is None or not all(issubclass(kind, Integral) and kind is not bool for kind in set(map(type, ids))):
        raise BatchError(f"{name} is not a list of token ids. Pass whole numbers, as the tokenizer gives them.")
    if outside := [token for token in ids if not 0 <= token < vocabulary and token not in placeholders]:
        raise BatchError(
            f"{name} holds {outside[0]}, which is outside the model's vocabulary of {vocabulary}. Check that the "
            "tokenizer is the model's."
        )
    return list(map(int, ids))


def _read(runner: Runner, given: Any, extras: Any, limits: set[tuple[str, int]]) -> Prompt:
    vision = runner.vision
    tokens = token_ids("It", given, runner.vocabulary, vision.placeholders if vision else ())
    if not tokens:
        raise BatchError("It is empty, so there is nothing to go on from. Give it at least a start token.")
    if not isinstance(extras, Mapping | None):
        raise BatchError(f"Its media is a {type(extras).__name__}. Pass None, or a dict of the processor's tensors.")
    arguments, known = without_none(extras or {}), vision_arguments(runner.model)
    if unknown := sorted(arguments.keys() - known):
        takes = f"only {', '.join(sorted(known))}" if known else "no images or videos in a rollout"
        raise BatchError(f"Its media holds {unknown[0]}, but {type(runner.model).__name__} takes {takes}.")

    documents, media, digest = find_documents((1, len(tokens))), None, None
    if vision:
        media, documents = _find_media(vision, tokens, arguments, documents)
        digest = _media_digest(media, documents) if media.items or len(documents.blocks) else None
    passed = sorted(limit for kind, limit in limits if kind == "longrope" and documents.positions.max() >= limit)
    return Prompt(tokens, documents.positions, documents.blocks, media, digest, tuple(passed))


def _find_media(
    vision: Vision, tokens: list[int], arguments: dict[str, Any], documents: Documents
) -> tuple[Media, Documents]:
    arguments, config = {**arguments, "input_ids": torch.tensor([tokens])}, vision.host.config
    for name in arguments.keys() & {KINDS_ARGUMENT, "token_type_ids"}:
        arguments[name] = torch.as_tensor(arguments[name]).reshape(1, -1)
        if (count := arguments[name].numel()) != len(tokens):
            remedy = "Pass one for each" if name == vision.family.block_argument(config) else "Leave it out"
            raise BatchError(f"{name} has {count} values for {len(tokens)} tokens. {remedy}.")
    documents = with_blocks(documents, vision.family, config, arguments)
    media = find_media(vision.family, config, arguments, documents)
    if media.kinds[-1] != TEXT or len(tokens) in documents.blocks:
        raise BatchError(
            "It ends with a placeholder, but the last token is computed where no image is. Keep the token with "
            "which the chat template closes an image, a video or a sound."
        )
    return media, with_multimodal_positions(documents, media, *vision)


def _media_digest(media: Media, documents: Documents) -> str:
    """Text after the last placeholder does not count, so a longer conversation has the same digest."""
    places = (media.kinds != TEXT).nonzero()[:, 0]
    digest = xxhash.xxh3_128()
    for values in (places, documents.positions[places], documents.blocks):
        digest.update(raw_bytes(values))
    for item in media.items:
        # Positions with three axes show an item's shape.
        is_plain = documents.positions.ndim == 2 and isinstance(pixels := item.pixels[0], Tensor)
        digest.update(raw_bytes(pixels) if is_plain else digest_of_item(item))  # type: ignore[arg-type]
    return digest.hexdigest()


def _check_room(prompt: Prompt, new_tokens: int, learned: int | None, limits: set[tuple[str, int]]) -> None:
    length = max(prompt.last_position + new_tokens, prompt.largest_position) + 1
    # The last new token is never fed to the model.
    if learned is not None and length - 1 > learned:
        raise BatchError(
            f"With {new_tokens} new tokens it needs {length - 1} positions, but the model has learned only "
            f"{learned}. Shorten the prompt, or lower max_new_tokens."
        )
    for kind, limit in sorted(limits):
        if length > limit and limit not in prompt.long_frequencies:
            raise BatchError(
                f"With {new_tokens} new tokens it reaches {length} positions, and beyond {limit} the model's {kind} "
                "rotary frequencies change, so training would not compute the log-probs that were sampled from. "
                "Lower max_new_tokens, shorten the prompt, or choose a static rope_type, such as yarn."
            )
