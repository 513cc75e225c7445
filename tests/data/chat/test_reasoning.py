"""Reasoning is learned where the model thinks, or else as `data.reasoning` says."""

import random
import re

import pytest

from tests.data.chat.samples import (
    answers,
    asks,
    calls,
    chat,
    inline,
    learn,
    refusal,
    result,
    says,
    template_of,
    thinks,
)

PLAIN = template_of("{{ m.content }}")
CALLS = "{% for c in m.tool_calls or [] %}({{ c.function.name }} {{ c.function.arguments.word }}){% endfor %}"
TEXT_OR_CALLS = template_of("{% if m.tool_calls %}" + CALLS + "{% else %}{{ m.content }}{% endif %}")
CUTS = template_of("{{ m.content.split('</think>')[-1] }}", "<think>\n")
KEEPS = template_of("{{ m.content }}", "<think>")
KEYED = template_of("<think>{{ m.reasoning_content }}</think>{{ m.content.split('</think>')[-1] }}")
SWITCHED = template_of("<think>{{ m.thinking }}</think>{{ m.content }}", "<think>{{ '</think>' if not thinking }}")
ASKED = "user:QUESTION1<|end|>assistant:"
FIELD, INLINE = chat(asks(1), thinks(1, answers(1))), chat(asks(1), inline(1, answers(1)))
BLOCK = "<think>\nTHOUGHT1\n</think>\n\n"


def answered(text):
    return chat(asks(1), says("assistant", text))


def test_reasoning_that_has_no_place_is_refused_with_the_key_that_keeps_it():
    error = refusal(PLAIN, FIELD)
    assert str(error) == "the chat template leaves out the reasoning of message 2"
    assert "data.reasoning to inline" in error.remedy


@pytest.mark.parametrize(("sample", "reasoning"), [(FIELD, "inline"), (INLINE, "inline"), (INLINE, None)])
def test_a_model_that_does_not_think_learns_a_block_as_text(sample, reasoning):
    assert learn(PLAIN, sample, reasoning) == ([f"{ASKED}⟦{BLOCK}ANSWER1<|end|>⟧"], ())


def test_inline_reasoning_goes_before_a_call_though_the_template_writes_no_text_there():
    sample = chat(asks(1), inline(1, calls(1)), result(1), answers(2))
    assert "reasoning of message 2" in str(refusal(TEXT_OR_CALLS, sample))
    assert learn(TEXT_OR_CALLS, sample, "inline")[0] == [
        f"{ASKED}⟦{BLOCK}(look_up CALL1)<|end|>⟧",
        f"{ASKED}(look_up CALL1)<|end|>tool:RESULT1<|end|>assistant:⟦ANSWER2<|end|>⟧",
    ]


def test_inline_changes_nothing_where_the_template_has_a_place():
    assert learn(KEYED, FIELD, "inline") == ([f"{ASKED}⟦<think>THOUGHT1</think>ANSWER1<|end|>⟧"], ())


@pytest.mark.parametrize("sample", [FIELD, INLINE, answered("THOUGHT1</think>ANSWER1")])
@pytest.mark.parametrize("template", [PLAIN, CUTS, KEYED, SWITCHED], ids=["plain", "cuts", "keyed", "switched"])
def test_dropped_reasoning_gives_the_sample_without_it_and_a_note(template, sample):
    paths, (note,) = learn(template, sample, "drop")
    assert paths == learn(template, answered("ANSWER1"))[0]
    assert "data.reasoning: drop" in note


def test_reasoning_in_a_turn_that_is_not_learned_needs_no_place():
    sample = chat(asks(1), thinks(1, answers(1, weight=0)), asks(2), answers(2))
    assert learn(PLAIN, sample)[0] == [f"{ASKED}ANSWER1<|end|>user:QUESTION2<|end|>assistant:⟦ANSWER2<|end|>⟧"]


def test_thinking_is_turned_on_only_for_a_sample_with_reasoning():
    paths, (note,) = learn(SWITCHED, FIELD)
    assert paths == [f"{ASKED}<think>⟦THOUGHT1</think>ANSWER1<|end|>⟧"]
    assert note.endswith("thinking: true.")
    assert learn(SWITCHED, answered("ANSWER1")) == ([f"{ASKED}<think></think>⟦ANSWER1<|end|>⟧"], ())


def test_a_switch_may_change_only_the_start_of_the_prompt():
    (path,), (note,) = learn("Effort {{ reasoning_effort or 'none' }}. " + KEYED, FIELD)
    assert path.startswith("Effort high. ")
    assert note.endswith('reasoning_effort: "high".')


def test_a_prompt_that_leaves_thinking_to_the_model_is_not_switched():
    opener = "{% if thinking is defined %}<think>{{ '</think>' if not thinking }}{% endif %}"
    template = template_of("<think>{{ m.thinking }}</think>{{ m.content }}", opener)
    assert learn(template, FIELD) == ([f"{ASKED}⟦<think>THOUGHT1</think>ANSWER1<|end|>⟧"], ())


def test_a_samples_own_switch_is_obeyed():
    assert learn(SWITCHED, FIELD | {"chat_template_kwargs": {"thinking": True}}) == (learn(SWITCHED, FIELD)[0], ())
    assert 'turn "thinking" off' in str(refusal(SWITCHED, FIELD | {"chat_template_kwargs": {"thinking": False}}))


