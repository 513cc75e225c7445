"""Read a conversation into what a chat template takes."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seqshard.data.files.json_files import decoded
from seqshard.data.formats.canonical import Entry, canonical_entries, system_text
from seqshard.data.formats.parts import MediaPart, PartReader, check_no_other_media
from seqshard.data.formats.tools import read_calls, read_tools
from seqshard.errors import SampleError


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    media: tuple[MediaPart, ...] = ()
    """The image, video and audio parts of `messages`, in order."""
    unlearned: frozenset[int] = frozenset()
    """The assistant's messages that are only context."""
    variables: dict[str, Any] = field(default_factory=dict)
    """For the chat template."""
    folder: Path = Path()
    """Where the relative paths of `media` start."""
    is_prompt: bool = False
    """Whether the model is to write the next turn. Then none is learned."""
    is_scored: bool = False
    """Whether a reward model reads it. Then its tokens are those of the template's one text for all its messages."""
    thinks: bool = False
    """Whether it is generated with thinking on, though none of its own turns may have reasoning."""
    notes: tuple[str, ...] = ()
    """What the user is told of how it was read. Each ends the sentence "3 sample(s) ..."."""

    def check_learned(self) -> None:
        if sum(message["role"] == "assistant" for message in self.messages) == len(self.unlearned):
            raise SampleError(
                f"it has no assistant turn{' to learn' * bool(self.unlearned)}, so it would teach nothing"
            )


def read_conversation(
    turns: list[Any], sample: dict[str, Any], vision: bool, folder: Path, context: int = 0, places_media: bool = False
) -> Conversation:
    """`sample` has the keys that go with the turns. The first `context` turns are not learned.

    With `places_media`, the media that it lists, and gives no place, come before the user's first text.
    """
    entries = canonical_entries(turns[:context]) + canonical_entries(turns[context:], context + 1)
    contents = [entry.message["content"] for entry in entries]
    check_no_other_media(sample, contents, is_chat=True, vision=vision)
    has_parts = any(isinstance(content, list) for content in contents)
    parts, tools = PartReader(sample, vision, tagged=not has_parts), read_tools(sample)
    if places_media and not has_parts:
        _place_media(entries, parts)
    system = system_text(sample.get("system"))
    messages, unlearned = [{"role": "system", "content": system}] if system else [], set()
    for entry in entries:
        message = entry.message
        message["content"] = parts.content(message["content"], message["role"], entry.number)
        if "tool_calls" in message:
            message["tool_calls"] = read_calls(message["tool_calls"], entry.number, tools)
        if system and entry is entries[0] and message["role"] == "system":
            if message["content"] != system:
                raise SampleError('it has both "system" and a system message, and they differ')
            messages.clear()
        if message["role"] == "assistant" and not (entry.is_learned and entry.number > context):
            unlearned.add(len(messages))
        messages.append(message)
    parts.check_all_used()
    variables = decoded(sample.get("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(variables, dict):
        raise SampleError('"chat_template_kwargs" is not an object')
    notes = tuple(dict.fromkeys(note for entry in entries for note in entry.notes))
    return Conversation(messages, tools, tuple(parts.media), frozenset(unlearned), variables, folder, notes=notes)


def content_text(content: str | list[dict[str, str]]) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _place_media(entries: list[Entry], parts: PartReader) -> None:
    questions = [entry.message for entry in entries if entry.message["role"] != "assistant"]
    if first := next((message for message in questions if message["role"] == "user"), None):
        first["content"] = parts.missing_tags(str([message["content"] for message in questions])) + first["content"]
