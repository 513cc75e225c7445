"""Samples, pairs and prompts from records that are in memory, for the trainers that are used without a recipe."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from torch import Tensor
from transformers import ProcessorMixin

from seqshard.data.document import Document
from seqshard.data.encoder import Encoder
from seqshard.data.files.records import MAX_NESTING, Record
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.pairs import PairSchema, ScoredPairSchema
from seqshard.data.formats.parts import AUDIO_KEYS, KINDS, VISUAL_KINDS, wave_file
from seqshard.data.formats.prompts import OfferedTools, PromptSchema, holds_prompt, read_chat
from seqshard.data.formats.sft import KEYS, TOKEN_KEYS, Schema
from seqshard.data.formats.synonyms import present_fields
from seqshard.data.packing import Row, collate_rows
from seqshard.data.vision.media_files import Sources
from seqshard.data.vision.processing import has_grids
from seqshard.errors import DataError, SampleError, TextOnlyError
from seqshard.notices import say_once

if TYPE_CHECKING:
    from seqshard.data.vision.collate import VisionCollator

Kind = Literal["samples", "pairs", "scored pairs", "prompts"]
_READ_KEYS = KEYS - {"input_ids", *TOKEN_KEYS}
_CHAT_KEYS = ("tools", "functions", "chat_template_kwargs")
_RECIPE_KEY = re.compile(r"\b(?:data|vision)\.[a-z_]+")
_RENAMES = re.compile(r"(?:(Try)|set) data\.columns.*?columns: (\{.*\})\)?")
_WITHOUT_A_RECIPE = {
    "data.chat_template": "set the chat_template of processing_class to one that can write it",
    "data.reasoning": 'move the reasoning into its message\'s "content" with Dataset.map, in <think> tags, if the '
    "template keeps those, or else remove it",
    "data.columns": "leave the column out with Dataset.remove_columns, if the model does not need it",
}
_DECODED_SOUND = {"array", "sampling_rate"}
_FIX = "Fix it, or filter it out of the dataset."


class _HeldPrompts(PromptSchema):
    def _other_columns(self, record: Record, prompt_key: str) -> dict[str, Any]:
        """They need not be JSON, so `Examples` takes them from the record itself."""
        return {}

    def chat_of(self, fields: Mapping[str, Any]) -> Conversation:
        # Some layouts have these within another column.
        columns = self._fields({name: value for name, value in fields.items() if name != "prompt"})
        own = _as_record({name: value for name, value in columns.items() if name in _CHAT_KEYS})
        return read_chat(_as_in_a_file(fields["prompt"]), self._fields_of(own), False, own)


_SCHEMAS = {"samples": Schema, "pairs": PairSchema, "scored pairs": ScoredPairSchema, "prompts": _HeldPrompts}


class _Media(NamedTuple):
    encoder: Encoder
    collate: "VisionCollator"


class Examples:
    """Reads a record as a line of a data file is read, but sets no limit on its length and writes no file.

    With a processor, images may be PIL images, and any medium a path or bytes. Relative paths start in the working
    directory.
    """

    def __init__(self, processor: Any, kind: Kind) -> None:
        if kind not in _SCHEMAS:
            raise ValueError(f'kind is {kind!r}, but must be "samples", "pairs", "scored pairs" or "prompts".')
        self._schema, self._processor = _SCHEMAS[kind](), processor
        is_processor = isinstance(processor, ProcessorMixin)
        self.tokenizer = processor.tokenizer if is_processor else processor
        self._takes_media = is_processor and hasattr(processor, "image_processor") and hasattr(processor, "image_token")
        self._media: _Media | None = None
        if self._takes_media and has_grids(processor):
            self._encoder: Encoder = self._for_media().encoder
        else:
            # Records of text need no vision extra.
            has_own = not self.tokenizer.chat_template or (_cuts_into_patches(processor) and processor.chat_template)
            self._encoder = Encoder(self.tokenizer, processor if has_own else None)

    def offer(self, tools: OfferedTools) -> None:
        """From now on, each prompt lists these."""
        self._schema = _HeldPrompts(tools=tools)

    def _for_media(self) -> _Media:
        if self._media is None:
            # These need the vision extra.
            from seqshard.data.vision.collate import VisionCollator
            from seqshard.data.vision.encoder import MultimodalEncoder
            from seqshard.data.vision.media import MAX_SOURCE_PIXELS, Budget, MediaReader

            budget = Budget(video_sound=getattr(self._processor, "load_audio_from_video", False))
            reader = MediaReader(self._processor, budget, MAX_SOURCE_PIXELS)
            self._media = _Media(MultimodalEncoder(reader, Sources(Path(), store=None)), VisionCollator(reader))
        return self._media

    def collate(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        if self._encoder.vision or (self._takes_media and any(self._shows_media(one) for row in rows for one in row)):
            return self._for_media().collate(rows)
        return collate_rows(rows)

    def _shows_media(self, document: Document) -> bool:
        """A rollout's has only their tokens, since its pixels are at hand."""
        ids = [one for kind in KINDS for one in getattr(self._processor, f"{kind}_token_ids") if one is not None]
        return bool(document.media or np.isin(document.ids, ids).any())

    def row(self, record: Mapping[str, Any]) -> Row:
        """A sample's documents, `[chosen, rejected]` or `[prompt]`."""
        try:
            try:
                return self._row(record, self._encoder)
            except TextOnlyError:
                if not self._takes_media:
                    raise
                return self._row(record, self._for_media().encoder)
        except SampleError as error:
            remedy = _in_a_script(error.remedy) or _FIX
            raise DataError(
                f"A record cannot be read as one of the {self._schema.kind}: {error.fault}. {remedy}"
            ) from None
        except DataError as error:
            raise DataError(_in_a_script(str(error)) or str(error)) from None
        finally:
            if self._media is not None:
                self._media.collate.reader.forget()

    def _row(self, record: Mapping[str, Any], encoder: Encoder) -> Row:
        if not isinstance(record, Mapping) or not all(isinstance(name, str) for name in record):
            raise SampleError(f"it is a {type(record).__name__}, and not a mapping from column names to values")
        key, samples, finish = self._schema.example(_as_record(record), encoder.vision)
        drafts = [encoder.draft(sample) for sample in samples]
        documents = finish(encoder.finish(drafts))
        for note in (note for one in (*samples, *drafts) for note in getattr(one, "notes", ())):
            say_once(f"Some records {note}")
        if isinstance(self._schema, PromptSchema):
            documents[0].fields.update({name: value for name, value in record.items() if not holds_prompt(name, key)})
        return [replace(document, origin="A record") for document in documents]


