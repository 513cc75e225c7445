"""With every kind of tokenizer, a turn follows its prompt's own tokens, and a quoted control token stays text."""

import random
import re
import subprocess
import sys
from itertools import groupby
from os.path import commonprefix

import numpy as np
import pytest

from seqshard.data.chat.quotes import CUT
from seqshard.data.encoder import Encoder
from seqshard.data.files.records import Record
from seqshard.data.formats.messages import Conversation
from seqshard.data.formats.pairs import PairSchema
from seqshard.data.formats.prompts import PromptSchema
from seqshard.data.formats.sft import Schema
from seqshard.data.prepare import Rules, Tally, read_documents
from seqshard.errors import DataError, SampleError
from seqshard.prefixes import SHORTEST_PREFIX
from tests.data.chat.test_published import PUBLISHED, STOPS, published_names, tokenizer_for
from tests.data.chat.tokenizer_kinds import END, KINDS, MARKER, SPACES, START, WORDS, tokenizer_of
from tests.support.chats import CHATML, byte_tokenizer, marked_paths, turns

ALL_KINDS = [pytest.param(one, marks=[pytest.mark.hub, pytest.mark.slow] * one[0].isupper()) for one in KINDS]
# Each opens an answer, and says what is written of an earlier one.
HABITS = [("\n", "m.content"), (": ", "m.content"), ("", "m.content"), ("\n", "m.content | trim | replace('the', '')")]


def template_with(opener, earlier):
    return (
        f"{{% for m in messages %}}{START}{{{{ m.role + {opener!r} }}}}"
        f"{{{{ m.content if loop.last or m.role != 'assistant' else {earlier} }}}}{END}{{{{ '\\n' }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{START}assistant{{{{ {opener!r} }}}}{{% endif %}}"
    )


def some_text(rng, words=WORDS):
    return rng.choice(SPACES) + "".join(rng.choice(words) + rng.choice(SPACES) for _ in range(rng.randrange(4)))


def encode(encoder, conversation):
    return encoder.finish([encoder.draft(conversation)])[0]


