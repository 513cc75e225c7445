"""Find the turns of a long chat in linear time, where rendering it up to each turn would take quadratic."""

from dataclasses import dataclass
from typing import Any

from seqshard.data.tokenizing import Span


@dataclass(frozen=True)
class RoundPattern:
    """What the template wrote around a question and its answer, in a round whose turn was found by rendering.

    A later round that has exactly this text around its own question and answer has its turn in the same place.
    """

    before_question: str
    after_question: str
    before_answer: str
    after_answer: str

    @classmethod
    def of(cls, messages: list[dict[str, Any]], index: int, text: str, at: int, turn: Span) -> "RoundPattern | None":
        """`at` is where the turn before this one ends."""
        if (texts := _plain_round(messages, index)) is None:
            return None
        pieces = [*text[at : turn[0]].split(texts[0]), *text[turn[0] : turn[1]].split(texts[1])]
        return cls(*pieces) if len(pieces) == 4 and text.count(texts[0], at, turn[0]) == 1 else None

    def find(self, messages: list[dict[str, Any]], index: int, text: str, at: int) -> Span | None:
        if (texts := _plain_round(messages, index)) is None:
            return None
        prompt = self.before_question + texts[0] + self.after_question
        turn = self.before_answer + texts[1] + self.after_answer
        return (at + len(prompt), at + len(prompt) + len(turn)) if text.startswith(prompt + turn, at) else None


def _plain_round(messages: list[dict[str, Any]], index: int) -> tuple[str, str] | None:
    """The question and the answer, if they are only text, another question follows, and no markup is at their edges."""
    question, answer, following = messages[index - 1 : index + 2]
    if question["role"] != "user" or following["role"] != "user" or len(question) != 2 or len(answer) != 2:
        return None
    texts = question["content"], answer["content"]
    if not all(isinstance(text, str) and text and text == text.strip() for text in texts):
        return None
    return None if texts[1][0] in "<[" or texts[1][-1] in ">]" or "think>" in texts[1] else texts
