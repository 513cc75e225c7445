"""A chat template, and what short probes show of it: its tokens, and the form of messages that it reads."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

from seqshard.data.chat import dialects
from seqshard.data.formats.messages import Conversation
from seqshard.data.stop_tokens import PROBE_TOOL, TEMPLATE_ERRORS, markers_of, probe_tools, rendered, turn_ends
from seqshard.data.tokenize import check_text_length
from seqshard.errors import DataError, SampleError

Message = dict[str, Any]
OTHER_TEMPLATE = "Set data.chat_template to a Jinja file that has a place for it."
KEEP_SYSTEM_PROMPT = "Set data.chat_template to a Jinja file that writes it, or make it part of the user's turn."
# Words that no template has of its own.
ASKED, ANSWERED, ARGUMENT, RETURNED = "Ibises", "Zebras", "Otters", "Newts"
QUESTION: Message = {"role": "user", "content": ASKED}
ANSWER: Message = {"role": "assistant", "content": ANSWERED}
RESULT: Message = {"role": "tool", "name": "look_up", "tool_call_id": "call00000", "content": RETURNED}
_BARE_CALL = {"name": "look_up", "arguments": {"word": ARGUMENT}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": "call00000", "function": _BARE_CALL}],
}
_ROUND = [QUESTION, CALL, RESULT]
_OPTIONAL = [
    ("tool_calls", "a tool call", _ROUND[:2], ARGUMENT),
    ("tool", "a tool's result", _ROUND, RETURNED),
    ("system", "a system prompt", [{"role": "system", "content": RETURNED}, QUESTION], RETURNED),
]
"""What a template may lack: the key or role that shows it in a sample, its name, and a probe with a word to find."""
_TAG = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]")
_ENDS = re.compile(r"(?<![a-z])(?<!vision_)(?<!audio_)(eo[mst]|end.?of.?(text|turn|sentence))(?![a-z])", re.IGNORECASE)
"""Omni's `<|vision_eos|>` and `<|audio_eos|>` end a medium, and no turn."""
_THINKS = re.compile("think|thought", re.IGNORECASE)


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """The longest that fits is found. Without texts, nothing is."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


class Template:
    def __init__(self, tokenizer: Any, owner: Any = None, own_tokens: Sequence[str] = ()) -> None:
        """`owner` is a processor that has the template in the tokenizer's place.

        `own_tokens` were added for the data's texts. One that the template lacks ends no turn, whatever it is called.
        """
        self._tokenizer, self._owner = tokenizer, tokenizer if owner is None else owner
        if not self._owner.chat_template:
            raise DataError(
                f"The tokenizer of {tokenizer.name_or_path} has no chat template. "
                "Set data.chat_template to a Jinja file, or choose the model's instruction-tuned form."
            )
        self.source = str(self._owner.chat_template)
        self._names = set(re.findall(r"\w+", self.source))
        self._own_options = {"messages", *inspect.signature(self._owner.apply_chat_template).parameters}
        self._own_options -= {"documents"} & self._names  # it only passes them on
        self._markers = markers_of(tokenizer)
        self._ends = turn_ends(self._owner, self._markers)
        self._stop = any_of([*self._ends.answer, *self._ends.call])
        others = self._markers.keys() - {token for token in own_tokens if token not in self.source}
        ends = {one for one in others if _ENDS.search(one)} | (self._markers.keys() & {tokenizer.eos_token})
        self._other_end = any_of(ends)

    def write(self, messages: list[Message], tools: Any, variables: dict[str, Any], is_prompt: bool) -> str:
        if taken := variables.keys() & self._own_options:
            raise SampleError(f'"chat_template_kwargs" has "{min(taken)}", which is not a variable of the template')
        # A processor would log a warning for any other.
        variables = {name: value for name, value in variables.items() if name in self._names}
        try:
            text = self._owner.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=is_prompt, **variables
            )
        except TEMPLATE_ERRORS as error:
            raise self._rejection(messages, json.dumps(str(error))) from None
        check_text_length(len(text))
        return text

    def _rejection(self, messages: list[Message], words: str) -> SampleError:
        """A template's own words may hide the cause. Many say that roles must alternate when they meet a third one."""
        has = {message["role"] for message in messages}.union(*messages)
        for sign, what, probe, word in _OPTIONAL:
            if sign in has and word not in self.probe(probe):
                remedy = KEEP_SYSTEM_PROMPT if sign == "system" else OTHER_TEMPLATE
                return SampleError(
                    f"the chat template has no place for {what}, and rejects it ({words})", remedy=remedy
                )
        remedy = "Change the sample to suit the template, or set data.chat_template to a Jinja file that takes it."
        return SampleError(f"the chat template rejects it ({words})", remedy=remedy)

    def in_dialect(self, conversation: Conversation) -> Conversation:
        """The same conversation, in the form that this template reads."""
        return dialects.applied(self._dialect, conversation)

    def probe_of(self, messages: list[Message], **fields: Any) -> Conversation:
        return Conversation(messages, probe_tools(self._owner, messages), **fields)

    def probe(self, messages: list[Message], is_prompt: bool = False, **variables: Any) -> str:
        """Empty if the template takes no such messages."""
        return self._written(self.in_dialect(self.probe_of(messages, variables=variables, is_prompt=is_prompt)))

    def _written(self, probe: Conversation) -> str:
        """By the tokenizer, because a processor logs a warning for each variable that its template lacks."""
        own = self._owner.chat_template if self._owner is not self._tokenizer else None
        options = {"chat_template": own.get("default") if isinstance(own, dict) else own, **probe.variables}
        return rendered(
            self._tokenizer, probe.messages, tools=probe.tools, add_generation_prompt=probe.is_prompt, **options
        )

    @cached_property
    def _dialect(self) -> list[dialects.Form]:
        found: list[dialects.Form] = []

        def add(forms: Sequence[dialects.Form], probe: Conversation, is_right: Callable[[str], bool]) -> None:
            """The fewest of these forms in which the probe is written right, if any are."""
            for some in (some for count in range(len(forms) + 1) for some in combinations(forms, count)):
                if is_right(self._written(dialects.applied([*some, *found], probe))):
                    found[:0] = some
                    return

        add([dialects.text_as_parts], Conversation([QUESTION, ANSWER]), lambda text: ASKED in text and ANSWERED in text)
        developer = Conversation([{"role": "developer", "content": RETURNED}, QUESTION], is_prompt=True)
        add([dialects.developer_as_system], developer, lambda text: RETURNED in text)
        listed = Conversation([QUESTION], [PROBE_TOOL], is_prompt=True)
        add([dialects.nested_tools], listed, lambda text: PROBE_TOOL["description"] in text)
        # Some templates print an object of arguments as Python would.
        add(
            [dialects.nested_calls, dialects.nine_character_ids, dialects.arguments_as_text, dialects.null_content],
            self.probe_of([QUESTION, {**CALL, "tool_calls": [_BARE_CALL]}]),
            lambda text: (
                "look_up" in (call := text.rpartition(ASKED)[2]) and ARGUMENT in call and "{'word'" not in call
            ),
        )
        return found

    @cached_property
    def control_tokens(self) -> list[str]:
        """Those that open or close a turn, and not those with which a model marks up its own text."""
        marker = any_of(self._markers)
        chats = [[{"role": role, "content": RETURNED}, QUESTION] for role in ("system", "developer")]
        tokens = {*marker.findall("".join(map(self.probe, [*chats, [QUESTION, ANSWER, QUESTION]])))}
        called, replied = (set(marker.findall(self.probe(probe))) for probe in ([QUESTION, CALL], _ROUND))
        tokens |= {*(replied - called).intersection(self.special_tokens), *self._ends.answer, *self._ends.call}
        named = (self._tokenizer.bos_token, self._tokenizer.pad_token)
        tokens |= {one for one in self._markers if one in named or self._other_end.fullmatch(one)}
        return sorted(token for token in tokens if not _THINKS.search(token))

    @property
    def special_tokens(self) -> list[str]:
        return [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]

    def first_stop(self, text: str) -> re.Match[str] | None:
        """Where generation would stop in a text that starts within a turn."""
        return self._stop.search(text) or self._other_end.search(text)

    def through_stop(self, text: str, has_calls: bool) -> str:
        """`text` starts with a turn, and may go on past its end, or lack the token at which generation stops."""
        if stop := self.first_stop(text):
            return text[: stop.end()]
        closing = self._closings[has_calls] or self._closings[False]
        return text + closing if closing else text.rstrip()

    @cached_property
    def _closings(self) -> tuple[str, str]:
        """Of an answer and a call. GLM's turns stop at the token that opens the next, which the last turn lacks."""

        def closing(word: str, probe: list[Message], ends: list[str]) -> str:
            last, replied = (self.probe(probe[:count]).partition(word)[2] for count in (2, 3))
            stop = self._stop.search(replied, len(last)) if replied.startswith(last) else None
            return replied[len(last) : stop.end()] if stop else "".join(ends[:1])

        return closing(ANSWERED, [QUESTION, ANSWER, QUESTION], self._ends.answer), closing(
            ARGUMENT, _ROUND, self._ends.call
        )

    @cached_property
    def defers_text(self) -> bool:
        """Whether the text beside a call is written only later, after the call's result."""
        call = {**CALL, "content": ANSWERED}
        return ANSWERED not in self.probe([QUESTION, call]) and ANSWERED in self.probe([QUESTION, call, RESULT], True)

    @cached_property
    def cutting_tags(self) -> re.Pattern[str]:
        """Those at which it cuts or changes an answer, as many do at `</think>`."""
        texts = {tag: f"{ANSWERED} {tag} {ARGUMENT}" for tag in {"<think>", "</think>", *_TAG.findall(self.source)}}
        return any_of(
            tag for tag, text in texts.items() if text not in self.probe([QUESTION, ANSWER | {"content": text}])
        )