def test_a_question_that_turns_thinking_off_takes_no_second_block():
    template = CUTS.replace("<think>\n", "{{ '<think></think>' if '/no_think' in messages[-1].content }}")
    question = says("user", "/no_think")
    assert "turns thinking off" in str(refusal(template, chat(question, thinks(1, answers(1)))))
    paths, _ = learn(template, chat(question, says("assistant", "<think>\n</think>\nYes")))
    assert paths == ["user:/no_think<|end|>assistant:<think></think>⟦Yes<|end|>⟧"]


def test_a_template_that_always_closes_the_block_has_no_place():
    template = template_of("<think></think>{{ m.content }}", "<think></think>")
    assert "data.reasoning" in refusal(template, FIELD).remedy


@pytest.mark.parametrize(
    ("template", "text", "learned"),
    [
        (CUTS, "THOUGHT1\n</think>\n\nANSWER1", "<think>\n⟦THOUGHT1\n</think>\n\nANSWER1"),
        (KEYED, "THOUGHT1\n</think>\n\nANSWER1", "⟦<think>THOUGHT1</think>ANSWER1"),
        (PLAIN, "End it with </think>, then stop", "⟦End it with </think>, then stop"),
        (KEEPS, "<think>\n\n</think>\n\nANSWER1", "<think>⟦\n\n</think>\n\nANSWER1"),
        (PLAIN, "<think></think>ANSWER1", "⟦<think></think>ANSWER1"),
        (KEEPS, "Write <think> and </think>", "<think>⟦</think>Write <think> and </think>"),
        (CUTS, "Write <think> and </think> so", "<think>\n⟦\n</think>\n\nWrite <think> and </think> so"),
        (KEYED, "End with `</think>`.", "⟦<think></think>End with `</think>`."),
        (KEYED, '<think>At "</think>" stop</think>b', '⟦<think>At "</think>" stop</think>b'),
        (KEYED, '<think>Say "a"</think>"a"', '⟦<think>Say "a"</think>"a"'),
        (KEYED, "```a```</think>```a```", "⟦<think>```a```</think>```a```"),
        (template_of("{{ m.content.split('</plan>')[-1] }}"), "<plan>a</plan>b", "⟦<plan>a</plan>b"),
    ],
)
def test_a_block_may_be_empty_or_lack_its_opening_and_a_tag_elsewhere_is_text(template, text, learned):
    assert learn(template, answered(text))[0] == [f"{ASKED}{learned}<|end|>⟧"]


def test_an_answer_that_mentions_the_closing_tag_has_no_reasoning_to_drop_or_to_turn_on():
    sample, path = answered("End with `</think>`."), f"{ASKED}<think></think>⟦End with `</think>`.<|end|>⟧"
    assert learn(SWITCHED, sample, "drop") == ([path], ())
    assert learn(SWITCHED, sample | {"chat_template_kwargs": {"thinking": False}}) == ([path], ())


@pytest.mark.parametrize(
    ("template", "reasoning", "learned"),
    [
        (CUTS, None, "<think>\n⟦THOUGHT1"),
        (KEYED, None, "⟦<think>THOUGHT1</think>"),
        (PLAIN, None, "⟦<think>\nTHOUGHT1"),
        (PLAIN, "drop", "⟦"),
    ],
)
def test_reasoning_that_was_cut_off_is_not_learned_as_the_answer(template, reasoning, learned):
    paths, notes = learn(template, answered("<think>\nTHOUGHT1"), reasoning)
    assert paths == [f"{ASKED}{learned}<|end|>⟧"]
    assert "never closed" in notes[0]


@pytest.mark.parametrize("reasoning", [None, "drop"])
def test_reasoning_that_is_in_its_field_and_in_the_content_counts_once(reasoning):
    assert learn(KEYED, chat(asks(1), thinks(1, inline(1, answers(1)))), reasoning) == learn(KEYED, FIELD, reasoning)


def test_a_block_in_the_models_own_tags_is_reasoning():
    template = template_of("{{ m.content.split('</thought>')[-1] }}", "<thought>\n")
    sample = answered("<thought>\nTHOUGHT1\n</thought>\n\nANSWER1")
    expected = [f"{ASKED}<thought>\n⟦THOUGHT1\n</thought>\n\nANSWER1<|end|>⟧"]
    assert learn(template, sample)[0] == learn(template, INLINE)[0] == learn(template, FIELD)[0] == expected
    assert "THOUGHT1" not in learn(template, sample, "drop")[0][0]


@pytest.mark.parametrize("template", [CUTS, KEEPS, KEYED, SWITCHED], ids=["cuts", "keeps", "keyed", "switched"])
@pytest.mark.parametrize("seed", range(3))
def test_every_word_is_learned_once_and_in_order_wherever_the_tags_stand(template, seed):
    draw, words = random.Random(seed), []

    def text():
        words.extend(new := [f"w{len(words) + at}" for at in range(draw.randint(1, 4))])
        return "".join(draw.choice(["", " ", "\n", "<think>", "</think>"]) + word for word in new)

    messages = []
    for index in range(5):
        thought = {"reasoning_content": text()} if draw.random() < 0.5 else {}
        messages += [asks(index), says("assistant", text(), **thought)]
    targets = re.findall("⟦(.*?)⟧", "".join(learn(template, chat(*messages))[0]), re.DOTALL)
    assert re.findall(r"w\d+", "".join(targets)) == words
