"""What a chat template's generation gives each turn and expects of it, from `apply_chat_template` alone.

Every piece of a sample is a word of its own, such as `QUESTION1`, so a rendering shows which pieces it holds.
"""

import itertools
import json
import os
import re
from functools import cache, cached_property

PIECE = re.compile(r"(SYSTEM|TOOLS|QUESTION|THOUGHT|ANSWER|CALL|RESULT)\d")
FIELDS = ("reasoning_content", "thinking", "reasoning")
INLINE = {
    "seed:think>": "<seed:think>{}</seed:think>",
    "think>": "<think>\n{}\n</think>\n\n",
    "<channel|>": "<|channel>thought\n{}\n<channel|>",
    "THINK]": "[THINK]{}[/THINK]",
    "thought>": "<thought>\n{}\n</thought>\n\n",
    "<|inner_prefix|>": "<|inner_prefix|>{}<|inner_suffix|>",
}
"""How a model thinks, by what its template mentions."""
_INLINE = re.compile(r"<think>\s*(.*?)\s*</think>\s*(.*)", re.DOTALL)
BLOCKS = dict(map(str.strip, block.split("{}")) for block in INLINE.values())
BLOCKS["<|START_THINKING|>"] = "<|END_THINKING|>"
_TAG = "|".join(map(re.escape, [*BLOCKS, *BLOCKS.values()]))


def pieces(value):
    return [found[0] for found in PIECE.finditer(value if isinstance(value, str) else json.dumps(value))]


def _spell(message, block, thoughts, parts, empty, json_arguments):
    """One of the ways in which a server may hand a message to a template."""
    message = dict(message)
    text, thought = message.pop("content") or "", message.pop("reasoning_content", None)
    if inline := _INLINE.match(text):
        thought, text = inline.groups()
    if thought and thoughts == "joined" and text and "tool_calls" in message:
        thought, text = f"{thought}\n\n{text}", ""
    if thought and thoughts in ("field", "joined"):
        message |= dict.fromkeys(FIELDS, thought)
    elif thought and thoughts != "left out" and (thoughts == "as written" or "tool_calls" not in message):
        text = block.format(thought) + text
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
        self.source = str(tokenizer.chat_template)
        self.block = next((block for tag, block in INLINE.items() if tag in self.source), INLINE["think>"])
        self.render = cache(self._render)
        self.forms = list(itertools.product([False, True], ["", None], [False, True]))

    def _render(self, count, prompt, thoughts, form, more=()):
        """Empty where the template raises."""
        messages = [*self.messages[:count], *({"role": role, "content": "more"} for role in more)]
        try:
            return self.tokenizer.apply_chat_template(
                [_spell(message, self.block, thoughts, *form) for message in messages],
                tools=self.tools,
                add_generation_prompt=prompt,
                tokenize=False,
                **self.variables,
            )
        except Exception:
            return ""

    def prompts(self, index, *ways):
        """The generation prompts of a turn that hold the most of what came before it."""
        found = []
        for thoughts in ways or self.ways:
            found += [self.render(index, True, thoughts, form) for form in self.forms]
        return _fullest(found)

    @cached_property
    def ways(self):
        """In which a server may hand thoughts to this template."""
        if _has_field(self.tokenizer):
            # gpt-oss has one place for a call's thought and its text.
            is_taken = any(self.render(len(self.messages), False, "field", form) for form in self.forms)
            return ["field" if is_taken else "joined"]
        return ["as written", "not beside calls", *["left out"] * ("split('</think>'" in self.source)]

    @property
    def thinks(self):
        return _has_field(self.tokenizer) or any(tag in self.source for tag in INLINE)

    def answers(self, index, thoughts):
        """The renderings that end with this turn's stop token, and hold the most of the turn."""
        own, found = set(pieces(self.messages[index])), []
        for form in self.forms:
            text = self.render(index + 1, False, thoughts, form)
            if not (held := [piece for piece in PIECE.finditer(text) if piece[0] in own]):
                continue
            if not self.stop.search(text, held[-1].end()):
                # The model stops by opening the next speaker's turn, or else with its EOS.
                speaker = "tool" if "tool_calls" in self.messages[index] else "user"
                longer = self.render(index + 1, False, thoughts, form, (speaker,))
                between = longer.rpartition(held[-1][0])[2].partition("more")[0]
                text += [*self.stop.findall(between), self.tokenizer.eos_token][0]
            found.append(text[: self.stop.search(text, held[-1].end()).end()])
        return _fullest(found)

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
            # To a template that knows no thinking, a block in the content is text like any other.
            is_text = any(set(pieces(message)) <= set(pieces(text)) for text in self.answers(index, "as written"))
            if "THOUGHT" in str(message) and not self.thinks and ("reasoning_content" in message or not is_text):
                lost.add("THOUGHT")
        return {piece.rstrip("0123456789") for piece in lost}

    def check_target(self, index, prompt, target):
        own = pieces(self.messages[index])
        assert sorted(pieces(target)) == sorted(own), "each piece of the turn is learned once, and no other"
        assert [found.end() for found in self.stop.finditer(target)] == [len(target)], "it ends at its first stop token"
        # Gemma 4 holds back the text beside a call until the next turn is written.
        late = "|".join(set(pieces(self.messages[:index])) - set(pieces(prompt))) or "$^"
        exact = [_after(prompt, text, late) for text in self.answers(index, self.ways[0])]
        if exact := [
            text for text in exact if text and sorted(pieces(text)) == sorted(own) and _closes_blocks(prompt, text)
        ]:
            assert target in exact
            return
        # The template's turn does not go on from its own prompt, or lacks the thinking. What follows the thinking is
        # still the template's, and the thinking stands in one closed block.
        assert _closes_blocks(prompt, target), "the thinking is in a block, which is closed before the answer"
        bodies = [_after_header(prompt, re.sub(late, "", text), own) for text in self.answers(index, "left out")]
        # Diffusion Gemma opens a turn here only once it is written.
        bodies += [body.removeprefix("<|turn>model\n") for body in bodies if prompt.endswith("thought\n")]
        assert _without_thinking(target) in map(_without_thinking, bodies)


def _fullest(texts):
    """Those with the most pieces besides thoughts. A template that prints a list of parts does not read them."""
    texts = [text for text in texts if text and "'type': 'text'" not in text]
    held = {text: len({piece for piece in pieces(text) if "THOUGHT" not in piece}) for text in texts}
    return [text for text in held if held[text] == max(held.values())]


def _after(prompt, text, late):
    """What a rendering adds to the generation prompt, from their last common piece on. None if it has another."""
    mark = [piece for piece in pieces(prompt) if piece in text][-1]
    opener, text = prompt.rpartition(mark)[2], re.sub(late, "", text).rpartition(mark)[2]
    return text.removeprefix(opener) if text.startswith(opener) else None


def _after_header(prompt, text, own):
    """The part of a rendering that its generation prompt lacks. Either may hold what the other has dropped."""
    start = min(text.index(piece) for piece in own if piece in text)
    shared = [piece for piece in pieces(prompt) if piece in text[:start]][-1]
    prompt, text = (re.sub(rf"\s*({_TAG})\s*", "", one.rpartition(shared)[2]) for one in (prompt, text))
    prompt, text = (re.findall(r"<[^<>]*>|.", one, re.DOTALL) for one in (prompt, text))
    return "".join(text[len(os.path.commonprefix([prompt, text])) :])  # noqa: RUF071 (these are not paths)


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
        for oracle in [
            Oracle(tokenizer, [], {"messages": [{"role": "user", "content": "q"}, last]}, {"enable_thinking": True})
        ]
        for form in oracle.forms
    )
