"""Valid records of every format, and what must become of their words while the rest is damaged.

A word such as Q1Q must be shown and not learned, Y1Y must be learned, and N1N must be shown.
"""

import json
import re
from itertools import count

from tests.support.chats import turns

WORD = re.compile(r"([QYN])\d+\1")
_CALL = {"type": "function", "id": "a", "function": {"name": "look", "arguments": '{"city": "<Y>"}'}}
_TOOL = {"name": "look", "description": "<Q>", "parameters": {"type": "object", "properties": {"city": {"type": "x"}}}}
_ASKED, _ANSWERED = [{"role": "user", "content": "<Q>"}], [{"role": "assistant", "content": "<Y>"}]
_SPOKEN = {"human": "<Q>", "function_call": '{"name": "look", "arguments": {}}', "observation": "<Q>", "gpt": "<Y>"}
_FLAT_TOOL = {"name": "look", "description": "<Q>", "input_schema": _TOOL["parameters"]}
_USE = {"type": "tool_use", "id": "a", "name": "look", "input": {"city": "<Y>"}}
_RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "<Q>"}]}
_BLOCKS = turns("<Q>", ["<Y>", _USE], [_RESULT, "<Q>"], "<Y>")
_CALLING = {"role": "tool_call", "content": '{"name": "look", "arguments": {"city": "<Y>"}}'}
_CALL_ROLES = [*turns("<Q>", "<Y>"), _CALLING, _CALLING, {"role": "tool_response", "content": "<Q>"}, *_ANSWERED]
_ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "<Q>"}]},
    {"type": "function_call", "call_id": "a", "name": "look", "arguments": '{"city": "<Y>"}'},
    {"type": "function_call_output", "call_id": "a", "output": "<Q>"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "<Y>"}]},
]
RECORDS = {
    "samples": [
        {"messages": turns("<Q>", "<Y>", ["<Q>", "<Q>"], "<Y>, é"), "system": "<Q>", "chat_template_kwargs": {"a": 1}},
        {"messages": turns(*["<Q>", "<Y>"] * 6)},
        {"messages": [*_ASKED, {"role": "assistant", "content": "<Q>", "weight": 0}, *turns("<Q>", "<Y>")]},
        {
            "messages": [
                *_ASKED,
                {"role": "assistant", "content": None, "tool_calls": [_CALL]},
                {"role": "tool", "content": "<Q>"},
                *_ANSWERED,
            ],
            "tools": [{"type": "function", "function": _TOOL}],
        },
        {"conversations": [{"from": who, "value": text} for who, text in _SPOKEN.items()], "tools": [_TOOL]},
        {"instruction": '<Q>, "so"', "input": "<Q>\n<Q>", "output": "<Y>", "history": [["<Q>", "<Y>"]]},
        {"instruction": "<Q>", "output": "<Y>"},
        {"prompt": _ASKED, "completion": _ANSWERED},
        {"prompt": "<Q> ", "completion": "<Y>"},
        {"text": "<Y>\n\n<Y>"},
        {"system": [{"type": "text", "text": "<Q>"}], "messages": _BLOCKS, "tools": [_FLAT_TOOL]},
        {"messages": _CALL_ROLES, "tools": [_TOOL], "label": True},
        {"input": _ITEMS, "instructions": "<Q>", "tools": [_TOOL]},
        {"history": [{"role": "user", "content": [{"type": "text", "value": "<Q>"}], "loss_weight": 0}, *_ANSWERED]},
        {"conversation": [{"system": "<Q>", "input": "<Q>", "output": "<Y>"}, {"input": "<Q>", "output": "<Y>"}]},
        {"query": "<Q>", "response": "<Y>", "history": [["<Q>", "<Y>"]]},
        {"segments": [{"label": False, "text": "<Q> "}, {"label": True, "text": "<Y>"}]},
        {"messages": [{"role": "assistant", "content": "<N>"}]},
        {"input_ids": [9, 8, 7, 6], "labels": [-100, -100, 7, 6], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [9, 8, 7], "loss_mask": [0, 1, 0], "position_ids": [0, 1, 2]},
    ],
    "pairs": [
        {"prompt": turns("<Q>", "<Q>", "<Q>"), "chosen": _ANSWERED, "rejected": _ANSWERED},
        {"prompt": "<Q> ", "chosen": "a <Y>", "rejected": "b <Y>"},
        {"instruction": "<Q>", "chosen": "<Y>", "rejected": {"from": "gpt", "value": "<Y>"}, "system": "<Q>"},
        {"chosen": turns("Why?", "<Y>"), "rejected": turns("Why?", "<Y>"), "prompt": "Why?"},
        {"input": {"messages": _ASKED}, "preferred_output": _ANSWERED, "non_preferred_output": _ANSWERED},
        {"messages": turns("<Q>", "<Y>"), "rejected_response": "<Y>"},
        {"chosen": "It is <N>", "rejected": "It is <N>"},
    ],
    "prompts": [
        {"prompt": turns("<Q>", "<Q>", "<Q>"), "reward_model": {"truth": [1, 2.5]}, "tools": [_TOOL]},
        {"prompt": "<Q>", "answer": "4"},
        {"query": "<Q>", "solution": "4"},
        {"instruction": "<Q>", "input": "<Q>", "answer": "4"},
    ],
}
WITH_IMAGES = [
    {"messages": turns([{"type": "image", "image": "a.png"}, "<Q>"], "<Y>")},
    {"messages": turns([{"type": "video", "video": ["a.png", "a.png"], "fps": 1}, "<Q>"], "<Y>")},
    {"messages": turns("<image><Q>", "<Y>"), "images": ["a.png"]},
]
KEYS = [
    *("messages", "conversations", "instruction", "input", "output", "history", "prompt", "completion", "response"),
    *("text", "input_ids", "labels", "attention_mask", "seq_lengths", "system", "tools", "functions", "chosen"),
    *("role", "content", "from", "value", "weight", "tool_calls", "function_call", "function", "name", "arguments"),
    *("reasoning_content", "chat_template_kwargs", "type", "image", "images", "video", "fps", "index", "bytes"),
    *("label", "loss", "train", "train_detail", "thinking", "reasoning_details", "refusal", "audios", "objects"),
    *("query", "trajectory", "segments", "rejected_messages", "tool_call_ids", "source", "input_schema", "thought"),
]
VALUES = [
    *("user", "assistant", "system", "tool", "function_call", "text", "image", "video", "<image>", "data:;base64,AA"),
    *("<|end|>", "<s>", "<|start|>assistant\n", "<think>", "</think>", "{{ 1 }}", _CALL, [_CALL], _ASKED, *_ANSWERED),
    *("tool_call", "tool_use", "tool_result", "thinking", "reasoning", "<audio>", "<IMG_CONTEXT>", _USE, _RESULT),
]
_PROMPT_KEYS = {"prompt", "messages", "conversations", "instruction"}
_PER_TOKEN = ("input_ids", "attention_mask", "labels", "loss_mask")
_DECIDING = ("role", "from", "weight", "type", "label", "loss", "train", "train_detail")


