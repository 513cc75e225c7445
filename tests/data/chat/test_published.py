"""Every turn is learned as generation meets it, on the real templates in TRL's package. `-rP` prints the counts."""

import json
import re
from collections import Counter
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from seqshard.data.encoder import Encoder
from seqshard.errors import SampleError
from tests.data.chat.imitations import IMITATED
from tests.data.chat.oracle import Oracle
from tests.data.chat.samples import ROUND, SYSTEM, agent, answers, asks, calls, chat, inline, result, thinks
from tests.support.cases import exhaustive_except
from tests.support.chats import byte_tokenizer, parse

_TRL = find_spec("trl")
PUBLISHED = {path.stem: path for path in Path(_TRL.origin).parent.glob("chat_templates/*.jinja")} if _TRL else {}
# By the start of a template's name: the tokenizer's EOS, and the tokens at which the model's generation stops.
STOPS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>", []),
    "deepseek": ("<｜end▁of▁sentence｜>", []),
    "diffusion_gemma|gemma4": ("<eos>", ["<turn|>", "<|tool_response>"]),
    "gemma": ("<eos>", ["<end_of_turn>"]),
    "glm": ("<|endoftext|>", ["<|user|>", "<|observation|>"]),
    "gptoss": ("<|return|>", ["<|call|>"]),
    "idefics|smolvlm": ("<end_of_utterance>", []),
    "inkling": ("<|content_model_end_sampling|>", []),
    "laguna": ("<|EOS|>", ["</assistant>"]),
    "llama3": ("<|eot_id|>", ["<|eom_id|>"]),
    "llava|mistral|tinyllama": ("</s>", []),
    "muse": ("<|end_of_text|>", ["<|eot|>"]),
    "olmo3|qwen2_(5_)?base": ("<|endoftext|>", ["<|im_end|>"]),
    "phi3|phi4_mini": ("<|endoftext|>", ["<|end|>"]),
    "lfm|minicpm|nemotron|phi4|qwen|smollm": ("<|im_end|>", []),
}
# What turns thinking on, where it is off by default.
SWITCHES = {
    "deepseekv3_v[56]|granite": {"thinking": True},
    "diffusion_gemma|gemma4|laguna(?!_v4)|minicpmv|qwen3_5_nothink|apertus|exaone_4": {"enable_thinking": True},
    "mistral_medium": {"reasoning_effort": "high"},
}
MARKUP = re.compile(r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]")
TURN_TOKEN = re.compile(r"<\W*[|｜].*|.*(\|>|_turn>|_utterance>)|\[.*")


SAMPLES = {
    "plain": chat(asks(1), answers(1)),
    "system": chat(SYSTEM, asks(1), answers(1), asks(2), answers(2)),
    "multi-turn": chat(asks(1), answers(1), asks(2), answers(2), asks(3), answers(3)),
    "reasoning field": chat(asks(1), thinks(1, answers(1)), asks(2), thinks(2, answers(2))),
    "reasoning inline": chat(asks(1), inline(1, answers(1)), asks(2), inline(2, answers(2))),
    "some reasoning": chat(asks(1), answers(1), asks(2), thinks(2, answers(2)), asks(3), answers(3)),
    "call": agent(*ROUND, answers(2)),
    "call last": agent(SYSTEM, asks(1), calls(1)),
    "parallel calls": agent(asks(1), calls(1, 2), result(1), result(2), answers(2)),
    "text beside a call": agent(asks(1), calls(1, text="ANSWER1"), result(1), answers(2)),
    "question after a call": agent(*ROUND, answers(2), asks(2), calls(3), result(3), answers(4)),
    "no tool list": chat(*ROUND, answers(2)),
    "reasoning and calls": agent(
        asks(1), thinks(1, calls(1)), result(1), thinks(2, answers(2)), asks(2), thinks(3, answers(3))
    ),
    "reasoning, no tool list": chat(asks(1), thinks(1, calls(1)), result(1), thinks(2, answers(2))),
    "inline reasoning and calls": chat(asks(1), inline(1, calls(1)), result(1), inline(2, answers(2))),
    "reasoning, text and calls": agent(
        *(asks(1), thinks(1, calls(1, text="ANSWER1")), result(1)),
        *(thinks(2, calls(2, text="ANSWER2")), result(2), thinks(3, answers(3))),
    ),
    "prompt": chat(SYSTEM, asks(1), answers(1), asks(2)),
    "prompt after reasoning": chat(asks(1), inline(1, answers(1)), asks(2)),
    "prompt after a call": agent(*ROUND),
}
CAUSES = {
    "SYSTEM": "system prompt",
    "TOOLS": "tool list",
    "CALL": "out (the )?tool call",
    "RESULT": "tool's result",
    "ANSWER": "the text",
    "QUESTION": "the text",
    "THOUGHT": "reasoning",
    "RAISES": "rejects",
}


def published_names(*usual):
    """Without TRL there are none, and the tests must still be collected."""
    return exhaustive_except(sorted({*PUBLISHED, *usual}), *usual)


