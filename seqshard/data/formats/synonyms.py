"""What other tools call the keys, roles and parts of a sample. A new layout is a few more words here."""

from collections.abc import Collection, Mapping
from typing import Any

from seqshard.errors import SampleError

COLUMNS = {
    "conversations": ("conversation",),
    "output": ("response",),
    "completion": ("response",),
    "input": ("context",),
    "system": ("system_prompt",),
}
"""Other names of a record's keys."""
LAYOUTS = (
    {"preferred_output": "chosen", "non_preferred_output": "rejected"},  # OpenAI
    {"chosen_messages": "chosen", "rejected_messages": "rejected"},  # LlamaFactory
    {"chosen_response": "chosen", "rejected_response": "rejected"},  # axolotl
    {"messages": "chosen", "rejected_messages": "rejected"},  # ms-swift
    {"output": "chosen", "rejected_response": "rejected"},  # ms-swift
    {"query": "instruction"},  # ms-swift
    {"question": "instruction", "output": "output"},  # axolotl's OpenOrca
    {"segments": "text"},  # axolotl
)
"""Keys that stand for others only together, and only in a record that is no sample without them."""
CHATS = ("history", "trajectory", "input")
"""Where such a record may have its messages: SWE-agent's, OpenHands' and OpenAI's."""

MESSAGE_KEYS = {"role": ("from",), "content": ("value",)}
SPARE_CONTENTS = ("text", "system_prompt")
"""What a message says if it has no content."""
ROLES = {
    "system": (),
    "developer": (),
    "user": ("human",),
    "assistant": ("gpt", "chatgpt", "bot", "model", "ai", "pretrain", "function_call", "tool_call"),
    "tool": ("observation", "function", "function_response", "tool_response", "ipython"),
}
CALLERS = ("function_call", "tool_call")
"""The roles whose content is a call."""
ROUNDS = {
    "system": ("system",),
    "user": ("human", "user", "input", "query", "instruction"),
    "assistant": ("assistant", "gpt", "output", "response"),
}
"""The keys of an entry that is a question with its answer, as xtuner and ms-swift write them."""

PARTS = {
    "text": ("input_text", "output_text", "refusal"),
    "reasoning": ("thinking", "reasoning_text", "summary_text", "reasoning.text", "reasoning.summary"),
    "encrypted": ("redacted_thinking", "reasoning.encrypted"),
    "tool_call": ("tool_use", "function_call"),
    "tool_result": ("function_call_output",),
    "image": ("image_url", "input_image"),
    "video": ("video_url",),
    "audio": ("audio_url", "input_audio"),
}
"""By their "type". OpenAI's Responses API has some of them among the messages."""
PART_KEYS = {
    "text": ("text", "value", "content", "refusal"),
    "reasoning": ("thinking", "reasoning", "text", "value", "content", "summary"),
    "arguments": ("arguments", "input"),
    "result": ("content", "output", "value"),
    "call_id": ("tool_use_id", "call_id", "tool_call_id", "id"),
}
MEDIA_TAGS = {"<IMG_CONTEXT>": "image", "<VIDEO_CONTEXT>": "video"}
"""Where xtuner shows a message's image and video parts."""
MEDIA_FACTS = ("image_wh", "width", "height", "origin_video_length", "origin_fps", "cache_control")
"""Keys of such a part that ask for no change to the pixels."""

REASONING = ("reasoning_content", "thinking", "reasoning", "reasoning_details", "thinking_blocks")
WEIGHTS = ("weight", "loss", "loss_weight", "loss_scale", "train", "training", "output_with_loss")
SPAN_WEIGHTS = ("train_detail", "training_detail")
SAMPLE_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_weights", "loss_scale")
LABELS = ("label", "kto_tag")


def inverted(table: Mapping[str, tuple[str, ...]]) -> dict[str, str]:
    """From each name, the canonical one too, to the canonical one."""
    return {other: name for name, others in table.items() for other in (name, *others)}


ROLE_OF, TYPE_OF, SPEAKER_OF = inverted(ROLES), inverted(PARTS), inverted(ROUNDS)
_MESSAGE_KEYS = frozenset(
    [*inverted(MESSAGE_KEYS), "tool_calls", "function_call", "tool_call_id", "name", "images", "videos", "audios"]
) | {*REASONING, *WEIGHTS, *SPAN_WEIGHTS}


def keys_of(turn: Any) -> dict[str, Any]:
    """Of a message that has not been read yet, as in the next four."""
    return present_fields(turn, _MESSAGE_KEYS) if isinstance(turn, dict) else {}


def speaker_of(turn: dict[str, Any]) -> Any:
    return turn.get("role", turn.get("from"))


def role_of(turn: Any) -> str | None:
    return ROLE_OF.get(str(speaker_of(keys_of(turn))).strip().lower())


def content_of(turn: Any) -> Any:
    keys = keys_of(turn)
    return keys.get("content", keys.get("value"))


def is_like_turn(item: dict[str, Any]) -> bool:
    """Whether it names a speaker, in words known or not. A mail is "from" someone too, and a poem has an author."""
    keys = {key.strip().lower(): value for key, value in item.items() if isinstance(value, str | list)}
    if any(str(keys.get(key)).strip().lower() in ROLE_OF for key in ("role", "from", "speaker", "author", "sender")):
        return True
    says = keys.keys() & {"content", "value", "text", "utterance", "message"}
    return bool(says and keys.keys() & {"role", "speaker"}) or keys.keys() >= {"from", "value"}


def is_round(turn: dict[str, Any]) -> bool:
    """It has a question and an answer, or nothing but one of them."""
    if not turn or speaker_of(turn) is not None:
        return False
    speakers = {SPEAKER_OF.get(key.strip().lower()) for key in turn}
    return {"user", "assistant"} <= speakers or None not in speakers


def first_of(fields: dict[str, Any], keys: Collection[str] = (), default: Any = None) -> Any:
    """An export may fill the keys that belong to other kinds of parts with empty values."""
    given = [fields[key] for key in keys or fields if key in fields]
    return next((value for value in given if value not in ("", [])), given[0] if given else default)


def present_fields(fields: dict[str, Any], known: Collection[str] = ()) -> dict[str, Any]:
    """Exports fill absent keys with null. The `known` keys may be in any case, and have spaces around them."""
    present = {}
    for key, value in fields.items():
        if value is not None:
            name = key if key in known or (plain := key.strip().lower()) not in known else plain
            if name in present:
                raise SampleError(f'it has "{name}" twice, in different spellings')
            present[name] = value
    return present