def numbered(records):
    numbers = count()
    return json.loads(re.sub(r"<([QYN])>", lambda word: f"{word[1]}{next(numbers)}{word[1]}", json.dumps(records)))


def words_in(text):
    return [found[0] for found in WORD.finditer(text)]


def _places(value, way=()):
    """Each word, with the keys that lead to it and the values beside them that say whose word it is."""
    if isinstance(value, dict):
        way += tuple(repr(value.get(key)) for key in _DECIDING)
        return [place for key, item in value.items() for place in _places(item, (*way, key))]
    if isinstance(value, list):
        numbers = range(len(value)) if way[-2:] == ("history", None) else [None] * len(value)
        return [place for at, item in zip(numbers, value, strict=True) for place in _places(item, (*way, at))]
    return [(word, way) for word in words_in(str(value))]


def check_words(original, record, documents, tokenizer):
    """Those that are only where they were. A new prompt may take the place of the old."""
    if (record.keys() - original.keys()) & _PROMPT_KEYS or not {key.strip().lower() for key in record} >= {*original}:
        return
    if original.keys() & {"history", "input"} and (record.keys() - original.keys()) & {"output", "response", "query"}:
        return  # the chat is then only its prompt
    before, after = _places(original), _places(record)
    shown = "".join(tokenizer.decode(one.ids.tolist()) for one in documents)
    learned = "".join(tokenizer.decode(one.ids[one.trained].tolist()) for one in documents)
    for word, way in before:
        if [place for place in after if place[0] == word] == [(word, way)]:
            assert word in shown, f"{word} of {record!r:.300} is not shown"
            assert word[0] == "N" or (word in learned) == (word[0] == "Y"), (
                f"{word} of {record!r:.300} is on the wrong side"
            )


def check_token_ids(record, document):
    cells = {key.strip().lower(): one for key, one in record.items() if one is not None and one == one}
    lists = {key: json.loads(one) if isinstance(one, str) else one for key, one in cells.items() if key in _PER_TOKEN}
    ids = lists["input_ids"]
    real, labels, mask = (lists.get(key, [1] * len(ids)) for key in _PER_TOKEN[1:])
    kept = [at for at, is_real in enumerate(real) if is_real]
    assert document.ids.tolist() == [ids[at] for at in kept], record
    assert document.trained.tolist() == [at > kept[0] and labels[at] != -100 and mask[at] == 1 for at in kept], record
