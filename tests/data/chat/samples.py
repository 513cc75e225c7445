"""Messages whose every piece is a word of its own, and what is learned of them."""

import json

import pytest

from seqshard.data.encoder import Encoder
from seqshard.errors import SampleError
from tests.support.chats import byte_tokenizer, marked_paths, parse


def says(role, text, **more):
    return {"role": role, "content": text, **more}


def asks(n):
    return says("user", f"QUESTION{n}")


def answers(n, **more):
    return says("assistant", f"ANSWER{n}", **more)


def thinks(n, message):
    return message | {"reasoning_content": f"THOUGHT{n}"}


def inline(n, message):
    return message | {"content": f"<think>\nTHOUGHT{n}\n</think>\n\n{message['content'] or ''}"}


def calls(*ns, text=None):
    functions = {f"call0000{n}": {"name": "look_up", "arguments": {"word": f"CALL{n}"}} for n in ns}
    made = [{"type": "function", "id": id, "function": function} for id, function in functions.items()]
    return says("assistant", text, tool_calls=made)


def result(n):
    return says("tool", f"RESULT{n}", name="look_up", tool_call_id=f"call0000{n}")


def chat(*messages):
    return {"messages": list(messages)}


def agent(*messages):
    schema = {"type": "object", "properties": {"word": {"type": "string", "description": "It"}}, "required": ["word"]}
    function = {"name": "look_up", "description": "TOOLS1", "parameters": schema}
    return chat(*messages) | {"tools": [{"type": "function", "function": function}]}


SYSTEM = says("system", "SYSTEM1")
ROUND = asks(1), calls(1), result(1)


def template_of(assistant, opener=""):
    """A template that writes an assistant's message `m` so, and ends its generation prompt with `opener`."""
    return (
        "{% for m in messages %}<|start|>{{ m.role }}:{% if m.role == 'assistant' %}" + assistant + "{% else %}"
        "{{ m.content }}{% endif %}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant:"
        + opener
        + "{% endif %}"
    )


def learn(template, sample, reasoning=None):
    """Each path with its targets in ⟦ ⟧, without the start tokens, and the notes."""
    encoder = Encoder(tokenizer := byte_tokenizer(template), reasoning=reasoning)
    draft = encoder.draft(parse(json.dumps(sample)))
    paths = marked_paths(tokenizer, encoder.finish([draft])[0])
    return [path.replace("<|start|>", "") for path in paths], draft.notes


def refusal(template, sample, reasoning=None):
    with pytest.raises(SampleError) as raised:
        learn(template, sample, reasoning)
    return raised.value
