"""A stop string ends a sample at the token that completes it, as a search of all the decoded text finds."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from seqshard.errors import BatchError
from seqshard.rollout.stops import StopStrings
from tests.rollout.common import roll_out_on_ranks
from tests.support.batches import make_documents
from tests.support.models import VOCABULARY, tiny

PIECES = ["a", "b", "ab", " a", " ", "é", "語", "😀", "</", "x>", "<end>"]


def byte_level():
    """As GPT-2's."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "Ġa", "</"]
    inner = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, [("a", "b"), ("Ġ", "a"), ("<", "/")]))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")


def byte_fallback():
    """As Llama 2's, which drops a text's first space."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab</x>", "ab", "▁a"]
    vocabulary = {token: at for at, token in enumerate(tokens)}
    inner = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("▁", "a")], byte_fallback=True))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    inner.decoder = decoders.Sequence(list(steps))
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>")


def first_stop(tokenizer, strings, tokens):
    texts = (tokenizer.decode(tokens[:stop]) for stop in range(1, len(tokens) + 1))
    return next((stop for stop, text in enumerate(texts, 1) if any(one in text for one in strings)), None)


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_random_strings_are_found_across_tokens_and_within_characters(make):
    tokenizer, draw, found = make(), random.Random(0), 0
    for _ in range(150):
        pieces = draw.sample(PIECES, 4)
        tokens = tokenizer.encode("".join(draw.choices(pieces, k=25)))
        for _ in range(draw.choice([0, 9])):  # the model's vocabulary may be the larger one
            tokens.insert(len(tokens) // 2, len(tokenizer) + 1)
        strings = ["".join(draw.choices(pieces, k=draw.randint(2, 3)))[draw.randint(0, 1) :] for _ in range(2)]
        expected = first_stop(tokenizer, strings, tokens)
        assert StopStrings(strings, tokenizer).cut(tokens) == expected
        found += expected is not None
    assert 50 < found < 150


def test_a_token_costs_the_same_however_long_the_sample_is(monkeypatch):
    tokenizer, sizes = byte_level(), []
    decode = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda ids, **options: sizes.append(len(ids)) or decode(ids, **options))
    assert StopStrings(["</x>"], tokenizer).cut(tokenizer.encode("b" * 500)) is None
    assert (len(sizes), max(sizes)) == (500, 8)


@pytest.mark.parametrize(("strings", "message"), [([""], "none of them empty"), (3, "must be a list"), (["a"], "Pass")])
def test_bad_stop_strings_are_refused(strings, message):
    with pytest.raises(BatchError, match=message):
        StopStrings(strings, None)


def _again(turns):
    return [turn.tokens[-1:] for turn in turns]


def test_a_rollout_keeps_the_token_that_completes_a_string_and_looks_only_within_a_turn(ranks):
    model, documents, tokenizer = tiny(), make_documents([5]), byte_level()
    allowed = tokenizer.encode("AB")
    options = {"num_samples": 6, "max_new_tokens": 12, "suppress_tokens": set(range(VOCABULARY)) - set(allowed)}
    options |= {"temperature": 50, "speculative_tokens": 2, "tokenizer": tokenizer}

    def samples(**more):
        return ranks(sp=2).run(roll_out_on_ranks, model, documents, **options, **more)[1][0][0]

    full, cut = samples(), samples(stop_strings=["AAA"])
    stops = [first_stop(tokenizer, ["AAA"], one.tokens) for one in full]
    assert [one.tokens for one in cut] == [one.tokens[:stop] for one, stop in zip(full, stops, strict=True)]
    assert [one.stopped for one in cut] == [stop is not None for stop in stops] and len(set(stops)) > 2

    for one in samples(stop_strings="AA", next_turn=_again):
        masked = zip(tokenizer.decode(one.tokens), one.env_mask or [1] * len(one.tokens), strict=True)
        *ended, _ = "".join(letter if is_sampled else "|" for letter, is_sampled in masked).split("|")
        assert all(turn.find("AA") == len(turn) - 2 >= 0 for turn in ended)
