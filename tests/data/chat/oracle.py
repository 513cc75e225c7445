"""What a chat template's generation gives each turn and expects of it, from `apply_chat_template` alone.

Every piece of a sample is a word of its own, such as `QUESTION1`, so a rendering shows which pieces it holds.
"""

import itertools
import json
import os
import re
from functools import cache

PIECE = re.compile(r"(SYSTEM|TOOLS|QUESTION|THOUGHT|ANSWER|CALL|RESULT)\d")
FIELDS = ("reasoning_content", "thinking", "reasoning")
THINKING_ON = {"enable_thinking": True, "thinking": True}
BLOCKS = {"<think>": "</think>", "<|channel>thought": "<channel|>", "[THINK]": "[/THINK]"}
_INLINE = re.compile(r"<think>\s*(.*?)\s*</think>\s*(.*)", re.DOTALL)
_TAG = "|".join(map(re.escape, [*BLOCKS, *BLOCKS.values()]))


def pieces(value):
    return [found[0] for found in PIECE.finditer(value if isinstance(value, str) else json.dumps(value))]


def _spell(message, thoughts, parts, empty, json_arguments):
    """One of the ways in which a server may hand a message to a template."""
    message = dict(message)
    text, thought = message.pop("content") or "", message.pop("reasoning_content", None)
    if thoughts != "as written" and (inline := _INLINE.match(text)):
        thought, text = inline.groups()
    if thought and thoughts == "field":
        message |= dict.fromkeys(FIELDS, thought)
    elif thought and thoughts != "left out":
        text = f"<think>\n{thought}\n</think>\n\n{text}"
    if json_arguments and "tool_calls" in message:
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return message | {"content": [{"type": "text", "text": text}] if parts else text or empty}


class Oracle:
    def __init__(self, tokenizer, stops, sample, variables):
        self.tokenizer, self.messages, self.tools = tokenizer, sample["messages"], sample.get("tools")
        self.variables, self.stop = variables, re.compile("|".join(map(re.escape, stops)))
        self.turns = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        self.render = cache(self._render)
        self.forms = list(itertools.product([False, True], ["", None], [False, True]))

    def _render(self, count, prompt, thoughts, form, more=()):
        """Empty where the template raises."""
        messages = [*self.messages[:count], *({"role": role, "content": "more"} for role in more)]
        try:
            return self.tokenizer.apply_chat_template(
                [_spell(message, thoughts, *form) for message in messages],
                tools=self.tools,
                add_generation_prompt=prompt,
                tokenize=False,
                **self.variables,
            )
        except Exception:
            return ""

    def prompts(self, index):
        """The generation prompts of a turn that hold the most of what came before it."""
        found = []
        for thoughts in ("field",) if self.has_field else ("as written", "left out"):
            found += [self.render(index, True, thoughts, form) for form in self.forms]
        found = [text for text in found if text and "'type': 'text'" not in text]
        most = max((len(set(pieces(text))) for text in found), default=0)
        return list(dict.fromkeys(text for text in found if len(set(pieces(text))) == most))

    @property
    def has_field(self):
        return _has_field(self.tokenizer)

    @property
    def thinks(self):
        return self.has_field or re.search(r"</?think>", self.tokenizer.chat_template) is not None

    def answers(self, index, thoughts):
        """The renderings that end with this turn's stop token, and hold the most of the turn."""
        own, found = set(pieces(self.messages[index])), []
        for form in self.forms:
            text = self.render(index + 1, False, thoughts, form)
            if not (held := [piece for piece in PIECE.finditer(text) if piece[0] in own]):
                continue
            if not self.stop.search(text, held[-1].end()):
                # The model stops by opening the next speaker's turn.
                speaker = "tool" if "tool_calls" in self.messages[index] else "user"
                longer = self.render(index + 1, False, thoughts, form, (speaker,))
                text += self.stop.findall(longer[: longer.rindex("more")])[-1]
            found.append(text[: self.stop.search(text, held[-1].end()).end()])
        found = [text for text in found if "'type': 'text'" not in text]
        most = max((len(own & set(pieces(text))) for text in found), default=0)
        return [text for text in found if len(own & set(pieces(text))) == most]

    def lost(self, is_prompt=False):
        """The kinds of pieces that the template cannot express, with "RAISES" if it rejects a turn."""
        lost, seen = set(), 0
        for index in [len(self.messages)] if is_prompt else self.turns:
            given = [self.tools, [one for one in self.messages[seen:index] if one["role"] != "assistant"]]
            if prompts := self.prompts(index):
                lost |= set(pieces(given)) - set(pieces(prompts[0]))
                calls = [one.get("tool_calls") for one in self.messages[:index]]
                lost |= set(pieces(calls)) - set(pieces(prompts[0])) if is_prompt else set()
            else:
                lost.add("RAISES")
            seen = index
            if is_prompt:
                break
            if not any(self.render(index + 1, False, "left out", form) for form in self.forms):
                lost.add("RAISES")
            message = self.messages[index]
            written = pieces(self.answers(index, "left out"))
            lost |= {piece for piece in pieces(message) if piece not in written and "THOUGHT" not in piece}
            if "reasoning_content" in message and not self.thinks:
                lost.add("THOUGHT")
            if self.has_field and not any(self.render(index + 1, False, "field", form) for form in self.forms):
                lost.add("RAISES")
        return {piece.rstrip("0123456789") for piece in lost}

    def check_target(self, index, prompt, target):
        own = pieces(self.messages[index])
        assert sorted(pieces(target)) == sorted(own), "each piece of the turn is learned once, and no other"
        assert [found.end() for found in self.stop.finditer(target)] == [len(target)], "it ends at its first stop token"
        # Gemma 4 holds back the text beside a call until the next turn is written.
        late = "|".join(set(pieces(self.messages[:index])) - set(pieces(prompt))) or "$^"
        thoughts = "field" if self.has_field else "as written"
        exact = [
            re.sub(late, "", text[len(prompt) :]) for text in self.answers(index, thoughts) if text.startswith(prompt)
        ]
        if exact := [text for text in exact if sorted(pieces(text)) == sorted(own) and _closes_blocks(prompt, text)]:
            assert target in exact
            return
        # The template's turn does not go on from its own prompt, or lacks the thinking. What follows the thinking is
        # still the template's, and the thinking stands in one closed block.
        assert _closes_blocks(prompt, target), "the thinking is in a block, which is closed before the answer"
        bodies = [re.sub(late, "", _after_header(prompt, text, own)) for text in self.answers(index, "left out")]
        assert _without_thinking(target) in map(_without_thinking, bodies)


