"""The tokens that end an assistant's turn are read from the chat template."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from seqshard.data.stop_tokens import end_of_turn_ids
from tests.support.chats import CHATML, byte_tokenizer

# By the start of a template's name. The first that fits counts.
PUBLISHED = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],  # in Command R7B after <|END_RESPONSE|>
    "deepseek": ["<｜end▁of▁sentence｜>"],
    "gemma3": ["<end_of_turn>"],
    "gemma4.": ["<turn|>", "<|tool_response>"],
    "glm": ["<|user|>", "<|observation|>"],  # not </tool_call>, which another call may follow
    "gptoss": ["<|return|>", "<|call|>"],  # not <|end|>, which also ends the reasoning
    "idefics": ["<end_of_utterance>"],
    "llama3": ["<|eot_id|>"],
    "mistral": ["<EOS>"],
    "olmo3_think": ["<EOS>", "<|im_end|>"],
    "phi3": ["<|end|>"],  # the EOS after it ends only the full conversation
    "qwen": ["<|im_end|>"],
}


def ends(tokenizer):
    return tokenizer.convert_ids_to_tokens(end_of_turn_ids(tokenizer))


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("family", PUBLISHED)
def test_a_published_template_ends_its_turns_where_its_models_stop(family):
    paths = list((Path(find_spec("trl").origin).parent / "chat_templates").glob(f"{family}*jinja"))
    assert paths
    for path in paths:
        tokenizer = byte_tokenizer(template := path.read_text())
        tokenizer.add_special_tokens({"eos_token": "<EOS>"})
        tokenizer.add_tokens(sorted(set(re.findall(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]", template))), special_tokens=True)
        assert ends(tokenizer) == PUBLISHED[family], path.name


@pytest.mark.parametrize("ending", ["\n\n", " END\n", "<|unknown|>"])
def test_a_newline_or_a_word_is_no_stop_token(ending):
    tokenizer = byte_tokenizer("{% for m in messages %}{{ m.role }}: {{ m.content }}" + ending + "{% endfor %}")
    tokenizer.add_tokens(["\n\n", "END", "user"])
    assert ends(tokenizer) == []


def test_an_added_marker_counts_though_it_is_not_special():
    tokenizer = byte_tokenizer(CHATML.replace("<|end|>", "</turn>").replace("<|start|>", ""))
    tokenizer.add_tokens(["</turn>"])
    assert ends(tokenizer) == ["</turn>"]


def test_a_tokenizer_without_a_template_has_none():
    assert ends(byte_tokenizer(None)) == end_of_turn_ids(None) == []
