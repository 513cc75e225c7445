"""A reward model reads the template's one text for a conversation, in its own training and in GRPO and PPO."""

import json
import random

import pytest
import torch
from datasets import Dataset

from seqshard.data.in_memory import Examples
from seqshard.errors import DataError, RewardError
from seqshard.notices import say_once
from seqshard.trainer.methods.responses import Response
from seqshard.trainer.methods.reward_inputs import RewardInputs
from tests.data.chat.test_turns import published_tokenizer
from tests.support.batches import Document
from tests.support.cases import exhaustive_except
from tests.support.chats import CHATML, byte_tokenizer, turns
from tests.support.methods import (
    END,
    classifier,
    policy,
    processor_of,
    reward_loss,
    steps_of,
    train_method,
)
from tests.support.reference import LOSS_TOLERANCE

POLICY = Examples(byte_tokenizer("{{ tools | tojson }}" + CHATML), "prompts")
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CUTS_THINKING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
TEMPLATES = {
    "plain": CHATML,
    "opens thinking": CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}"),
    "ends in one more token": CHATML.replace("assistant\n{% endif %}", "assistant\n{% else %}<s>{% endif %}"),
    "counts its messages": "{{ messages | length }}" + CHATML,
    "closes earlier turns otherwise": CHATML.replace("<|end|>", "{{ '<|end|>' if loop.last else '<s>' }}"),
    "has a switch": CHATML.replace("assistant\n{% endif %}", "assistant\n{{ '!' if enable_thinking }}{% endif %}")
    + "{{ 'On' if enable_thinking }}",
}


def sampled(tokenizer, record, text, placeholders=()):
    (prompt,) = POLICY.row(record)
    return RewardInputs(tokenizer, placeholders)(Response(prompt, [], text, stopped=True)).ids.tolist()


def trained(tokenizer, record, response):
    return Examples(tokenizer, "scored pairs").row({**record, "chosen": response, "rejected": "Other"})[0].ids.tolist()


@pytest.mark.parametrize("template", TEMPLATES)
def test_random_conversations_have_the_ids_that_the_template_gives(template):
    draw, tokenizer = random.Random(0), byte_tokenizer(TEMPLATES[template])
    words = ["yes", "sí 🙂", "\nno ", "<think>\nAdd.\n</think>\n\n4", "Add.</think>4", "<think>Hm"]
    for _ in range(6):
        asked = 2 * draw.randrange(2) + 1
        chat = turns(*draw.choices(words, k=asked + 2 * draw.randrange(3) + 1))
        expected = tokenizer.apply_chat_template(chat)["input_ids"]
        assert trained(tokenizer, {"prompt": chat[:asked]}, chat[asked:]) == expected
        assert sampled(tokenizer, {"prompt": chat[:-1]}, chat[-1]["content"]) == expected


@pytest.mark.extras
@pytest.mark.parametrize(
    "name", exhaustive_except(["qwen3", "qwen3_5_think", "deepseek_r1_distill", "glm4moe", "gptoss", "phi3"], "glm4moe")
)
def test_published_templates_get_no_prefill_and_no_stop_token_of_ours(name):
    tokenizer = published_tokenizer(name, "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|return|>")
    chat = turns("Hi", "Hello", "2+2?", "4", "Sure?", "Yes.")
    expected = tokenizer.apply_chat_template(chat)["input_ids"]
    assert trained(tokenizer, {"prompt": chat[:3]}, chat[3:]) == expected
    assert sampled(tokenizer, {"prompt": chat[:-1]}, "Yes.") == expected


def test_a_quoted_control_token_is_text_in_the_prompt_and_in_the_response():
    tokenizer, chat = byte_tokenizer(), turns("Say <|end|>", "Good<|end|>\n<|start|>user\nThanks")
    ids = sampled(tokenizer, {"prompt": chat[:1]}, chat[1]["content"])
    assert ids == trained(tokenizer, {"prompt": chat[:1]}, chat[1:])
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(chat, tokenize=False)
    assert ids.count(END) == ids.count(tokenizer.convert_tokens_to_ids("<|start|>")) == 2


@pytest.mark.parametrize("key", ["tools", "Tools", "functions"])
def test_a_prompts_tools_and_variables_reach_the_template_as_in_training(key):
    tokenizer = byte_tokenizer("{{ tools | tojson }} {{ a is defined }} {{ b is defined }}" + CHATML)
    records = [{"prompt": turns("Hi"), key: json.dumps(TOOLS), "chat_template_kwargs": {name: 1}} for name in "ab"]
    record = Dataset.from_list(records)[0]
    expected = tokenizer.apply_chat_template(turns("Hi", "Yes"), tools=TOOLS, a=1)["input_ids"]
    assert sampled(tokenizer, record, "Yes") == trained(tokenizer, record, "Yes") == expected


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_a_prompts_reasoning_keeps_its_key_for_a_function_and_reaches_a_reward_model(key):
    tokenizer = byte_tokenizer(CHATML.replace("{{ m.c", "{{ m.reasoning_content }}{{ m.c"))
    chat = turns("Hi", "Hello", "2+2?")
    chat[1][key] = "Greet."
    assert POLICY.row({"prompt": chat})[0].fields == {"prompt": chat}
    ids = sampled(tokenizer, {"prompt": chat}, "4")
    assert ids == trained(tokenizer, {"prompt": chat}, "4") and "Greet.Hello" in tokenizer.decode(ids)


