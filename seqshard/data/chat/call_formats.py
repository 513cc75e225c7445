"""How the common model families write tool calls, as response templates for transformers' parser.

They read a turn without its stop token, after a prefix that is empty or an open `<think>`.
"""

from typing import Any

_TEXT = {"content": "text", "content_args": {"strip": False}, "repeats": True, "join": ""}
_THINKING = {"reasoning_content": {"open": "<think>", "close": "</think>", **_TEXT}}
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# Where the model leaves an optional newline, white space of its own is kept: it may be a program's indentation.
_XML_ARGUMENT = r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"
_GLM_ARGUMENT = r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
# The recipient stands before the channel or after it.
_HARMONY_CALL = (
    r"(?:<\|channel\|>\w+)?\s*to=functions\.(?P<name>[^\s<]+)\s*(?:<\|channel\|>\w+)?\s*(?:<\|constrain\|>)?\w*"
    r"<\|message\|>"
)


def _format(opener: str, closer: str, fields: dict[str, Any] | None = None, **calls: Any) -> dict[str, Any]:
    calls = {"open_pattern": opener, "close_pattern": closer, "content": "json", "transform": _NAMED, **calls}
    return {
        "defaults": {"role": "assistant"},
        "start_anchor_pattern": r"\A",
        "fields": {**(fields or {"content": _TEXT, **_THINKING}), "tool_calls": {"repeats": True, **calls}},
    }


def _tags(pattern: str) -> dict[str, Any]:
    """Such values are text, until the tool's schema gives them their types."""
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


def _channel(names: str) -> dict[str, Any]:
    return {"open_pattern": rf"<\|channel\|>(?:{names})<\|message\|>", "close": "<|end|>", **_TEXT}


CALL_FORMATS = {
    "Hermes and Qwen": _format("<tool_call>", "</tool_call>", transform={"type": "function", "function": "{content}"}),
    "Qwen3.5": _format(r"<tool_call>\s*<function=(?P<name>[^>\n]+)>", "</tool_call>", **_tags(_XML_ARGUMENT)),
    "GLM": _format(r"<tool_call>\s*(?P<name>[^\s<]+)", "</tool_call>", **_tags(_GLM_ARGUMENT)),
    "Llama 3": _format(
        r'(?:<\|python_tag\|>)?\{\s*(?:"type":\s*"function",\s*)?"name":\s*"(?P<name>[^"]+)",\s*"parameters":',
        r"\}\s*\Z",
    ),
    "gpt-oss": _format(
        _HARMONY_CALL, r"<\|end\|>", {"thinking": _channel("analysis"), "content": _channel("final|commentary")}
    ),
    "Gemma 4": _format(
        r"<\|tool_call>call:(?P<name>[^{]+)",
        r"<tool_call\|>",
        {"content": _TEXT, "reasoning_content": {"open": "<|channel>thought\n", "close": "<channel|>", **_TEXT}},
        content_args={"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
    ),
    "Mistral": _format(r"\[TOOL_CALLS\](?P<name>[\w-]+)\[ARGS\]", r"(?=\[TOOL_CALLS\])"),
}
