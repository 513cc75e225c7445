"""Every spelling of a pair gives the same two documents, in which only the responses are trained."""

import json
import random
from itertools import groupby

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from seqshard.data.in_memory import Examples
from seqshard.errors import DataError
from tests.data.chat.test_turns import TEMPLATES, published_tokenizer
from tests.support.chats import CHATML, byte_tokenizer, marked_paths, turns

PAIRS = Examples(byte_tokenizer(), "pairs")
SYSTEM = {"role": "system", "content": "Be brief."}
PROMPT = [SYSTEM, *turns("Hi", "Hello", "2+2?")]


def says(text):
    return [{"role": "assistant", "content": text}]


def marked(record, examples=PAIRS):
    """Each document's text, with its targets in brackets."""

    def text(document):
        runs = groupby(zip(document.ids.tolist(), document.trained, strict=True), key=lambda pair: pair[1])
        decode = examples.tokenizer.decode
        return "".join(("[{}]" if trained else "{}").format(decode([id for id, _ in run])) for trained, run in runs)

    return list(map(text, examples.row(record)))


FULL = {"chosen": PROMPT + says("4"), "rejected": PROMPT + says("Five")}
TEXTS = {"chosen": "4", "rejected": "Five"}
SPELLINGS = {
    "explicit": {"prompt": PROMPT, "chosen": says("4"), "rejected": says("Five")},
    "implicit": FULL,
    "UltraFeedback": {"prompt": "Hi", "messages": FULL["chosen"], "score_chosen": 9.0, **FULL},
    "a copy of the chosen": {"messages": FULL["chosen"], **FULL},
    "messages beside full conversations": {"prompt": PROMPT, **FULL},
    "the system's prompt apart": {"prompt": [SYSTEM], **{side: chat[1:] for side, chat in FULL.items()}},
    "responses as text": {"prompt": PROMPT, **TEXTS},
    "JSON in cells, and other capitals": {
        "Prompt": json.dumps(PROMPT),
        "CHOSEN": json.dumps(says("4")),
        "rejected ": "Five",
    },
    "ShareGPT": {
        "system": "Be brief.",
        "conversations": [{"from": a, "value": b} for a, b in [("human", "Hi"), ("gpt", "Hello"), ("human", "2+2?")]],
        **{side: {"from": "gpt", "value": text} for side, text in TEXTS.items()},
    },
    "ShareGPT in cells": {
        "prompt": PROMPT,
        "chosen": json.dumps({"from": "gpt", "value": "4"}),
        "rejected": json.dumps([{"from": "gpt", "value": "Five"}]),
    },
    "Alpaca": {"system": "Be brief.", "history": [["Hi", "Hello"]], "instruction": "2+2?", "input": "", **TEXTS},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_only_the_last_response_is_trained_in_every_spelling(spelling):
    prompt = PAIRS.tokenizer.apply_chat_template(PROMPT, add_generation_prompt=True, tokenize=False)
    assert marked(SPELLINGS[spelling]) == [f"{prompt}[4<|end|>]\n", f"{prompt}[Five<|end|>]\n"]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": "Sky:", "chosen": " blue", "rejected": " black"}, ["Sky:[ blue<|end|>]", "Sky:[ black<|end|>]"]),
        ({"chosen": "Sky: blue", "rejected": "Sky: red"}, ["Sky:[ blue<|end|>]", "Sky:[ red<|end|>]"]),
        ({"chosen": "Sky", "rejected": "Sky!<|end|>"}, ["Sky[<|end|>]", "Sky[!<|end|>]"]),
        (
            {"prompt": "a", "chosen": '{"from": 1}', "rejected": '{"from"'},
            ['a[{"from": 1}<|end|>]', 'a[{"from"<|end|>]'],
        ),
        ({"prompt": "Sky", "chosen": "", "rejected": 7}, ["Sky[<|end|>]", "Sky[7<|end|>]"]),
    ],
)
def test_plain_text_gets_one_bos_one_eos_and_no_template(record, expected):
    assert marked(record, Examples(byte_tokenizer(None), "pairs")) == [f"<s>{text}" for text in expected]


