"""What a template would leave out is refused, with the cause that must be fixed first."""

import pytest

from seqshard.data.encoder import Encoder
from seqshard.errors import SampleError
from tests.data.chat.samples import (
    ROUND,
    SYSTEM,
    agent,
    answers,
    asks,
    calls,
    chat,
    learn,
    refusal,
    result,
    says,
    template_of,
    thinks,
)
from tests.support import chats

FULL = template_of("{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")
NO_CALLS = template_of("{{ m.content }}")
ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"
)


def without(role):
    return FULL.replace("in messages", f"in messages if m.role != '{role}'")


@pytest.mark.parametrize(
    ("template", "sample", "lost"),
    [
        (FULL, agent(*ROUND, answers(2)), "the tool list"),
        (NO_CALLS, chat(*ROUND, answers(2)), "the tool call of message 2"),
        (without("tool"), chat(*ROUND, answers(2)), "the tool's result of message 3"),
        (without("system"), chat(SYSTEM, asks(1), answers(1)), "the system prompt of message 1"),
        (FULL.replace("m.tool_calls |", "m.tool_calls[0] |"), chat(asks(1), calls(1, 2)), "tool call 2 of message 2"),
        (
            template_of("{{ m.tool_calls | tojson if m.tool_calls else m.content }}"),
            chat(asks(1), calls(1, text="e")),
            "the text beside the tool calls of message 2",
        ),
        # Of several, a call comes first and reasoning last.
        (NO_CALLS, agent(asks(1), thinks(1, calls(1)), result(1), answers(2)), "the tool call of message 2"),
        (FULL, agent(asks(1), thinks(1, calls(1))), "the tool list"),
    ],
)
def test_a_lost_piece_is_named_with_a_remedy(template, sample, lost):
    error = refusal(template, sample)
    assert str(error) == f"the chat template leaves out {lost}"
    assert "data.chat_template" in error.remedy


@pytest.mark.parametrize(
    ("template", "sample", "cause"),
    [
        (FULL, chat(SYSTEM, asks(1), answers(1)), "has no place for a system prompt, and rejects it"),
        (FULL, chat(*ROUND, answers(2)), "has no place for a tool's result, and rejects it"),
        (NO_CALLS, chat(*ROUND, answers(2)), "has no place for a tool call, and rejects it"),
        (FULL, chat(asks(1), asks(2), answers(1)), "rejects it"),
    ],
)
def test_a_templates_own_error_comes_with_what_it_lacks(template, sample, cause):
    error = refusal(ALTERNATING + template, sample)
    assert str(error) == f'the chat template {cause} ("Roles must alternate")'
    assert "data.chat_template" in error.remedy


def test_a_text_that_the_template_trims_or_escapes_is_not_lost():
    sample = chat(asks(1), says("assistant", ' "a"\n'))
    assert learn(template_of("{{ m.content | trim | tojson }}"), sample)[0][0].endswith('⟦"\\"a\\""<|end|>⟧')


def test_parameters_that_are_no_json_schema_are_refused_only_where_they_are_lost():
    sample = chat(asks(1), answers(1)) | {"tools": [{"name": "f", "parameters": {"city": {"type": "str"}}}]}
    assert "city" in learn("{{ tools }}" + FULL, sample)[0][0]
    by_schema = "{% for t in tools or [] %}{{ t.name }} {{ t.description }} {{ t.parameters.properties }}{% endfor %}"
    assert "leaves out the parameters of a tool" in str(refusal(by_schema + FULL, sample))


def test_documents_are_refused_only_where_the_template_has_none():
    sample = chat(asks(1), answers(1)) | {"chat_template_kwargs": {"documents": [{"text": "DOCUMENT1"}]}}
    assert "DOCUMENT1" in learn("{{ documents }}" + FULL, sample)[0][0]
    assert '"documents"' in str(refusal(FULL, sample))


def test_a_result_that_no_turn_follows_is_not_needed():
    assert "CALL1" in learn(without("tool"), chat(*ROUND))[0][0]


def test_a_sound_sample_does_not_vouch_for_one_of_another_shape():
    encoder = Encoder(chats.byte_tokenizer(without("system")))
    encoder.draft(chats.parse(chats.chat("a", "b")))
    with pytest.raises(SampleError, match="system prompt"):
        encoder.draft(chats.parse(chats.chat("a", "b").replace("[", '[{"role": "system", "content": "a"}, ')))
