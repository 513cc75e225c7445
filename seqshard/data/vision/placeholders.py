"""The text that a chat template writes for an image, a video or a sound."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from seqshard.data.chat.template import ASKED, any_of
from seqshard.data.formats.parts import KINDS, Kind
from seqshard.data.stop_tokens import TEMPLATE_ERRORS

_GRID_MARKERS = (
    ("<|vision_start|>", "<|vision_end|>"),
    ("<|begin_of_image|>", "<|end_of_image|>"),
    ("<|begin_of_video|>", "<|end_of_video|>"),
)


def placeholder_of(processor: Any, kind: Kind) -> str | None:
    """The token that the processor expands."""
    return getattr(processor, f"{kind}_placeholder_token", None) or getattr(processor, f"{kind}_token", None)


class Placeholders:
    """A slot is a placeholder with the markers that the template writes around it, which must stay with it."""

    def __init__(self, processor: Any, slots: dict[str, Kind], tokens: Iterable[str]) -> None:
        """`slots` are patterns. `tokens` are the others that only a medium may bring."""
        self._slots = {re.compile(slot): kind for slot, kind in slots.items()}
        tokens = {*tokens, *filter(None, (placeholder_of(processor, kind) for kind in KINDS))}
        self.reserved = re.compile("|".join([*slots, any_of(tokens).pattern]))
        vocabulary = processor.tokenizer.get_added_vocab()
        self.reserved_ids = [vocabulary[token] for token in tokens if token in vocabulary]

    def kind_of(self, text: str) -> Kind | None:
        return next((kind for slot, kind in self._slots.items() if slot.fullmatch(text)), None)

    @classmethod
    def of_grids(cls, processor: Any, kinds: Sequence[Kind]) -> "Placeholders":
        """Qwen-VL and GLM-4V find their positions by these markers, so no template may do without them."""
        vocabulary = processor.tokenizer.get_added_vocab()
        markers = [pair for pair in _GRID_MARKERS if pair[0] in vocabulary]
        slots = {f"{start}{placeholder_of(processor, kind)}{end}": kind for start, end in markers for kind in kinds}
        patterns = {re.escape(slot): kind for slot, kind in slots.items()}
        return cls(processor, patterns, (marker for pair in markers for marker in pair))

    @classmethod
    def probed(cls, processor: Any, kinds: Sequence[Kind], expansion: str) -> "Placeholders":
        """`expansion` is an image's, whose tokens need not be the placeholder."""
        named = (getattr(processor, name, None) for name in dir(processor) if name.endswith("_token"))
        names = {*processor.tokenizer.get_added_vocab(), *(one for one in named if isinstance(one, str))}
        # Line breaks, digits and words may be added tokens too.
        token = any_of(name for name in names if re.match(r"[^\w\s].", name))
        plain, slots, tokens = set(token.findall(_written(processor))), {}, set(token.findall(expansion))
        for kind in kinds:
            placeholder = str(placeholder_of(processor, kind))
            text = next((side for side in _written(processor, {"type": kind}).split(ASKED) if placeholder in side), "")
            markers: dict[str, re.Match[str]] = {}
            for found in token.finditer(text):
                if found[0] not in plain:
                    markers.setdefault(found[0], found)
            spans = [found.span() for found in markers.values()]
            slot = text[spans[0][0] : spans[-1][1]] if placeholder in markers else placeholder
            # A template may number its media.
            slots[r"\d+".join(map(re.escape, re.split(r"\d+", slot)))] = kind
            tokens |= markers.keys()
        return cls(processor, slots, tokens)


def _written(processor: Any, *parts: dict[str, str]) -> str:
    """Empty if there is no template, or it takes no such message."""
    owner = processor if processor.chat_template else processor.tokenizer
    with suppress(*TEMPLATE_ERRORS):
        if owner.chat_template:
            content = [*parts, {"type": "text", "text": ASKED}]
            return owner.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    return ""
