"""A script has no recipe, so it is told what it can do itself."""

import logging
import re

import pytest

from seqshard.data.in_memory import Examples
from seqshard.errors import DataError
from seqshard.notices import say_once
from tests.support.chats import CHATML, byte_tokenizer, marked_paths, turns

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
PAIR = {"prompt": turns("2+2?"), "chosen": "4", "rejected": "5"}
REASONED = {**PAIR, "chosen": [{"role": "assistant", "content": "4", "reasoning_content": "Add."}]}
NO_SYSTEM = CHATML.replace("in messages", "in messages if m.role != 'system'")


@pytest.mark.parametrize("kind", ["pairs", "scored pairs", "prompts"])
@pytest.mark.parametrize(
    ("template", "more", "message"),
    [
        (
            CHATML,
            {"tools": TOOLS},
            "leaves out the tool list. Set the chat_template of processing_class.*remove_columns",
        ),
        (NO_SYSTEM, {"system": "Be brief."}, "leaves out the system prompt.*chat_template of processing_class"),
        (None, {}, "has no chat template. Set the chat_template of processing_class"),
    ],
)
def test_a_sound_record_gets_a_remedy_that_keeps_it_and_names_no_recipe_key(kind, template, more, message):
    with pytest.raises(DataError, match=message) as raised:
        Examples(byte_tokenizer(template), kind).row(PAIR | more)
    assert not re.search(r"data\.|filter", str(raised.value))


@pytest.mark.parametrize("kind", ["pairs", "scored pairs"])
def test_the_remedy_for_reasoning_keeps_it(kind):
    examples = Examples(byte_tokenizer(), kind)
    with pytest.raises(DataError, match=r'Move the reasoning into its .*"content" with Dataset.map, in <think>'):
        examples.row(REASONED)
    chosen, _ = examples.row({**PAIR, "chosen": "<think>Add.</think>4"})
    assert "⟦<think>Add.</think>4<|end|>⟧" in marked_paths(examples.tokenizer, chosen)[0]


def test_a_record_with_other_keys_is_told_the_names_to_give_them():
    with pytest.raises(DataError, match=r"Try to rename the keys \{problem: instruction\}\.$"):
        Examples(byte_tokenizer(), "prompts").row({"problem": "What is 2+2?"})
    with pytest.raises(DataError, match=r", rename the keys \{weight: unused_weight\}\.$"):
        Examples(byte_tokenizer(), "pairs").row(PAIR | {"weight": 0.5})


def test_a_note_is_said_once(caplog):
    say_once.cache_clear()
    examples = Examples(byte_tokenizer(), "pairs")
    with caplog.at_level(logging.WARNING, "seqshard"):
        for answer in ("4", "<|end|>", "It is <|end|>"):
            examples.row({**PAIR, "chosen": answer})
    (message,) = caplog.messages
    assert "Some records quote a token" in message


def test_a_prompts_quote_is_text_for_the_model_and_as_it_was_for_the_rewards():
    chat = [{"role": "user", "content": "Is <|end|> the end?", "name": "Ada", "topic": "<|start|>"}]
    (prompt,) = Examples(tokenizer := byte_tokenizer(), "prompts").row({"prompt": chat, "answer": "<|end|>"})
    assert tokenizer.decode(prompt.ids) == tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False
    )
    assert prompt.ids.tolist().count(tokenizer.eos_token_id) == 1
    assert prompt.fields == {"prompt": chat, "answer": "<|end|>"}