def test_a_response_may_be_empty_or_call_tools():
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "now"}]}
    chosen, rejected = marked(
        {"prompt": "Time?", "chosen": [call, {"role": "tool", "content": "12"}, *says("Noon")], "rejected": ""}
    )
    assert chosen.endswith('[[{"name": "now"}]<|end|>]\n<|start|>tool\n12<|end|>\n<|start|>assistant\n[Noon<|end|>]\n')
    assert rejected == "<s><|start|>user\nTime?<|end|>\n<|start|>assistant\n[<|end|>]\n"


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "are the same"),
        ({"prompt": PROMPT, "chosen": "b", "rejected": says("b")}, "are the same"),
        ({"prompt": "a", "chosen": "b", "rejected": "b<|end|>"}, "give the same tokens"),
        ({"prompt": " ", **TEXTS}, '"prompt" is empty'),
        ({"prompt": turns(""), **TEXTS}, "prompt is empty"),
        ({"prompt": [], **TEXTS}, "prompt is empty"),
        (TEXTS, "prompt is empty"),
        ({"chosen": says("a"), "rejected": says("b")}, "prompt is empty"),
        ({"question": "Sky?", "chosen": "It is blue", "rejected": "It is red"}, '"question" would be left out'),
        ({"prompt": "a", "input": "b", **TEXTS}, '"input" has no place'),
        ({"prompt": "a", "system": "b", **TEXTS}, "no chat template"),
        ({"prompt": "a", "chosen": "b", "rejected": None}, '"rejected" is missing'),
        ({"prompt": "a", "chosen": [], "rejected": "b"}, '"chosen" has no message'),
        ({"prompt": "a", "chosen": 0.5, "rejected": "b"}, '"chosen" is not text'),
        ({"prompt": "a", "chosen": str([{"content": "b" * 99, "role": "assistant"}]), "rejected": "c"}, "not JSON"),
        ({"prompt": "Another question", **FULL}, 'do not hold its "prompt"'),
        ({"prompt": PROMPT, **FULL, "chosen": says("4")}, "the other only a response"),
        ({"chosen": turns("a", "b"), "rejected": turns("c", "b")}, "different prompts"),
        ({"chosen": turns("a", "b"), "rejected": turns("a", "b", "c", "d")}, '"chosen" has no response'),
        ({"chosen": turns("a", "b"), "rejected": turns("a", "c", "d")}, '"rejected" does not end with'),
        ({"prompt": "a", "chosen": [{**says("b")[0], "weight": 0}, *says("d")], "rejected": "c"}, "compared in full"),
        ({"prompt": "a<|end|>", "chosen": "", "rejected": "c"}, "no token to predict"),
        ({"prompt": PROMPT, "images": ["a.png"], **TEXTS}, "text only"),
        ({"messages": turns("a", "b")}, 'it has "messages", but needs chosen and rejected. Fix it'),
        (["a"], "it is a list"),
    ],
)
def test_what_is_no_pair_is_refused(record, message):
    with pytest.raises(DataError, match=message):
        PAIRS.row(record)


@pytest.mark.extras
def test_both_responses_keep_their_prompt_though_a_later_question_makes_the_template_rewrite_it():
    examples = Examples(published_tokenizer("qwen3", "<|im_start|>", "<|im_end|>"), "pairs")
    call = {"role": "assistant", "reasoning_content": "Ask.", "tool_calls": [{"name": "now", "arguments": {}}]}
    prompt = [*turns("Time?"), call, {"role": "tool", "content": "12"}]
    row = examples.row({"prompt": prompt, "chosen": "Noon.", "rejected": says("No.") + turns("Sure?", "Yes.")})
    (chosen,), (first, second) = (marked_paths(examples.tokenizer, document) for document in row)
    assert chosen.partition("⟦")[0] == first.partition("⟦")[0] and "Ask." in first.partition("⟦")[0]
    assert first.endswith("No.<|im_end|>⟧") and second.count("⟦") == 1 and "Ask." not in second


