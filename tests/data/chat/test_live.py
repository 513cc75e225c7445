"""Tool calls are read, and their results written, as the real templates in TRL's package have them."""

import random
import re

import numpy as np
import pytest

from seqshard.data.chat.live import LiveChat
from seqshard.data.document import Document
from seqshard.data.formats.messages import Conversation
from seqshard.errors import DataError
from tests.data.chat.test_published import PUBLISHED, STOPS, published_names, tokenizer_for

pytestmark = pytest.mark.extras

PARAMETERS = {"city": {"type": "string", "description": "Where"}, "days": {"type": "integer", "description": "When"}}
SCHEMA = {"name": "weather", "description": "Tells", "parameters": {"type": "object", "properties": PARAMETERS}}
TOOLS = [{"type": "function", "function": SCHEMA}]
ASKED = [{"role": "user", "content": "QUESTION"}]
SUPPORTED = (
    r"(qwen2_5(?!_vl)|qwen3|glm|gptoss|llama3_[12](?!_v2)|gemma4|diffusion|nemotron|laguna|mistral_(large|medium))"
)
USUAL = ("qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "glm4moe", "glm5", "gptoss", "gemma4", "mistral_large_4")


def call(city="75001", days=3, at=0):
    function = {"name": "weather", "arguments": {"city": city, "days": days}}
    return {"type": "function", "id": f"call{at:05}", "function": function}


def result(text="RESULT", at=0):
    return {"role": "tool", "name": "weather", "tool_call_id": f"call{at:05}", "content": text}


class Published:
    def __init__(self, name):
        eos, stops = next(value for start, value in STOPS.items() if re.match(start, name))
        self.tokenizer = tokenizer_for(PUBLISHED[name].read_text(), eos, stops)
        self.stops = self.tokenizer.convert_tokens_to_ids([eos, *stops])

    def chat(self):
        return LiveChat(self.tokenizer, self.stops, uses_tools=True)

    def text(self, messages, is_prompt=True):
        return self.tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=is_prompt, tokenize=False)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def after_last_call(self, messages):
        """From the stop token on."""
        ids = self.ids(self.text(messages).rpartition("75001")[2])
        return ids[next(at for at, token in enumerate(ids) if token in self.stops) :]


@pytest.mark.parametrize("name", published_names(*USUAL, "smollm2", "lfm2_2_5"))
def test_a_result_gets_the_templates_tokens_or_the_template_is_refused(name):
    published = Published(name)
    try:
        chat = published.chat()
    except DataError as error:
        assert not re.match(SUPPORTED, name), error
        assert re.search("data.chat_template|response_template", str(error))
        return
    for count in (1,) if re.match("llama|gptoss", name) else (1, 2):
        calls, results = [call(at=at) for at in range(count)], [result(f"RESULT{at}", at) for at in range(count)]
        stop, *rest = published.after_last_call(
            [*ASKED, {"role": "assistant", "content": "", "tool_calls": calls}, *results]
        )
        assert chat.answer(Conversation(ASKED, TOOLS), results, stop) == rest
        assert chat.answer(Conversation(ASKED, TOOLS), results, published.ids(">")[0]) == [stop, *rest]


HERMES = '<tool_call>\n{"name": "weather", "arguments": {"city": "75001", "days": 3}}\n</tool_call>'
XML = "<tool_call>\n<function=weather>\n<parameter=city>\n75001\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>"  # noqa: E501
GLM = "<tool_call>weather<arg_key>city</arg_key><arg_value>75001</arg_value><arg_key>days</arg_key><arg_value>3</arg_value></tool_call>"  # noqa: E501
JSON = '{"city": "75001", "days": 3}'
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("name", "turn", "calls", "texts"),
    [
        ("qwen3", f"<think>\nHm {HERMES}\n</think>\n\nSo:\n{HERMES}\n{HERMES}<|im_end|>", 2, ["So:", f"Hm {HERMES}"]),
        ("qwen3", "<tool_call>{1: 2</tool_call><|im_end|>", 0, ["<tool_call>{1: 2</tool_call>"]),
        ("qwen3", "<tool_call>[1]</tool_call><|im_end|>", 0, ["<tool_call>[1]</tool_call>"]),
        ("qwen3_5_think", f"Hm\n</think>\n\n{XML}\n{XML}<|im_end|>", 2, ["", "Hm"]),
        ("qwen3_5_think", f"Hm {XML}", 0, ["", f"Hm {XML}"]),
        ("glm5", f"Hm</think>So:{GLM}<|observation|>", 1, ["So:", "Hm"]),
        ("llama3_1", f'{{"name": "weather", "parameters": {JSON}}}<|eom_id|>', 1, [""]),
        ("llama3_1", "It is {dry}.<|eot_id|>", 0, ["It is {dry}."]),
        ("gptoss", f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}<|call|>", 1, ["", "Hm"]),  # noqa: E501
        ("gptoss", f"{ANALYSIS}<|channel|>final<|message|>Dry<|return|>", 0, ["Dry", "Hm"]),
        ("mistral_large_4", f"[TOOL_CALLS]weather[ARGS]{JSON}" * 2 + "</s>", 2, [""]),
    ],
)  # fmt: skip
def test_turns_are_read_as_the_models_write_them(name, turn, calls, texts):
    published = Published(name)
    message = published.chat().message(published.ids(published.text(ASKED)), published.ids(turn), TOOLS)
    assert [one["function"] for one in message.pop("tool_calls", [])] == [call()["function"]] * calls
    assert list(message.values()) == ["assistant", *texts]


def test_the_tokenizers_own_response_template_reads_another_form():
    from trl.chat_template_utils import lfm2_2_5_template

    published = Published("lfm2_2_5")
    with pytest.raises(DataError, match="set the tokenizer's response_template"):
        published.chat()
    published.tokenizer.response_template = lfm2_2_5_template
    turn = published.ids("<|tool_call_start|>[weather(city='75001', days=3)]<|tool_call_end|><|im_end|>")
    message = published.chat().message(published.ids(published.text(ASKED)), turn, TOOLS)
    assert message["tool_calls"] == [{"type": "function", "function": call()["function"]}]


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gptoss"])
def test_no_result_and_no_tools_name_can_forge_a_token(name):
    published, generator = Published(name), random.Random(0)
    chat, tokenizer = published.chat(), published.tokenizer
    markers = tokenizer.added_tokens_encoder

    def written(text):
        ids = chat.answer(Conversation(ASKED, TOOLS), [result(text) | {"name": text}], None)
        return [one for one in ids if one in markers.values()], tokenizer.decode(ids)

    plain, _ = written("a")
    for _ in range(30):
        text = "".join(generator.choices([*markers, "<", "|", ">", "assistant"], k=5))
        tokens, decoded = written(text)
        assert tokens == plain and text in decoded


@pytest.mark.parametrize("name", ["qwen3", "llama3_1", "gptoss"])
@pytest.mark.parametrize("content", ["QUESTION", ""])
def test_an_observation_gives_the_prompt_that_had_it_from_the_start(name, content):
    published = Published(name)
    asked, told = ([{"role": "user", "content": content + more}] for more in ("", "Go on"))
    ids = np.array(published.ids(published.text(asked)), np.int32)
    prompt, chat = Document(ids, np.zeros(len(ids), bool)), published.chat()
    observed = chat.with_observation(prompt, conversation := Conversation(asked, TOOLS), "Go on")
    assert observed.ids.tolist() == published.ids(published.text(told))
    quoting = chat.with_observation(prompt, conversation, published.tokenizer.eos_token)
    assert np.isin(quoting.ids, published.stops).sum() == np.isin(ids, published.stops).sum()
