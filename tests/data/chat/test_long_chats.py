"""A long conversation costs linear time, and has the tokens that writing each prompt in full gives."""

import json
import random

import pytest

from seqshard.data.encoder import Encoder
from seqshard.errors import SampleError
from tests.data.chat.samples import agent, answers, asks, chat, says
from tests.data.chat.test_published import published_names
from tests.data.chat.test_tokens import HABITS, encode, learned, published, template_with
from tests.data.chat.tokenizer_kinds import tokenizer_of
from tests.support.cases import exhaustive_except
from tests.support.chats import CHATML, byte_tokenizer, parse


def tool_round(n, **more):
    call = {"type": "function", "id": f"c{n:08}", "function": {"name": "look_up", "arguments": {"word": f"W{n}"}}}
    return [
        says("assistant", "", tool_calls=[call]) | more,
        says("tool", f"RESULT{n}", name="look_up", tool_call_id=call["id"]),
    ]


def repeated(count, messages_of):
    return [message for n in range(count) for message in messages_of(n)]


SHAPES = {
    "calls": lambda count: agent(asks(0), *repeated(count, tool_round), answers(0)),
    "calls after reasoning": lambda count: agent(
        asks(0), *repeated(count, lambda n: tool_round(n, reasoning_content=f"Hm {n}")), answers(0)
    ),
    "calls without a user": lambda count: agent(says("system", "Go"), *repeated(count, tool_round), answers(0)),
    "a question after each result": lambda count: agent(
        *repeated(count, lambda n: [asks(n), *tool_round(n)]), answers(0)
    ),
    "calls and answers": lambda count: agent(*repeated(count, lambda n: [asks(n), *tool_round(n), answers(n)])),
    "white space": lambda count: chat(*repeated(count, lambda n: [says("user", " q\n"), says("assistant", "\na \n")])),
    "unlearned turns": lambda count: chat(*repeated(count, lambda n: [asks(n), answers(n, weight=n % 2)])),
    "reasoning": lambda count: chat(*repeated(count, lambda n: [asks(n), answers(n, reasoning_content=f"Hm {n}")])),
}


def characters_written(tokenizer, samples, monkeypatch):
    """By the template, for each sample."""
    encoder, stock, counts = Encoder(tokenizer), tokenizer.apply_chat_template, [0]

    def counted(*arguments, **options):
        counts[-1] += len(text := stock(*arguments, **options))
        return text

    monkeypatch.setattr(tokenizer, "apply_chat_template", counted)
    encode(encoder, parse(json.dumps(SHAPES["white space"](9))))  # which probes the template
    for sample in samples:
        counts.append(0)
        encode(encoder, parse(json.dumps(sample)))
    return counts[1:]


LINEAR = {
    "qwen3": list(SHAPES),
    "qwen2_5": ["calls", "white space"],
    "llama3_1": ["calls", "a question after each result"],
    "gptoss": ["calls after reasoning", "reasoning"],
    "glm4moe": ["calls after reasoning", "calls and answers"],
    "gemma4": ["calls after reasoning", "white space"],
    "mistral_7b_v0_3": ["calls", "calls and answers"],
    "smollm2": ["white space"],
}


@pytest.mark.extras
@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_except(LINEAR, "qwen3", "mistral_7b_v0_3"))
def test_four_times_the_rounds_have_about_four_times_the_text_written(name, monkeypatch):
    samples = [SHAPES[shape](count) for shape in LINEAR[name] for count in (24, 96)]
    counts = characters_written(published(name), samples, monkeypatch)
    ratios = {shape: counts[2 * at + 1] / counts[2 * at] for at, shape in enumerate(LINEAR[name])}
    assert max(ratios.values()) < 4.8, ratios


@pytest.mark.parametrize("kind", ["byte level", "lstrip", "rstrip"])
def test_a_huge_first_message_is_not_written_again_for_each_turn(kind, monkeypatch):
    tokenizer = tokenizer_of(kind)
    tokenizer.chat_template = template_with(*HABITS[0])
    rounds = SHAPES["white space"](100)["messages"]
    (count,) = characters_written(tokenizer, [chat(says("user", "river " * 10_000), *rounds[1:])], monkeypatch)
    assert count < 30 * 60_000