def chat_of(fields: Mapping[str, Any]) -> Conversation:
    """The chat that a prompt's `Document.fields` hold, with its tools and its variables for a template."""
    return _HeldPrompts().chat_of(fields)


def _as_record(record: Mapping[str, Any]) -> Record:
    read = {name: _as_in_a_file(one) if name.strip().lower() in _READ_KEYS else one for name, one in record.items()}
    # Beside a text, an array of sound is not read.
    read |= {key: _as_in_a_file(one) for key, one in read.items() if key in AUDIO_KEYS and not hasattr(one, "shape")}
    if isinstance(variables := read.get("chat_template_kwargs"), dict):
        # A `Dataset` gives every record the keys of all, and a template tells a null from an absent variable.
        read["chat_template_kwargs"] = present_fields(variables)
    return Record(read, "A record")


def _in_a_script(advice: str) -> str:
    """With what a script can do in the place of each sentence that names a recipe's keys."""
    advice = _RENAMES.sub(lambda found: f"{'Try to ' if found[1] else ''}rename the keys {found[2]}", advice)
    sentences = []
    for sentence in re.split(r"(?<=\.) ", advice):
        if not (keys := dict.fromkeys(_RECIPE_KEY.findall(sentence))):
            sentences.append(sentence)
        elif ways := "; or ".join(filter(None, map(_WITHOUT_A_RECIPE.get, keys))):
            sentences.append(f"{ways[0].upper()}{ways[1:]}.")
    return " ".join(sentences)


def _cuts_into_patches(processor: Any) -> bool:
    """The template of such a processor comes before its tokenizer's, also for text."""
    return all(hasattr(getattr(processor, f"{kind}_processor", None), "merge_size") for kind in VISUAL_KINDS)


def _as_in_a_file(value: Any, depth: int = 0) -> Any:
    """A copy, in the types that a file's reader gives."""
    if depth > MAX_NESTING:
        raise SampleError(f"it is nested too deeply (the limit is {MAX_NESTING} levels)")
    # A decoded cell of a `Dataset`, which is a dict or, with torchcodec, a decoder that answers as one.
    if hasattr(value, "get_all_samples") or (isinstance(value, Mapping) and value.keys() >= _DECODED_SOUND):
        return {"bytes": wave_file(value["array"], value["sampling_rate"], "a sound")}
    if isinstance(value, Mapping):
        return {str(key): _as_in_a_file(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):  # from pandas
        return [_as_in_a_file(item, depth + 1) for item in value]
    if isinstance(value, np.ndarray | Tensor):
        sound = 'a sound\'s {"array": ..., "sampling_rate": ...}'
        raise SampleError(f"it has an array where text, messages, a PIL image, {sound}, a path or bytes belong")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    # Without the vision extra, there is no Pillow to import.
    if "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image):
        from seqshard.data.vision.decoders import image_bytes

        return image_bytes(value)
    return value