@pytest.mark.parametrize("thinker", ["chosen", "rejected"])
def test_reasoning_on_one_side_turns_thinking_on_for_both(thinker):
    template = "{{ 'Think.' if enable_thinking }}" + CHATML.replace("{{ m.c", "{{ m.reasoning_content }}{{ m.c")
    template = template.replace("assistant\n{% endif %}", "assistant\n{{ '' if enable_thinking else '!' }}{% endif %}")
    record = {"prompt": PROMPT, **TEXTS, thinker: [{**says("Six")[0], "reasoning_content": "Add."}]}
    first, second = (text.partition("[")[0] for text in marked(record, Examples(byte_tokenizer(template), "pairs")))
    assert first == second and first.startswith("Think.") and first.endswith("assistant\n")


def merging_tokenizer():
    """Its tokens reach across the end of a prompt, and it has no BOS."""
    merges = [("b", "c"), ("a", "b"), (" ", "a"), ("c", "c")]
    vocabulary = {token: index for index, token in enumerate(["<eos>", *"abc ", *map("".join, merges)])}
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>")


def test_random_texts_are_trained_from_the_last_token_that_both_have_within_the_prompt():
    draw, examples, moved = random.Random(0), Examples(tokenizer := merging_tokenizer(), "pairs"), 0
    for _ in range(300):
        prompt, *sides = ("".join(draw.choices("abc ", k=draw.randrange(5))) for _ in range(3))
        if sides[0] == sides[1]:
            continue
        prompt = f"c {prompt}b"
        row = examples.row({"prompt": prompt, "chosen": sides[0], "rejected": sides[1]})
        first, second = (tokenizer.encode(f"{prompt}{side}<eos>") for side in sides)
        shared = [
            n for n in range(len(first)) if first[:n] == second[:n] and prompt.startswith(tokenizer.decode(first[:n]))
        ]
        moved += tokenizer.decode(first[: shared[-1]]) != prompt
        for document, ids in zip(row, (first, second), strict=True):
            assert document.ids.tolist() == ids
            assert document.trained.tolist() == [at >= shared[-1] for at in range(len(ids))]
    assert moved > 30
    with pytest.raises(DataError, match="no token of its own"):
        examples.row({"prompt": "a", "chosen": "b", "rejected": "c"})


@pytest.mark.parametrize("template", TEMPLATES)
def test_random_chats_are_trained_on_the_response_and_its_end_token(template):
    draw, examples = random.Random(1), Examples(tokenizer := byte_tokenizer(TEMPLATES[template]), "pairs")
    words = ["yes", "no", "sí 🙂", "yes no", "assistant"]
    for _ in range(15):
        prompt, responses = turns(*draw.choices(words, k=2 * draw.randrange(7) + 1)), draw.sample([*words, ""], 2)
        before = prompt if draw.random() < 0.5 else []
        record = {"chosen": before + says(responses[0]), "rejected": before + says(responses[1])}
        row = examples.row(record if before else {"prompt": prompt, **record})
        for document, response in zip(row, responses, strict=True):
            assert document.ids.tolist() == tokenizer.apply_chat_template(prompt + says(response))["input_ids"]
            assert tokenizer.decode(document.ids[document.trained]) == f"{response}<|end|>"
            assert np.flatnonzero(document.trained)[-1] >= len(document) - 2


@pytest.mark.extras
@pytest.mark.parametrize(
    ("name", "end"),
    [("qwen3", "<|im_end|>"), ("qwen3_5_think", "<|im_end|>"), ("glm4moe", "<|user|>"), ("llama3_1", "<|eot_id|>")],
)
def test_published_templates_take_thinking_on_one_side_and_nothing_on_the_other(name, end):
    examples = Examples(published_tokenizer(name, end, "<|im_start|>", "<|assistant|>"), "pairs")
    chosen, rejected = marked({"prompt": PROMPT, "chosen": "<think>\nAdd.\n</think>\n\n4", "rejected": ""}, examples)
    prompt, _, response = chosen.rpartition("[")
    assert "2+2?" in prompt and "Add." in response and f"4{end}]" in response
    assert rejected.startswith(f"{prompt}[") and f"{end}]" in rejected