def random_chat(rng, has_calls, thinks):
    def turn(message):
        message |= {"reasoning_content": f"Hm {len(messages)}"} if thinks and rng.random() < 0.7 else {}
        return message | {"weight": int(rng.random() < 0.9)}

    messages = [says("system", "Be brief. " * rng.choice([1, 500]))] * rng.randrange(2)
    while len(messages) < 50:
        messages.append(says("user", rng.choice(["Why?", " padded\n", "user", "<b>x</b>", "Long. " * 900])))
        for _ in range(rng.choice([0, 0, 1, 2, 6]) * has_calls):
            call, result = tool_round(len(messages))
            messages += [turn(call), result]
        messages.append(turn(says("assistant", rng.choice(["So.", "So.", "\nSo. ", "assistant", f"{len(messages)}"]))))
    messages[-1]["weight"] = 1
    return (agent if has_calls else chat)(*messages)


def outcome(encoder, sample):
    try:
        document = encode(encoder, parse(json.dumps(sample)))
    except SampleError as error:
        return str(error)
    return document.ids.tolist(), document.trained.tolist(), document.forks


@pytest.mark.extras
@pytest.mark.slow
@pytest.mark.parametrize("name", published_names("qwen3", "gptoss", "mistral_7b_v0_3"))
def test_windows_give_what_full_prompts_give_on_real_templates(name, monkeypatch):
    rng, tokenizer = random.Random(name), published(name)
    samples = [random_chat(rng, has_calls, thinks) for has_calls in (False, True) for thinks in (False, True)]
    encoder = Encoder(tokenizer)
    by_windows = [outcome(encoder, sample) for sample in samples]
    assert not isinstance(by_windows[0], str) or "system" in by_windows[0].lower()
    monkeypatch.setattr("seqshard.data.chat.renderer.SHORT_CHAT", 10**6)
    encoder = Encoder(tokenizer)
    assert by_windows == [outcome(encoder, sample) for sample in samples]


def content_as(expression):
    return CHATML.replace("m.content", expression)


def prompted_with(expression, template=CHATML):
    return template.replace("assistant\n{% endif %}", f"assistant\n{{{{ {expression} }}}}{{% endif %}}")


def shortened_if(condition):
    return content_as(f"(m.content[:-1] if m.role == 'assistant' and {condition} else m.content)")


UNUSUAL = {
    "numbers its turns": content_as("loop.index ~ ' ' ~ m.content if m.role == 'user' else m.content"),
    "starts with a count": "{{ messages | length }}" + CHATML,
    "shortens all but the last six": shortened_if("loop.revindex > 6"),
    "keeps the last twenty": CHATML.replace("in messages", "in messages[-20:]"),
    "reminds in every seventh prompt": prompted_with("'Be brief.' if messages | length % 14 == 1"),
    "reminds from some length on": prompted_with("'Be brief.' if messages | length > 70"),
    "repeats the first message in the last question": content_as(
        "(messages[0].content if m.role == 'user' and loop.revindex <= 2 else '') ~ m.content"
    ),
    "reads the middle of the first message": prompted_with("'On.' if '/on' in messages[0].content"),
    # What it rewrites lies outside the window, and is restored at a turn that has to be written in full.
    "rewrites from a stop to a reset": "{% set said = messages | map(attribute='content') | list %}"
    + prompted_with(
        "raise_exception('No stop') if 'reset' in said and 'stop' not in said",
        shortened_if("'stop' in said and 'reset' not in said and loop.index == 16"),
    ),
}


@pytest.mark.parametrize(
    "habit", [pytest.param(one, marks=[pytest.mark.slow] * ("every" not in one)) for one in UNUSUAL]
)
def test_a_template_that_looks_beyond_the_window_gives_each_turn_its_full_prompt(habit):
    tokenizer = byte_tokenizer(UNUSUAL[habit])
    messages = repeated(
        45, lambda n: [says("user", {20: "stop", 30: "reset"}.get(n, "q")), says("assistant", f"a{n}.")]
    )
    messages[0]["content"] = f"{' ' * 2100}/on{' ' * 2100}" if "first" in habit else "q"
    turns = learned(encode(Encoder(tokenizer), parse(json.dumps(chat(*messages)))))
    assert [(tokenizer.decode(context), tokenizer.decode(targets)) for context, targets in turns] == [
        (
            tokenizer.apply_chat_template(messages[:at], tokenize=False, add_generation_prompt=True),
            f"a{at // 2}.<|end|>",
        )
        for at in range(1, len(messages), 2)
    ]