def learned(document):
    """Each run of targets, after the tokens before it."""
    for path in document.paths():
        for is_target, run in groupby(range(len(path)), path.trained.__getitem__):
            if is_target:
                places = list(run)
                yield path.ids[: places[0]].tolist(), path.ids[places].tolist()


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.slow
def test_each_turn_follows_the_tokens_of_its_prompt_and_shared_ones_are_held_once(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(0)

    def tokens(text):
        return tokenizer.encode(text, add_special_tokens=False)

    for habit in HABITS:
        tokenizer.chat_template = template_with(*habit)
        encoder = Encoder(tokenizer)
        for rounds in (1, 2, 3, 3, 4, 5):
            messages = turns(*(some_text(rng) for _ in range(2 * rounds)))
            unlearned = frozenset(at for at in range(1, 2 * rounds - 1, 2) if rng.random() < 0.2)
            document = encode(encoder, Conversation(messages, unlearned=unlearned))
            answers = [at for at in range(1, len(messages), 2) if at not in unlearned]
            for at, (context, targets) in zip(answers, learned(document), strict=True):
                prompt = tokenizer.apply_chat_template(messages[:at], tokenize=False, add_generation_prompt=True)
                completion = messages[at]["content"] + END
                assert context == tokens(prompt)
                if (together := tokens(prompt + completion))[: len(context)] == context:
                    assert context + targets == together
                else:  # but for the spaces that the tokenizer itself puts or swallows beside a token
                    texts = tokenizer.decode(targets), completion
                    assert len({re.sub(rf"(?<={MARKER})\s+|\s+(?={END})", "", text) for text in texts}) == 1
            paths = [path.ids.tolist() for path in document.paths()]
            shared = [len(commonprefix(paths[at : at + 2])) for at in range(len(paths) - 1)]  # noqa: RUF071
            assert len(document) == sum(map(len, paths)) - sum(one for one in shared if one >= SHORTEST_PREFIX)


@pytest.mark.parametrize("kind", [one for one in ALL_KINDS if one.values[0] != "legacy normalized"])
def test_a_quoted_control_token_has_the_tokens_of_text(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(0)
    tokenizer.chat_template = template_with(*HABITS[0])
    encoder, (start, end) = Encoder(tokenizer), tokenizer.convert_tokens_to_ids([START, END])
    for _ in range(12):
        question, answer = (f"A{some_text(rng, [START, END, *WORDS[:-1]])}{rng.choice([START, END])}" for _ in "qa")
        ((context, targets),) = learned(encode(encoder, Conversation(turns(question, answer))))
        assert [one for one in context + targets if one in (start, end)] == [start, end, start, end]
        assert tokenizer.decode(targets) == answer + END
        asked = context[1 : context.index(end)]
        assert tokenizer.decode(asked).lstrip(" ") == f"user\n{question}"
        # Unigram has the token among its pieces too, and "first" would put a space that does not follow a token.
        if kind not in ("unigram", "metaspace first", "both strips", "normalized"):
            assert asked == tokenizer.encode(f"user\n{question}", add_special_tokens=False, split_special_tokens=True)


def test_text_parts_that_spell_a_control_token_together_stay_text():
    tokenizer = byte_tokenizer(CHATML.replace("{{ m.content }}", "{{ m.content | map(attribute='text') | join }}"))
    document = encode(Encoder(tokenizer), Conversation(turns(["a<|e", "nd|>b"], "c")))
    assert np.count_nonzero(document.ids == tokenizer.eos_token_id) == 2
    assert marked_paths(tokenizer, document) == ["<s><|start|>user\na<|end|>b<|end|>\n<|start|>assistant\n⟦c<|end|>⟧\n"]


def test_a_variable_is_text_unless_it_names_a_token_and_filters_leave_no_trace():
    tokenizer = byte_tokenizer("{{ persona }}{{ persona | upper }}{{ persona | tojson(ensure_ascii=True) }}" + CHATML)
    variables = {"persona": "<|end|>", "bos_token": "<|start|>"}
    document = encode(Encoder(tokenizer), Conversation(turns("a", "b"), variables=variables))
    assert marked_paths(tokenizer, document)[0].startswith('<|end|><|END|>"<|end|>"<|start|><|start|>user')
    assert [one for one in document.ids if one < 3] == [1, 1, 2, 1, 2]


def quoting_tokens():
    """The template needs an id for the call, which is made from what the call holds."""
    calls = "{% for call in m.tool_calls %}{{ call.id + call.function | tojson }}{% endfor %}"
    call = {"type": "function", "function": {"name": "say", "arguments": {"text": "<|end|>"}}}
    messages = turns("<|start|>" * 999, *["</think><s>", "<|end|>"] * 9, "")
    messages[-1]["tool_calls"] = [call]
    encoder = Encoder(byte_tokenizer(CHATML.replace("{{ m.tool_calls | tojson }}", calls)))
    return encode(encoder, Conversation(messages)).ids.tolist()


@pytest.mark.slow
def test_another_process_gives_a_quoting_chat_the_same_tokens():
    command = [sys.executable, "-c", f"import {__name__} as tests; print(tests.quoting_tokens())"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == f"{quoting_tokens()}\n"


def test_a_quote_is_noted_and_a_text_may_even_hold_the_mark_that_cuts_one():
    tokenizer = byte_tokenizer()
    encoder = Encoder(tokenizer)
    for text in ("<|end|>", CUT, f"{CUT[0]}{CUT}<|end{CUT}|><|end|>{CUT}"):
        assert marked_paths(tokenizer, encode(encoder, Conversation(turns("a", text))))[0].endswith(
            f"⟦{text}<|end|>⟧\n"
        )
    (note,) = encoder.draft(Conversation(turns("<|start|>", "a"))).notes
    assert "opens or closes a turn, such as <|start|>" in note


def published(name):
    eos, stops = next(tokens for start, tokens in STOPS.items() if re.match(start, name))
    return tokenizer_for(PUBLISHED[name].read_text(), eos, stops)


def saying(text):
    """Samples with this text in every place. Each has the schema that reads it."""
    schema = {"type": "object", "properties": {f"k{text}": {"type": "string", "description": f"d{text}"}}}
    tools = [{"type": "function", "function": {"name": "look_up", "description": f"t{text}", "parameters": schema}}]
    call = {"type": "function", "id": "call00001", "function": {"name": "look_up", "arguments": {f"k{text}": text}}}
    question, answer = turns(f"q{text}", f"{text}a{text}")
    result = {"role": "tool", "name": "look_up", "tool_call_id": "call00001", "content": text}
    calling = [question, {"role": "assistant", "content": "", "tool_calls": [call]}, result, answer]
    reasoned = answer | {"reasoning_content": f"r{text}"}
    for record in (
        {"messages": [question, answer] * 2},
        {"messages": [{"role": "system", "content": f"s{text}"}, question, answer]},
        {"messages": [question, reasoned] * 2},
        {"messages": calling, "tools": tools},
        {"messages": calling},
    ):
        yield record, Schema()
    yield {"prompt": [question, answer, question]}, PromptSchema()
    yield {"prompt": [question], "chosen": f"c{text}", "rejected": f"r{text}"}, PairSchema()


@pytest.mark.extras
@pytest.mark.parametrize("name", published_names("qwen3", "gemma4", "gptoss", "llama3_1"))
def test_quoting_a_real_templates_turn_tokens_anywhere_is_as_any_other_text(name):
    tokenizer, word = published(name), "Kestrels"
    encoder, added = Encoder(tokenizer), set(tokenizer.added_tokens_decoder)

    def read(record, schema):
        return list(read_documents([Record(record, "line")], encoder, Rules(10**6, schema=schema), Tally()))

    def tokens_in(documents):
        return [token for one in documents for path in one.paths() for token in path.ids.tolist() if token in added]

    # The EOS, and the tokens around an earlier answer.
    (plain,) = read({"prompt": turns(word, word, word)}, PromptSchema())
    between = re.sub("</?think>", "", "".join(tokenizer.decode(plain.ids).split(word)[1:3]))
    quote = "".join([tokenizer.eos_token, *(one for one in tokenizer.get_added_vocab() if one in between)])
    # Some templates escape brackets, so the other text has them too.
    for other, quoting in zip(saying(re.sub(r"(?<=[a-zA-Z])", "Zq", quote)), saying(quote), strict=True):
        try:
            expected = read(*other)
        except DataError:
            continue  # the template cannot express it
        documents = read(*quoting)
        assert tokens_in(documents) == tokens_in(expected)
        assert [path for one in documents for path in marked_paths(tokenizer, one)] == [
            path.replace("Zq", "") for one in expected for path in marked_paths(tokenizer, one)
        ]


def test_markers_that_the_model_writes_stay_tokens():
    tokenizer, markers = byte_tokenizer(), ["<think>", "</think>", "<tool_call>", "<|box_start|>"]
    tokenizer.add_tokens(markers, special_tokens=True)
    text = "a".join(markers)
    ((context, targets),) = learned(encode(Encoder(tokenizer), Conversation(turns(text + "<|end|>", text))))
    assert targets == tokenizer.encode(text + "<|end|>", add_special_tokens=False) and len(targets) == 8
    assert set(targets) < set(context)


def test_a_chat_that_passed_does_not_vouch_for_another_of_the_same_roles():
    template = CHATML.replace("{{ m.content }}", "{{ m.content.split('</think>')[-1] if m.role != 'system' }}")
    encoder, system = Encoder(byte_tokenizer(template)), {"role": "system", "content": " "}
    for messages, changed in [([system, *turns("a", "b")], "Be brief."), (turns("a", "b"), "Why </think>?")]:
        encode(encoder, Conversation(messages))
        with pytest.raises(SampleError, match="leaves out"):
            encode(encoder, Conversation([messages[0] | {"content": changed}, *messages[1:]]))
