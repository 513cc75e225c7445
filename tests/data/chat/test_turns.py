"""Exactly the assistant's turns are trained on."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from seqshard.data.encoder import Encoder
from seqshard.errors import DataError, SampleError
from tests.support.chats import CHATML, byte_tokenizer, chat, marked_paths, parse, turns
from tests.support.models import REAL_MODEL


def encode(tokenizer, line):
    encoder = Encoder(tokenizer)
    return encoder.finish([encoder.draft(parse(line))])[0]


def trained_texts(tokenizer, line):
    return [
        text for path in marked_paths(tokenizer, encode(tokenizer, line)) for text in re.findall("(?s)⟦(.*?)⟧", path)
    ]


TEMPLATES = {
    "plain": CHATML,
    "generation tags": CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
    "no generation prompt": "{% for m in messages %}{% if m.role == 'user' %}[{{ m.content }}]"
    "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}",
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_assistant_turn_is_trained_with_its_end_token(template):
    line = chat("Say yes", "yes", "Again: yes", "sí 🙂", "An unanswered question")
    assert trained_texts(byte_tokenizer(TEMPLATES[template]), line) == ["yes<|end|>", "sí 🙂<|end|>"]


def test_a_thinking_block_that_the_prompt_opens_is_closed_though_the_turn_has_no_reasoning():
    template = CHATML.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
    assert trained_texts(byte_tokenizer(template), chat("a", "b", "c", "d")) == ["</think>b<|end|>", "</think>d<|end|>"]


def test_thinking_that_the_template_drops_from_earlier_turns_is_learned_in_its_own_turn():
    template = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
    line = chat("1+1", "<think>easy</think>2", "2+2", "<think>hard</think>4")
    assert trained_texts(byte_tokenizer(template), line) == [
        "<think>easy</think>2<|end|>",
        "<think>hard</think>4<|end|>",
    ]


def published_tokenizer(name, *specials):
    """With a model's own template, of which TRL ships a copy."""
    tokenizer = byte_tokenizer((Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text())
    tokenizer.add_tokens(list(specials), special_tokens=True)
    return tokenizer


@pytest.mark.extras
@pytest.mark.parametrize("name", ["glm4moe", "glm4_7"])
def test_a_rewritten_tool_call_without_an_end_token_stops_before_the_tools_result(name):
    tokenizer = published_tokenizer(name, "<|user|>", "<|assistant|>", "<|observation|>")
    call = {"role": "assistant", "reasoning_content": "Ask.", "tool_calls": [{"name": "now", "arguments": {}}]}
    question, *rest = turns("Time?", "Noon.", "Sure?", "Yes.")
    line = json.dumps({"messages": [question, call, {"role": "tool", "content": "12"}, *rest]})
    first, second, _ = trained_texts(tokenizer, line)
    assert first.endswith("</tool_call><|observation|>") and second.endswith("Noon.<|user|>")


@pytest.mark.extras
@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_5_nothink"])
def test_qwens_templates_may_rewrite_a_round_of_tool_calls_once_the_user_asks_again(name):
    tokenizer = published_tokenizer(name, "<|im_start|>", "<|im_end|>")
    call = {"role": "assistant", "reasoning_content": "Ask.", "tool_calls": [{"name": "now", "arguments": {}}]}
    result = {"role": "tool", "content": "12:00"}
    question, *rest = turns("Time?", "<time>Noon</time>", "Sure?", "<think>\nI am.\n</think>\n\nYes.")
    line = json.dumps({"messages": [question, call, result, call, result, *rest]})
    first, second, answer, last = trained_texts(tokenizer, line)
    first, second, answer, last = (text.removeprefix("<think>\n") for text in (first, second, answer, last))
    assert first == second and re.fullmatch(
        r"Ask\.\n</think>\n\n<tool_call>[^|]*now[^|]*</tool_call><\|im_end\|>", first
    )
    assert answer == "\n</think>\n\n<time>Noon</time><|im_end|>"
    assert last == "I am.\n</think>\n\nYes.<|im_end|>"


def test_a_closing_token_after_the_conversation_does_not_spread_a_turn():
    template = CHATML.replace("assistant\n{% endif %}", "assistant\n{% else %}<s>{% endif %}")
    assert trained_texts(byte_tokenizer(template), chat("a", "b", "c", "d"))[0] == "b<|end|>"


def test_tool_calls_are_trained_and_tool_results_are_not():
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Time?"}], "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [{"name": "now"}]},
        {"role": "tool", "content": "12:00"},
        {"role": "assistant", "content": "Noon.", "tool_calls": None},
    ]
    texts = trained_texts(byte_tokenizer(), json.dumps({"messages": messages}))
    assert texts == ['[{"name": "now"}]<|end|>', "Noon.<|end|>"]