def tokenizer_for(template, eos, stops, all_special=False):
    """As in real vocabularies, other markup than the turn tokens is added but not special, unless `all_special`."""
    tokenizer, markup = byte_tokenizer(template), sorted(set(MARKUP.findall(str(template))))
    tokenizer.add_special_tokens({"eos_token": eos, "pad_token": eos})
    tokenizer.add_tokens([*stops, *filter(TURN_TOKEN.fullmatch, markup)], special_tokens=True)
    rest = [one for one in markup if one not in tokenizer.get_vocab() and (all_special or re.search("think|tool", one))]
    tokenizer.add_tokens(rest, special_tokens=all_special)
    return tokenizer


def encode(encoder, sample, is_prompt):
    """Each path's ids and targets, and whether the user is told that thinking was turned on."""
    line = json.dumps(sample | chat(*sample["messages"], *[answers(9)] * is_prompt))
    conversation = parse(line)
    if is_prompt:
        conversation = replace(conversation, messages=conversation.messages[:-1], is_prompt=True)
    draft = encoder.draft(conversation)
    paths = [(path.ids.tolist(), path.trained) for path in encoder.finish([draft])[0].paths()]
    return paths, any("turns off by default" in note for note in draft.notes)


def trial(tokenizer, stops, switch, encoder, sample):
    """Whether the sample is "right" or rightly "refused"."""
    is_prompt = sample["messages"][-1]["role"] != "assistant"
    switch = switch if "THOUGHT" in json.dumps(sample) and not is_prompt else {}
    oracle = Oracle(tokenizer, stops, sample, switch)
    lost = oracle.lost(is_prompt)
    try:
        paths, is_switched = encode(encoder, sample, is_prompt)
    except SampleError as error:
        assert lost, f"the template can express it, but: {error}"
        # Only another template brings back a call, and then the rest may be well.
        first = lost & {"TOOLS", "CALL", "RAISES"} if "CALL" in lost else lost - {"THOUGHT"} or lost
        assert re.search("|".join(CAUSES[one] for one in first), str(error)), f"{lost} are lost, but: {error}"
        assert re.search(r"data\.(chat_template|reasoning)", error.remedy), f"no remedy keeps the data: {error}"
        return "refused"
    assert not lost, f"{lost} are lost silently"
    assert is_switched == bool(switch)

    def prompt_of(index, ids):
        expected = {tuple(tokenizer.encode(text, add_special_tokens=False)): text for text in oracle.prompts(index)}
        assert tuple(ids) in expected, f"{tokenizer.decode(ids)[-400:]!r} is no generation prompt"
        return expected[tuple(ids)]

    if is_prompt:
        [(ids, trained)] = paths
        assert not trained.any()
        prompt_of(len(sample["messages"]), ids)
        return "right"
    runs = [
        (ids[:start], ids[start:end])
        for ids, trained in paths
        for start, end in np.flatnonzero(np.diff(trained, prepend=False, append=False)).reshape(-1, 2)
    ]
    assert len(runs) == len(oracle.turns), "each turn is learned once, and nothing else is"
    for index, (context, target) in zip(oracle.turns, runs, strict=True):
        text = tokenizer.decode(target)
        assert target == tokenizer.encode(text, add_special_tokens=False)
        oracle.check_target(index, prompt_of(index, context), text)
    return "right"


def check_template(name, template, eos, stops, all_special=False):
    tokenizer = tokenizer_for(template, eos, stops, all_special)
    encoder, outcomes = Encoder(tokenizer), {}
    switch = next((variables for family, variables in SWITCHES.items() if re.match(family, name)), {})
    for kind, sample in SAMPLES.items():
        try:
            outcomes[kind] = trial(tokenizer, [eos, *stops], switch, encoder, sample)
        except AssertionError as error:
            error.add_note(f"The sample is {kind!r}.")
            raise
    print(f"{len(outcomes)} trials: {dict(Counter(outcomes.values()))}")
    return outcomes


QUICK = ["qwen3", "deepseek_r1_distill"]
USUAL = [
    *("cohere2", "deepseekv3_v5", "gemma", "gemma4_v10", "glm5_2", "gptoss", "llama3_1", "mistral_7b_v0_3"),
    *("nemotron_3_nano", "olmo3_think", "phi3", "qwen2_5", "smolvlm"),
]


@pytest.mark.extras
@pytest.mark.parametrize(
    "name",
    exhaustive_except(
        [
            pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow])
            for name in sorted({*PUBLISHED, *QUICK, *USUAL})
        ],
        *QUICK,
        *USUAL,
    ),
)
@pytest.mark.parametrize("all_special", exhaustive_except([False, True], False))
def test_each_turn_is_learned_as_generation_meets_it_or_rightly_refused(name, all_special):
    eos, stops = next(ends for family, ends in STOPS.items() if re.match(family, name))
    assert check_template(name, PUBLISHED[name].read_text(), eos, stops, all_special)["plain"] == "right"


@pytest.mark.slow
@pytest.mark.parametrize("name", IMITATED)
def test_so_it_is_with_the_habits_of_other_models(name):
    assert check_template(name, *IMITATED[name])["multi-turn"] == "right"
