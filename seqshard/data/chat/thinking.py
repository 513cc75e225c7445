"""How a model thinks, as probes of its template show: in which tags, under which key, and behind which switch."""

import re
from functools import cache, cached_property
from typing import Any, NamedTuple

from seqshard.data.chat.script import Script
from seqshard.data.chat.template import ANSWER, ANSWERED, ARGUMENT, CALL, QUESTION, Message, Template
from seqshard.errors import SampleError


class Tags(NamedTuple):
    """Those around a thinking block, with the white space that the model writes beside them."""

    opening: str
    closing: str

    def around(self, thought: str) -> str:
        return self.opening + thought.strip() + self.closing

    def stripped(self) -> "Tags":
        return Tags(self.opening.strip(), self.closing.strip())


THINK = Tags("<think>\n", "\n</think>\n\n")
KNOWN_TAGS = (
    THINK,
    Tags("<|channel>thought\n", "\n<channel|>"),  # Gemma 4
    Tags("<seed:think>", "</seed:think>"),  # Seed-OSS
    Tags("<thought>\n", "\n</thought>\n\n"),  # EXAONE Deep
    Tags("[THINK]", "[/THINK]"),  # Magistral
    Tags("<|inner_prefix|>", "<|inner_suffix|>"),  # Apertus
)
_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning_effort": ("none", "high"),
}
"""Variables of templates, with the values that turn thinking off and on."""
_THOUGHT = "Herons"


def is_closed(prompt: str) -> bool:
    """Whether a generation prompt ends with a closed thinking block, as it does with thinking off."""
    return prompt.rstrip().endswith(tuple(tags.closing.strip() for tags in KNOWN_TAGS))


def unquoted(tag: str) -> str:
    """A pattern for the tag, except in quotes or backticks, where prose and code mention it. A code fence is none."""
    tag, quote = re.escape(tag), "[`'\"]"
    return f"{tag}(?!(?<={quote}{tag})(?<!``{tag}){quote})"


class Thinking:
    def __init__(self, template: Template) -> None:
        self._template = template
        self.writes = cache(self._writes)

    @cached_property
    def key(self) -> str | None:
        """Under which a message gives the template its reasoning. None where that can only be in the content."""
        return next((key for key in _KEYS if self.writes(key, False, True) or self.writes(key, True, False)), None)

    @cached_property
    def block(self) -> Tags | None:
        """The model's own tags, if the template shows them."""
        for turn in (ANSWER, CALL) if self.key else ():
            plain, through = self._written(turn)
            head, _, tail = self._written({**turn, str(self.key): _THOUGHT})[1].partition(_THOUGHT)
            before = through.rpartition(plain)[0] if plain else through
            tags = Tags(head.removeprefix(before), tail.rpartition(plain)[0] if plain else "")
            if head.startswith(before) and all(tags.stripped()):
                return tags
        return next((tags for tags in KNOWN_TAGS if any(tag in self._template.source for tag in tags.stripped())), None)

    @cached_property
    def can_think(self) -> bool:
        """Not if the generation prompt closes the block whatever is set."""
        return bool(self.key or self.block) and not is_closed(self._prompt(self._switch))

    def _writes(self, key: str | None, has_calls: bool, has_text: bool) -> bool:
        """Whether a last turn of this kind is written with its reasoning first, and then all the rest.

        Without a key the reasoning is in the content. Then the template must have no block of its own before that.
        """
        turn = {**(CALL if has_calls else ANSWER), "content": ANSWERED * has_text}
        turn |= {key: _THOUGHT} if key else {"content": f"{_THOUGHT} {turn['content']}"}
        head, thought, rest = self._written(turn)[0].partition(_THOUGHT)
        is_first = bool(thought) and (key is not None or (self.block or THINK).closing.strip() not in head)
        return is_first and ANSWERED * has_text in rest and ARGUMENT * has_calls in rest

    @cached_property
    def takes_text_for_thought(self) -> bool:
        """gpt-oss writes the text beside a call as reasoning, and rejects a message that has both."""
        as_text, as_thought = (self._written({**CALL, str(key): _THOUGHT})[0] for key in ("content", self.key))
        return _THOUGHT in as_text and as_text == as_thought

    def switch_for(self, variables: dict[str, Any]) -> dict[str, Any]:
        """What to add to a sample's own variables, if its generation prompt would otherwise turn thinking off."""
        for name, (off, on) in _SWITCHES.items():
            if name in variables and variables[name] == off and self._prompt({name: off}) != self._prompt({name: on}):
                raise SampleError(
                    f'it has reasoning, but its "chat_template_kwargs" turn "{name}" off',
                    remedy="Turn that on, or set data.reasoning: drop.",
                )
        return {name: on for name, on in self._switch.items() if name not in variables}

    @cached_property
    def _switch(self) -> dict[str, Any]:
        default = self._prompt({})
        for name, (off, on) in _SWITCHES.items():
            # GLM-5.2 takes "none" for its default, as it does any effort that it does not know.
            is_off = self._prompt({name: off}) == default and (off is False or off in default)
            if is_off and self._prompt({name: on}) not in (default, ""):
                return {name: on}
        return {}

    def _prompt(self, variables: dict[str, Any]) -> str:
        """Without digits, as some templates write the time."""
        return re.sub(r"\d", "", self._template.probe([QUESTION], is_prompt=True, **variables))

    def _written(self, turn: Message) -> tuple[str, str]:
        """A probe's completion, and its full text. Empty if the template rejects it."""
        probe = self._template.in_dialect(self._template.probe_of([QUESTION, turn], variables=self._switch))
        try:
            return Script(self._template, probe).turn(probe.messages[:1], 1)[1:]
        except SampleError:
            return "", ""