def test_bos_is_added_once():
    assert encode(byte_tokenizer(), chat("a", "b")).ids.tolist().count(0) == 1


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must\nalternate') }}", r"rejects it \(.roles must.nalternate"),
        (CHATML.replace("m.content", "m.content if m.role == 'user'"), "leaves out the text of message 2"),
        (CHATML.replace("m.content", "m.content if m.role != 'user'"), "leaves out the text of message 1"),
    ],
)
def test_a_template_that_hides_the_turns_is_reported(template, message):
    with pytest.raises(SampleError, match=message):
        trained_texts(byte_tokenizer(template), chat("a", "b"))


def test_a_template_whose_start_changes_with_every_message_gives_each_turn_its_own_prompt():
    tokenizer = byte_tokenizer("{{ messages | length }}" + CHATML)
    first, second = marked_paths(tokenizer, encode(tokenizer, chat("a", "b", "c", "d")))
    assert first == "1<s><|start|>user\na<|end|>\n<|start|>assistant\n⟦b<|end|>⟧"
    assert second.startswith("3<s>") and second.endswith("c<|end|>\n<|start|>assistant\n⟦d<|end|>⟧")


def test_a_tokenizer_without_a_template_is_reported():
    with pytest.raises(DataError, match=r"data\.chat_template"):
        encode(byte_tokenizer(None), chat("a", "b"))


@pytest.mark.hub
def test_smollm2s_own_template_is_masked_right():
    texts = trained_texts(AutoTokenizer.from_pretrained(REAL_MODEL), chat("Hi", "Hello there.", "Bye", "Bye"))
    assert texts == ["Hello there.<|im_end|>", "Bye<|im_end|>"]


def test_each_turn_learns_the_token_that_closes_it_while_it_is_the_last():
    template = CHATML.replace("<|end|>", "{{ '<s>' if loop.last and m.role == 'assistant' else '<|end|>' }}")
    assert trained_texts(byte_tokenizer(template), chat("a", "b", "c", "d")) == ["b<s>", "d<s>"]


def test_a_turn_without_an_end_token_learns_the_token_that_opens_the_next():
    template = CHATML.replace("<|end|>\n", "")
    assert trained_texts(byte_tokenizer(template), chat("a", "b", "c", "d")) == ["b<|start|>", "d<|start|>"]


def tool_chat(**extra):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
    return json.dumps(
        {"messages": [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [call]}], **extra}
    )


def test_without_an_end_token_the_stop_follows_who_speaks_next_and_not_the_answers_own_tokens():
    template = CHATML.replace("<|end|>\n", "").replace(
        "<|start|>{{", "{{ '<|end|>' if m.role == 'tool' else '<|start|>' }}{{"
    )
    tokenizer = byte_tokenizer(template)
    assert trained_texts(tokenizer, tool_chat())[0].endswith("]<|end|>")
    assert trained_texts(tokenizer, chat("a", "b<s>", "c", "d<s>")) == ["b<s><|start|>", "d<s><|start|>"]


def test_arguments_in_json_text_are_not_encoded_twice_and_schemas_lose_their_filler_nulls():
    line = tool_chat(tools=[{"properties": {"x": {"default": None, "enum": None}, "y": None}}])
    assert '"arguments": {"x": 1}' in trained_texts(byte_tokenizer("{{ tools }}" + CHATML), line)[0]
    assert parse(line).tools == [{"properties": {"x": {"default": None}}}]


def test_a_template_that_drops_tool_calls_does_not_teach_empty_answers():
    with pytest.raises(SampleError, match="leaves out the tool call of message 2"):
        trained_texts(byte_tokenizer(TEMPLATES["no generation prompt"]), tool_chat())


@pytest.mark.parametrize("written", ["'' + call.function.arguments", "call.function.arguments"])
def test_a_template_that_wants_arguments_as_text_gets_json(written):
    calls = "{% for call in m.tool_calls %}{{ call.function.name }}{{ " + written + " }}{% endfor %}"
    template = CHATML.replace("{{ m.tool_calls | tojson }}", calls)
    assert trained_texts(byte_tokenizer(template), tool_chat()) == ['add{"x": 1}<|end|>']


@pytest.mark.extras
def test_deepseek_v3s_tool_calls_are_learned():
    tokenizer = published_tokenizer("deepseekv3", "<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>")
    sample = json.loads(tool_chat())
    sample["messages"] += [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "Two."}]
    call, answer = trained_texts(tokenizer, json.dumps(sample))
    assert 'add\n```json\n{"x": 1}\n```' in call and answer == "Two.<｜end▁of▁sentence｜>"


def test_a_long_chat_whose_rounds_differ_in_their_markup_is_masked_right():
    template = CHATML.replace("{{ m.content }}", "{{ 'x' * loop.index if m.role == 'user' }}{{ m.content }}")
    assert trained_texts(byte_tokenizer(template), chat(*["Q?", "A."] * 8)) == ["A.<|end|>"] * 8
