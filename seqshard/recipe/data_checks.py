"""What `train` and `inspect` both say of data that has been read: its notes, and why the model cannot learn it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from transformers import PreTrainedConfig

from seqshard.data.dataset import Reading
from seqshard.data.document import Document
from seqshard.data.formats.last_turn import NO_CHAT
from seqshard.data.prepare import Tally
from seqshard.data.stop_tokens import end_of_turn_ids
from seqshard.errors import DataError, RecipeError
from seqshard.recipe.model_config import extension_keys, spelled
from seqshard.trainer.context_length import context_length


def data_notes(reading: Reading, tally: Tally) -> list[str]:
    formats = ", ".join(f"{count:,} {name}" for name, count in tally.formats.items())
    return [f"{reading.name}: {reading.describe()}. Samples read: {formats}", *tally.notes()]


def check_has_turns(tallies: Sequence[Tally]) -> None:
    """Under `data.last_turn_only`, the samples without turns have been counted."""
    if all(tally.remarks.get(NO_CHAT, 0) == sum(tally.formats.values()) for tally in tallies):
        raise RecipeError("data.last_turn_only is set, but data.train has no chat, and so no turns. Remove it.")


def check_can_stop(reading: Reading, method: str) -> None:
    """A model learns to end its answers as the template does, and `generate` stops only at a token."""
    tokenizer = reading.tokenizer
    if method not in ("sft", "dpo") or not reading.processor.chat_template:
        return
    if end_of_turn_ids(reading.processor):
        return
    # The tokens tell plain text from a chat, unless they are the user's own or have been cut short.
    first = next(reading.documents(tally := Tally()))
    specials = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    is_complete = not (tally.truncated or tally.split or tally.formats.get("tokens"))
    is_chat = tally.formats.keys() & {"messages", "sharegpt", "alpaca"}
    if (is_chat or is_complete) and not np.isin(first.ids[first.trained], specials).any():
        raise RecipeError(
            "The chat template ends an answer with no special token of the tokenizer, so the trained model would "
            "never stop. Give data.chat_template a template that ends answers with {{ eos_token }}, or add this "
            "one's marker to the model and its tokenizer."
        )


def checked_for_media(
    reading: Reading, late: Sequence[str], tally: Tally, seed: int | None = None
) -> Iterator[Document]:
    """A stream's documents. `late` are the kinds of media that its start lacks, and whose encoders are so frozen."""
    remedy = (
        f"The start of the stream has no {' or '.join(late)}, so the run began without. Name the kinds that it has, as "
        "in vision.media={}, and start anew."
    )
    if late and reading.media is None:
        reading = replace(reading, media_remedy=remedy.format(late[0]))
    for document in reading.documents(tally, seed):
        if kind := next((one.medium.kind for one in document.media if one.medium.kind in late), None):
            raise DataError(f"{document.origin}: it has a part of type {kind}. {remedy.format(kind)}")
        yield document


@dataclass
class ModelLimits:
    vocabulary: int | None = None
    positions: int | None = None
    response: int = 0
    """The tokens that a rollout may add to a document."""
    extension: str | None = None
    """The keys that would give the model more positions."""
    late_media: Sequence[str] = ()

    def set_context(self, config: PreTrainedConfig, max_length: int) -> None:
        """For a model with rotary positions, which would train on any length without a word."""
        if (limit := context_length(config)) is not None and limit < max_length:
            self.positions, self.extension = limit, spelled(extension_keys(config, max_length))

    def set_embeddings(self, vocabulary: int | None, learned_positions: int | None) -> None:
        self.vocabulary = vocabulary
        if learned_positions is not None:
            self.positions, self.extension = learned_positions, None

    def fault(self, largest_id: int, length: int) -> str | None:
        if self.vocabulary is not None and largest_id >= self.vocabulary:
            return (
                f"The tokenizer gives the id {largest_id}, but the model's vocabulary has {self.vocabulary} tokens. "
                "Resize the model's embeddings, or save it with its own tokenizer."
            )
        if self.positions is not None and length + self.response > self.positions:
            more = f", and its response up to {self.response:,}" if self.response else ""
            if self.extension is not None:
                return (
                    f"A sample has {length:,} tokens{more}, but the model's context is {self.positions:,} tokens. Set "
                    f"{self.extension} to extend it to data.max_length. Or set data.max_length to {self.positions}, "
                    "and data.overlong for the samples that are longer."
                )
            return (
                f"A sample has {length:,} tokens{more}, but the model has learned only {self.positions:,} positions. "
                f"Set data.max_length to {self.positions} or less."
            )
        return None
