"""Pairs and prompts from records that are in memory, for the trainers that are used without a recipe."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor
from transformers import ProcessorMixin

from seqshard.data.encoder import Encoder
from seqshard.data.files.records import MAX_NESTING, Record
from seqshard.data.formats.pairs import PairSchema
from seqshard.data.formats.parts import KINDS
from seqshard.data.formats.prompts import PromptSchema, holds_prompt
from seqshard.data.formats.sft import KEYS, TOKEN_KEYS
from seqshard.data.formats.synonyms import present_fields
from seqshard.data.packing import Row, collate_rows
from seqshard.data.vision.media_files import Sources
from seqshard.errors import DataError, SampleError

_READ_KEYS = KEYS - {"input_ids", *TOKEN_KEYS}


class _HeldPrompts(PromptSchema):
    def _other_columns(self, record: Record, prompt_key: str) -> dict[str, Any]:
        """They need not be JSON, so `Examples` takes them from the record itself."""
        return {}


_SCHEMAS = {"pairs": PairSchema, "prompts": _HeldPrompts}


class Examples:
    """Reads a record as a line of a data file is read, but sets no limit on its length and writes no file.

    With a processor, images may be PIL images, paths or bytes. Relative paths start in the working directory.
    """

    def __init__(self, processor: Any, kind: Literal["pairs", "prompts"]) -> None:
        if kind not in _SCHEMAS:
            raise ValueError(f'kind is {kind!r}, but must be "pairs" or "prompts".')
        self._schema, self._reader = _SCHEMAS[kind](), None
        self.collate: Callable[[Sequence[Row]], dict[str, Tensor]] = collate_rows
        is_processor = isinstance(processor, ProcessorMixin)
        self.tokenizer = processor.tokenizer if is_processor else processor
        if is_processor and _cuts_into_patches(processor):
            # These need the vision extra.
            from seqshard.data.vision.collate import MultimodalEncoder, VisionCollator
            from seqshard.data.vision.media import MAX_SOURCE_PIXELS, Budget, MediaReader

            self._reader = MediaReader(processor, Budget(), MAX_SOURCE_PIXELS)
            self._encoder: Encoder = MultimodalEncoder(self._reader, Sources(Path(), store=None))
            self.collate = VisionCollator(self._reader)
        else:
            self._encoder = Encoder(self.tokenizer, None if self.tokenizer.chat_template else processor)

    def row(self, record: Mapping[str, Any]) -> Row:
        """`[chosen, rejected]` or `[prompt]`."""
        try:
            return self._row(record)
        except SampleError as error:
            raise DataError(
                f"A record cannot be read as one of the {self._schema.kind}: {error.fault}. Fix it, or filter it out "
                "of the dataset."
            ) from None
        finally:
            if self._reader is not None:
                self._reader.forget()

    def _row(self, record: Mapping[str, Any]) -> Row:
        if not isinstance(record, Mapping) or not all(isinstance(name, str) for name in record):
            raise SampleError(f"it is a {type(record).__name__}, and not a mapping from column names to values")
        read = {name: _as_in_a_file(one) if name.strip().lower() in _READ_KEYS else one for name, one in record.items()}
        if isinstance(variables := read.get("chat_template_kwargs"), dict):
            # A `Dataset` gives every record the keys of all, and a template tells a null from an absent variable.
            read["chat_template_kwargs"] = present_fields(variables)
        key, samples, finish = self._schema.example(Record(read, "A record"), self._encoder.vision)
        documents = finish(self._encoder.finish([self._encoder.draft(sample) for sample in samples]))
        if isinstance(self._schema, PromptSchema):
            documents[0].fields.update({name: value for name, value in record.items() if not holds_prompt(name, key)})
        return [replace(document, origin="A record") for document in documents]


def _cuts_into_patches(processor: Any) -> bool:
    """As those of the vision-language families do. Others, such as Gemma 3's, are for text only, as in a recipe."""
    return all(hasattr(getattr(processor, f"{kind}_processor", None), "merge_size") for kind in KINDS)


def _as_in_a_file(value: Any, depth: int = 0) -> Any:
    """A copy, in the types that a file's reader gives."""
    if depth > MAX_NESTING:
        raise SampleError(f"it is nested too deeply (the limit is {MAX_NESTING} levels)")
    if isinstance(value, Mapping):
        return {str(key): _as_in_a_file(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object):  # from pandas
        return [_as_in_a_file(item, depth + 1) for item in value]
    if isinstance(value, np.ndarray | Tensor):
        raise SampleError("it has an array where text, messages, a PIL image, a path or bytes belong")
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    # Without the vision extra, there is no Pillow to import.
    if "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image):
        from seqshard.data.vision.decoders import image_bytes

        return image_bytes(value)
    return value
