"""Chats with thinking, and a template that makes a path of each of their rounds."""

from itertools import chain

from tests.support.chats import turns

DROPS_THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def reasoning_chat(number, rounds):
    asked = (f"#{number} Add {at} and {number}." if at == 0 else f"And {at}?" for at in range(rounds))
    answers = (f"<think>{'Count on. ' * (1 + at % 3)}</think>{at + number}" for at in range(rounds))
    return turns(*chain(*zip(asked, answers, strict=True)))