def _after_header(prompt, text, own):
    """The part of a rendering that its generation prompt lacks. Either may hold what the other has dropped."""
    start = min(text.index(piece) for piece in own if piece in text)
    shared = [piece for piece in pieces(prompt) if piece in text[:start]][-1]
    prompt, text = (one[one.rindex(shared) :] for one in (prompt, text))
    prompt, text = (re.sub(rf"\s*({_TAG})\s*", "", one) for one in (prompt, text))
    return text[len(os.path.commonprefix([prompt, text])) :]


def _without_thinking(text):
    return re.sub(rf"^(\s|{_TAG}|THOUGHT\d)*", "", text)


def _closes_blocks(prompt, target):
    """Whether the turn has at most one thinking block, which holds its thought and nothing else."""
    header = prompt[list(PIECE.finditer(prompt))[-1].end() :]
    marks = "".join(
        "(" if found[0] in BLOCKS else ")" if found[0] in BLOCKS.values() else "t" if found[1] == "THOUGHT" else "a"
        for found in re.finditer(f"{PIECE.pattern}|{_TAG}", header + target)
    )
    in_channel = re.search(r"(analysis<\|message\|>|to=self<\|message\|>|<\|content_thinking\|>)THOUGHT", target)
    return re.fullmatch("ta+" if in_channel else r"(\(t?\)|\))?a+", marks) is not None


@cache
def _has_field(tokenizer):
    """Whether the template writes a message's reasoning, be it only beside a call."""
    call = {"type": "function", "id": "a" * 9, "function": {"name": "f", "arguments": {}}}
    answer = {"role": "assistant", "content": "", "reasoning_content": "THOUGHT1"}
    return any(
        "THOUGHT1" in oracle.render(2, False, "field", form)
        for last in (answer | {"content": "a"}, answer | {"tool_calls": [call]})
        for oracle in [Oracle(tokenizer, [], {"messages": [{"role": "user", "content": "q"}, last]}, THINKING_ON)]
        for form in oracle.forms
    )