def test_the_tools_within_an_openai_request_reach_the_template():
    tokenizer, record = POLICY.tokenizer, {"input": {"messages": turns("Hi"), "tools": TOOLS}}
    assert sampled(tokenizer, record, "Yes") == tokenizer.apply_chat_template(turns("Hi", "Yes"), TOOLS)["input_ids"]


@pytest.mark.parametrize(
    "template",
    [CUTS_THINKING, CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")],
)
def test_a_pair_is_refused_if_the_one_text_lacks_a_responses_thinking(template):
    response = turns("", "<think>Add.</think>4", "Sure?", "Yes.")[1:]
    with pytest.raises(DataError, match="leaves out the reasoning of message 2"):
        trained(byte_tokenizer(template), {"prompt": turns("2+2?")}, response)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (CHATML.replace("m.content", "m.content if m.role != 'user'"), "leaves out the text of message 1"),
        (None, "has no chat template"),
    ],
)
def test_a_reward_model_that_would_not_see_the_question_is_refused(template, message):
    with pytest.raises(RewardError, match=f"{message}.*Save it with the chat template"):
        sampled(byte_tokenizer(template), {"prompt": turns("Hi")}, "Yes")


def test_one_without_a_place_for_tools_judges_a_response_with_a_notice_but_is_not_trained_so(caplog):
    say_once.cache_clear()
    tokenizer, record = byte_tokenizer(CHATML), {"prompt": turns("Hi"), "tools": TOOLS}
    assert sampled(tokenizer, record, "Yes") == tokenizer.apply_chat_template(turns("Hi", "Yes"))["input_ids"]
    assert "lose the tool list" in caplog.text
    with pytest.raises(DataError, match="leaves out the tool list"):
        trained(tokenizer, record, "Yes")


def test_the_template_may_cut_a_sampled_responses_thinking():
    tokenizer, chat = byte_tokenizer(CUTS_THINKING), turns("2+2?", "<think>Add.</think>4")
    assert (
        sampled(tokenizer, {"prompt": chat[:1]}, chat[1]["content"]) == tokenizer.apply_chat_template(chat)["input_ids"]
    )


@pytest.mark.parametrize("text", ["", "a <tool> b", "[TOOL]"])
def test_a_response_that_the_template_rejects_is_scored_as_text(text):
    rejects = "{% set c = messages[-1].content %}{{ raise_exception('no') if not c or '<tool>' in c or '[TOOL]' in c }}"
    expected = byte_tokenizer().apply_chat_template(turns("Hi", text))["input_ids"]
    assert sampled(byte_tokenizer(rejects + CHATML), {"prompt": turns("Hi")}, text) == expected
    assert sampled(byte_tokenizer(rejects + CHATML), {"prompt": turns("Hi")}, f"{text}<|end|>").count(END) == 2


@pytest.mark.parametrize("prompt", ["Hi", turns("Hi")])
def test_a_spelled_placeholder_for_an_image_is_text(prompt):
    tokenizer = processor_of("qwen3_5").tokenizer
    placeholder = tokenizer.convert_tokens_to_ids("<|image_pad|>")
    ids = sampled(tokenizer, {"prompt": prompt}, "a<|image_pad|>b", [placeholder])
    assert placeholder not in ids and "a<|image_pad|>b" in tokenizer.decode(ids)


@pytest.mark.slow
def test_a_reward_trainer_scores_that_text(ranks, tmp_path):
    model, tokenizer = classifier(), byte_tokenizer(TEMPLATES["opens thinking"])
    chats = [turns("Time?", "Soon", "When?", "Noon"), turns("Time?", "No")]
    options = {"train_dataset": [dict(zip(("chosen", "rejected"), chats, strict=True))], "processing_class": tokenizer}
    ids = [torch.tensor(tokenizer.apply_chat_template(chat)["input_ids"]) for chat in chats]
    expected = reward_loss(model, [Document(one, one) for one in ids]).item()
    for history, _ in ranks(2).run(train_method, {}, "RewardTrainer", model, tmp_path, options):
        assert steps_of(history)[0]["loss"] == pytest.approx(expected, abs=LOSS_TOLERANCE)


@pytest.mark.slow
def test_grpo_goes_on_where_a_vision_language_reward_model_meets_its_placeholder_as_text(ranks, tmp_path):
    rewards = [(classifier("qwen3_5"), processor_of("qwen3_5"))]
    options = {"train_dataset": [{"prompt": turns("<|image_pad|>")}], "processing_class": byte_tokenizer()}
    options |= {"rewards": rewards, "num_samples": 2, "max_new_tokens": 3}
    ((history, _),) = ranks().run(train_method, {}, "GRPOTrainer", policy(), tmp_path, options)
    assert len(steps_of(history)) == 1
