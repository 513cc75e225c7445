"""The prompt that generation gives an assistant turn, and the text that it must produce.

The template is the authority on both: the prompt is the messages before the turn, with the generation prompt, and the
completion is what the template writes for the turn while it is the last, through the stop token.
"""

import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from os.path import commonprefix

from seqshard.data.chat.template import OTHER_TEMPLATE, Message, Template
from seqshard.data.formats.messages import Conversation
from seqshard.errors import SampleError

_MARK = f"m{secrets.token_hex(12)}"
_ATOM = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|\S)")


@dataclass(frozen=True)
class Script:
    """A conversation in the template's dialect, with its messages as they stand in later prompts."""

    template: Template
    conversation: Conversation
    as_last: dict[int, Message] = field(default_factory=dict)
    """Those that the template is given otherwise while they are the last."""
    complete: Callable[[int, str, str], str] = lambda index, prompt, written: written
    """From what the template writes of a turn to all that the model must write after that prompt."""

    def write(self, messages: list[Message], is_prompt: bool) -> str:
        return self.template.write(messages, self.conversation.tools, self.conversation.variables, is_prompt)

    def turn(self, before: list[Message], index: int) -> tuple[str, str, str]:
        """The prompt of message `index` after these messages, its completion, and the text with it as the last."""
        if not before:
            raise SampleError("the first message is the assistant's, so it has no prompt to answer")
        message = self.as_last.get(index, self.conversation.messages[index])
        prompt, through = self.write(before, True), self.write([*before, message], False)
        written = through[len(prompt) :] if through.startswith(prompt) else self._after_opener(before, message)
        completion = self.template.through_stop(self.complete(index, prompt, written), "tool_calls" in message)
        return prompt, completion, through

    def _after_opener(self, before: list[Message], message: Message) -> str:
        """For a template that rewrites the prompt once it is answered, or opens a new turn otherwise than an old one.

        A mark at the end of each earlier text shows where the two are at the same place.
        """
        marked = [_marked(one, f"{_MARK}{at}x") for at, one in enumerate(before)]
        prompt, through = self.write(marked, True), self.write([*marked, message], False)
        marks = reversed(re.findall(rf"{_MARK}\d+x", prompt))
        if not (mark := next((mark for mark in marks if mark in through), None)):
            raise SampleError("the chat template leaves out the text of its prompt", remedy=OTHER_TEMPLATE)
        opener, text = prompt.rpartition(mark)[2], through.rpartition(mark)[2]
        in_opener = in_text = 0
        for ours, theirs in zip(_ATOM.finditer(opener), _ATOM.finditer(text), strict=False):
            if ours[1] != theirs[1]:
                break
            in_opener, in_text = ours.end(), theirs.end()
        rest = opener[in_opener:]
        space = rest[: len(rest) - len(rest.lstrip())]
        return text[in_text:].removeprefix(commonprefix([space, text[in_text:]]))  # noqa: RUF071 (these are not paths)


def _marked(message: Message, mark: str) -> Message:
    content = message["content"]
    if "tool_calls" in message and not content:
        return message  # with a text, it would be written otherwise
    marked = content + mark if isinstance(content, str) else [*content, {"type": "text", "text": mark}]
    return {**message, "content": marked}
