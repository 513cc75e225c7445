"""Run a model's processor on one medium, and see the text that it writes and the options that it sets.

Processors share no method that gives a medium's tokens: some have `replace_image_token`, and others do it all in
`__call__`, or change the text around it. But each gives the finished text to its tokenizer.
"""

import copy
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from seqshard.data.formats.parts import Kind

PARTS: dict[Kind, str] = {"image": "image_processor", "video": "video_processor", "audio": "feature_extractor"}
INPUTS: dict[Kind, str] = {"image": "images", "video": "videos", "audio": "audio"}
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
_GRID_PROCESSORS = {f"{model}Processor" for model in ("Qwen2VL", "Qwen2_5_VL", "Qwen3VL", "Glm4v", "Glm46V")}
_EDGE = "\0"
_TOKENIZING = threading.Lock()
"""A call may change a tokenizer's padding."""


def has_grids(processor: Any) -> bool:
    """Whether it is one of Qwen-VL's or GLM-4V's, for which a medium's grid of patches says all."""
    return any(one.__name__ in _GRID_PROCESSORS for one in type(processor).__mro__)


@dataclass(frozen=True)
class Result:
    prefix: str
    """What it writes before every text, such as Janus's system prompt."""
    text: str
    """In the place of the first placeholder."""
    tensors: dict[str, Tensor]
    token_types: str | None
    """The name under which it marks the tokens of media."""
    adds_special_tokens: bool


class _Watched:
    """Stands for a part of a processor, and passes its calls to `on_call`."""

    def __init__(self, part: Any, on_call: Callable[..., Any]) -> None:
        self._part, self._on_call = part, on_call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._part, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._on_call(*args, **kwargs)


class _Seen(Exception):
    """Ends a call of which no more is needed."""


class Processing:
    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __reduce__(self) -> tuple[Any, ...]:
        return Processing, (self._processor,)

    @cached_property
    def _tokenizer(self) -> Any:
        """The padding that a processor turns on would reach the texts that other threads tokenize."""
        return copy.deepcopy(self._processor.tokenizer)

    def run(self, placeholders: list[str], **inputs: Any) -> Result:
        seen: dict[str, Any] = {}

        def tokenize(text: Any, **options: Any) -> Any:
            seen.update(options, text=text if isinstance(text, str) else text[0])
            with _TOKENIZING:
                return self._tokenizer(text, **options | {"verbose": False})

        processor = copy.copy(self._processor)
        processor.tokenizer = _Watched(self._processor.tokenizer, tokenize)
        outputs = dict(processor(text=[_EDGE.join(["", *placeholders])], return_tensors="pt", **inputs))
        # A tokenizer may give token types of its own, which are all 0.
        types = next((name for name in TOKEN_TYPES if name in outputs and outputs[name].any()), None)
        per_token = ("input_ids", "attention_mask", *TOKEN_TYPES)
        tensors = {name: one for name, one in outputs.items() if name not in per_token and isinstance(one, Tensor)}
        prefix, text, *_ = seen["text"].split(_EDGE)
        return Result(prefix, text, tensors, types, seen.get("add_special_tokens", True))

    def options(self, kind: Kind, placeholder: str, blank: Any) -> dict[str, Any]:
        """With which it calls its part for this kind. They need not be that part's defaults."""
        seen: dict[str, Any] = {}

        def see(*args: Any, **options: Any) -> None:
            seen.update(options)
            raise _Seen

        processor = copy.copy(self._processor)
        setattr(processor, PARTS[kind], _Watched(getattr(processor, PARTS[kind]), see))
        processor.load_audio_from_video = False  # a blank has no track
        with suppress(_Seen):
            processor(text=[placeholder], return_tensors="pt", **{INPUTS[kind]: [blank]})
        return {name: value for name, value in seen.items() if name != INPUTS[kind]} | {"return_tensors": "pt"}
