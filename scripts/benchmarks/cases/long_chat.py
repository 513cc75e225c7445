"""The time from a file with one long conversation to its document, as its rounds grow."""

import json
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from itertools import pairwise
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple

from transformers import AutoTokenizer

from benchmarks.harness.report import Report, Rows
from seqshard.data.encoder import Encoder
from seqshard.data.files.hub import Choice
from seqshard.data.files.locations import locate
from seqshard.data.prepare import Rules, Tally, read_documents

Message = dict[str, Any]
MOST_FOR_TEN_TIMES = 12
_MARKUP = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]")
_TEXT = "The ferry leaves the north pier at seven, and returns before the evening tide. "
_SCHEMA = {"type": "object", "properties": {"day": {"type": "string", "description": "A day"}}, "required": ["day"]}
_TOOLS = [{"type": "function", "function": {"name": "timetable", "description": "Sailings", "parameters": _SCHEMA}}]
# A template's EOS, and whether it has a place for reasoning.
TEMPLATES = {
    "smollm2": ("<|im_end|>", False),
    "qwen2_5": ("<|im_end|>", False),
    "llama3_1": ("<|eot_id|>", False),
    "qwen3": ("<|im_end|>", True),
    "glm4moe": ("<|endoftext|>", True),
    "mistral_7b_v0_3": ("</s>", False),
    "gptoss": ("<|return|>", True),
    "gemma4": ("<eos>", True),
}


def run(settings: SimpleNamespace, report: Report) -> None:
    """The templates are TRL's copies, on the model's tokenizer with their tokens added. Times are CPU times.

    gpt-oss's and Gemma 4's run only if named: they scan the conversation for each message, so that writing it just once
    takes quadratic time. The target is for conversations that stay one path, since a batch has each path in full.
    """
    rows: Rows = {}
    sizes, growths = settings.chat_rounds, list[float]()
    for name in settings.templates:
        (eos, thinks), tokenizer = TEMPLATES[name], AutoTokenizer.from_pretrained(settings.model)
        tokenizer.chat_template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text("utf-8")
        tokenizer.add_special_tokens({"eos_token": eos})
        tokenizer.add_tokens(sorted(set(_MARKUP.findall(tokenizer.chat_template))), special_tokens=True)
        for kind, make in [("chat", chat), ("tool calls", tool_calls)][: 1 if name == "smollm2" else 2]:
            prepare = partial(prepared, tokenizer, partial(make, thinks), max(sizes))
            passes = [{count: prepare(count) for count in sizes} for _ in range(settings.rounds)]
            row = rows[title := f"{name}, {kind}"] = {"paths": (paths := passes[0][max(sizes)].paths)}
            row |= {f"{count:,} rounds, s": median(one[count].seconds for one in passes) for count in sizes}
            for fewer, more in pairwise(sizes):
                growth = median(one[more].seconds / one[fewer].seconds for one in passes) * 10 * fewer / more
                row[f"growth for ten times, to {more:,}"] = growth
                growths += [growth] if paths == 1 else []
            report.progress(f"{title}: {row}")
    report.table("From file to document", rows)
    report.target(
        "one path's largest growth for ten times the rounds", max(growths, default=None), "at most", MOST_FOR_TEN_TIMES
    )


def chat(thinks: bool, count: int) -> dict[str, Any]:
    """Its turns start and end in white space."""
    messages: list[Message] = []
    for at in range(count):
        messages += [{"role": "user", "content": f" And on day {at}?\n"}, answer(thinks, f"\nDay {at}: {_TEXT}")]
    return {"messages": messages}


def tool_calls(thinks: bool, count: int) -> dict[str, Any]:
    messages: list[Message] = [{"role": "user", "content": "When does the ferry sail?"}]
    for at in range(count):
        function = {"name": "timetable", "arguments": {"day": str(at)}}
        call = answer(thinks, "") | {"tool_calls": [{"type": "function", "id": f"c{at:08}", "function": function}]}
        result = {"role": "tool", "name": "timetable", "tool_call_id": f"c{at:08}", "content": f"Day {at}: {_TEXT * 4}"}
        messages += [call, result]
    return {"messages": [*messages, answer(thinks, _TEXT)], "tools": _TOOLS}


def answer(thinks: bool, text: str) -> Message:
    return {"role": "assistant", "content": text} | ({"reasoning_content": "The day matters."} if thinks else {})


class Prepared(NamedTuple):
    seconds: float
    paths: int


def prepared(tokenizer: Any, make: Callable[[int], dict[str, Any]], total: int, count: int) -> Prepared:
    """One conversation of `count` rounds, as the mean in a file of `total` rounds.

    Python's full garbage collections are rare and long, so one short conversation would mostly pay for none. The
    encoder has probed the template on a short sample. A variable that differs keeps it from reusing any check.
    """
    encoder, rules, copies = Encoder(tokenizer), Rules(max_length=2**30), total // count
    with tempfile.TemporaryDirectory() as folder:
        for chats in ([make(9)], [make(count) | {"chat_template_kwargs": {"copy": at}} for at in range(copies)]):
            (path := Path(folder) / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
            started, tally = time.process_time(), Tally()
            list(read_documents(locate(path, rules.schema, Choice()).records(None), encoder, rules, tally))
        return Prepared((time.process_time() - started) / copies, tally.paths // copies)
