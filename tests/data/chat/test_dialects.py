"""A sample is given to a template in the form that it reads."""

import json
import logging
import re

import pytest
from transformers import ProcessorMixin

from seqshard.data.encoder import Encoder
from seqshard.data.stop_tokens import end_of_turn_ids
from tests.data.chat.imitations import IMITATED
from tests.data.chat.samples import answers, asks, calls, chat, learn, says, template_of, thinks
from tests.support.chats import byte_tokenizer, marked_paths, parse

FUNCTION = {"name": "f", "arguments": {"x": "é"}}
BARE_CALL = chat(asks(1), says("assistant", "", tool_calls=[FUNCTION]))


def test_a_template_that_reads_only_parts_gets_a_text_as_one():
    template = template_of("{{ m.content }}").replace("m.content", "m.content[0].text")
    assert learn(template, chat(asks(1), answers(1)))[0] == ["user:QUESTION1<|end|>assistant:⟦ANSWER1<|end|>⟧"]


@pytest.mark.parametrize(("roles", "written"), [("'system'", "system"), ("'system', 'developer'", "developer")])
def test_a_developer_is_the_system_to_a_template_that_knows_none(roles, written):
    template = template_of("{{ m.content }}").replace(
        "messages", f"messages if m.role in [{roles}, 'user', 'assistant']"
    )
    assert learn(template, chat(says("developer", "Be brief"), asks(1), answers(1)))[0][0].startswith(f"{written}:Be")


def test_a_bare_tool_is_nested_for_a_template_that_looks_there():
    template = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}"
    sample = chat(asks(1), answers(1)) | {"tools": [{"name": "f", "description": " finds "}]}
    assert learn(template + template_of("{{ m.content }}"), sample)[0][0].startswith("f finds user:")


@pytest.mark.parametrize(
    "call",
    [
        "{{ c.function.name }}{{ c.function.arguments | tojson }}",
        "{{ c.function.name + c.function.arguments }}",
        "{{ c.function.name }}{{ c.function.arguments }}",
    ],
)
def test_a_calls_arguments_are_learned_as_json_however_the_template_writes_them(call):
    template = template_of("{{ m.content }}{% for c in m.tool_calls or [] %}" + call + "{% endfor %}")
    assert learn(template, BARE_CALL)[0][0].endswith('⟦f{"x": "é"}<|end|>⟧')


def test_a_template_that_writes_calls_only_without_content_gets_none():
    template = template_of("{{ m.content if m.content is string else m.tool_calls[0].function | tojson }}")
    assert "CALL1" in learn(template, chat(asks(1), calls(1, text="")))[0][0]


@pytest.mark.parametrize("ids", [[None, None], ["a", "b"], ["abcdefghi", "b"]])
def test_ids_get_nine_characters_where_they_must_and_still_pair_calls_with_results(ids):
    checked = "{{ raise_exception('Nine') if (ID | length) != 9 }}[{{ ID }}]"
    each = checked.replace("ID", "c.id") + "{{ c.function | tojson }}"
    template = template_of("{{ m.content }}{% for c in m.tool_calls or [] %}" + each + "{% endfor %}").replace(
        "{% else %}", "{% else %}{% if m.role == 'tool' %}" + checked.replace("ID", "m.tool_call_id") + "{% endif %}"
    )
    made = [{"function": FUNCTION} | ({"id": one} if one else {}) for one in ids]
    results = [says("tool", "r") | ({"tool_call_id": one} if one else {}) for one in ids]
    (path,), _ = learn(template, chat(asks(1), says("assistant", "", tool_calls=made), *results, answers(2)))
    first, second, *answered = re.findall(r"\[(\w{9})\]", path)
    assert answered == [first, second]
    assert first != second
    assert (first == ids[0]) == (ids[0] == "abcdefghi")


def test_of_several_templates_the_one_for_tools_shows_where_a_call_stops():
    tokenizer = byte_tokenizer(IMITATED["hermes"][0])
    tokenizer.add_tokens(["<|wait|>"], special_tokens=True)
    assert tokenizer.convert_ids_to_tokens(end_of_turn_ids(tokenizer)) == ["<|end|>", "<|wait|>"]


class TextProcessor(ProcessorMixin):
    def __init__(self, tokenizer, chat_template):
        super().__init__(tokenizer, chat_template=chat_template)


def test_a_processors_template_is_probed_and_given_variables_without_a_warning(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    tokenizer = byte_tokenizer(None)
    processor = TextProcessor(tokenizer, template_of("<think>{{ m.thinking }}</think>{{ m.content }}"))
    sample = chat(asks(1), thinks(1, answers(1))) | {"chat_template_kwargs": {"enable_thinking": True}}
    encoder = Encoder(tokenizer, processor)
    (document,) = encoder.finish([encoder.draft(parse(json.dumps(sample)))])
    assert marked_paths(tokenizer, document)[0].endswith("⟦<think>THOUGHT1</think>ANSWER1<|end|>⟧")
    assert not caplog.records
