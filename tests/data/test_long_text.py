"""A text that is tokenized in windows has the ids and offsets that it has in one piece."""

import json
import random
from functools import cache

import numpy as np
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from seqshard.data import long_text, tokenize
from seqshard.data.tokenize import Tokenizing

WORDS = [
    "The",
    "kiln",
    "cools",
    "overnight",
    "and",
    "we",
    "don't",
    "open",
    "it",
    "until",
    "the",
    "glaze",
    "has",
    "set",
    "on",
    "each",
    "mug",
    "café",
    "naïve",
    "ﬁred",
    "Ｘ",
    "🙂",
]
CODE = ["def fire(kiln):", "\n    ", "\n        ", "return 1200", " == ", "\n\n", "\t", "mugs[0]", "# ----", "\r\n"]
HAN = "窑炉过夜冷却我们等到釉面凝固才打开每个杯子"
RUNS = [" ", "\n", "a", "=", "7", "ab", "窑", "🙂", " \n", "\u0316", "A", ".", "\0"]
EDGES = ["", "\n", ".", " ", "e", "\u0301", "<|end|>", "<mask>", "<|user|>", "Ab"]
KINDS = {
    "prose": lambda rng, size: "".join(
        rng.choice(WORDS) + rng.choice([*"     \n", ". ", ", "]) for _ in range(size // 5)
    ),
    "one line": lambda rng, size: " ".join(rng.choices(WORDS, k=size // 5)),
    "code": lambda rng, size: "".join(rng.choices(CODE, k=size // 6)),
    "CJK": lambda rng, size: "".join(rng.choices(HAN, k=size)),
    "digits": lambda rng, size: "".join(rng.choices("0127", k=size)),
    "run": lambda rng, size: rng.choice(EDGES) + rng.choice(RUNS) * size + rng.choice(EDGES),
}
NO_LETTERS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|" + NO_LETTERS
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT_OSS = rf"[^\r\n\p{{L}}\p{{N}}]?({UPPER}*{LOWER}+|{UPPER}+{LOWER}*)|" + NO_LETTERS
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
SPACES = normalizers.Replace(" ", "▁")
TIDY = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()])
# The model, the normalizer and the pre-tokenizer.
TOKENIZERS = {
    "gpt2": ("BPE", None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "roberta": ("BPE", None, pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "llama3": (
        "BPE",
        normalizers.NFC(),
        pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(LLAMA_3), "isolated"), BYTES]),
    ),
    "gpt-oss": ("BPE", None, pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(GPT_OSS), "isolated"), BYTES])),
    "llama2": ("BPE", normalizers.Sequence([normalizers.Prepend("▁"), SPACES]), None),
    "mistral": ("BPE", None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "gemma": ("BPE", SPACES, None),
    "t5": ("Unigram", TIDY, pre_tokenizers.Metaspace()),
    "unigram": ("Unigram", None, pre_tokenizers.Metaspace(split=False)),
    "rounding unigram": ("Unigram", None, pre_tokenizers.Metaspace(split=False)),
    "bert": ("WordPiece", normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
}


def mixed_text(rng, parts=6):
    return "".join(
        rng.choice([*KINDS.values(), KINDS["run"]])(rng, rng.choice([3, 30, 300, 900]) + rng.randrange(9))
        for _ in range(parts)
    )


@cache
def tokenizer_like(name):
    """Trained on short stretches that its pre-tokenizer would cut, so that any wrong cut changes the tokens."""
    kind, normalizer, pre_tokenizer = TOKENIZERS[name]
    rng, options = random.Random(0), {"vocab_size": 700, "show_progress": False, "special_tokens": ["[UNK]"]}
    corpus = [make(rng, rng.randint(2, 12)) for make in [*KINDS.values(), KINDS["run"]] for _ in range(150)]
    is_bytes = name in ("gpt2", "roberta", "llama3", "gpt-oss")
    backend = Tokenizer(getattr(models, kind)(**{"unk_token": "[UNK]"} if kind != "Unigram" else {}))
    backend.normalizer, backend.pre_tokenizer = normalizer, BYTES if is_bytes else pre_tokenizer
    if kind == "BPE":
        alphabet = BYTES.alphabet() if is_bytes else []
        backend.train_from_iterator(
            [*corpus, *["\n  ", "窑A"] * 99],
            trainers.BpeTrainer(initial_alphabet=alphabet, max_token_length=9, **options),
        )
    elif kind == "Unigram":
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.train_from_iterator(corpus, trainers.UnigramTrainer(unk_token="[UNK]", max_piece_length=6, **options))
        # SentencePiece's scores have single precision.
        rounded = float if name == "rounding unigram" else lambda score: round(score * 2**12) / 2**12
        backend.model = models.Unigram(
            [(token, rounded(score)) for token, score in json.loads(backend.to_str())["model"]["vocab"]], 0
        )
    else:
        backend.train_from_iterator(corpus, trainers.WordPieceTrainer(**options))
    backend.pre_tokenizer = pre_tokenizer
    if name == "roberta":
        backend.post_processor = processors.ByteLevel(trim_offsets=True)
    backend.add_special_tokens(["<|end|>", AddedToken("<mask>", lstrip=True), AddedToken("<|user|>", rstrip=True)])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW", 200)
    monkeypatch.setattr(long_text, "MARGIN", 24)
    monkeypatch.setattr(tokenize, "_AT_ONCE", 200)


def assert_as_in_one_piece(tokenizer, text, rng):
    expected = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    (tokens,) = Tokenizing(tokenizer)([text])
    assert tokens.ids.tolist() == expected["input_ids"], repr(text)
    starts, ends = np.array(expected["offset_mapping"]).reshape(-1, 2).T
    for _ in range(3):
        start, end = sorted(rng.sample(range(len(text) + 2), 2))
        assert np.array_equal(tokens.within([(start, end)]), ((ends > start) | (starts >= start)) & (starts < end))


def tokenized_lengths(tokenizer, text):
    """Of each string that the tokenizer is given."""
    lengths, tokenizing = [], Tokenizing(tokenizer)
    encode = tokenizing._encode
    tokenizing._encode = lambda texts, offsets: lengths.extend(map(len, texts)) or encode(texts, offsets)
    assert tokenizing.ids([text])[0].tolist() == tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return lengths


@pytest.mark.parametrize(
    "seeds",
    [range(8), pytest.param(range(8, 200), marks=[pytest.mark.exhaustive, pytest.mark.slow])],
    ids=["few", "many"],
)
@pytest.mark.parametrize("name", TOKENIZERS)
def test_any_text_has_the_tokens_that_it_has_in_one_piece(small_windows, name, seeds):
    for seed in seeds:
        rng = random.Random(seed)
        assert_as_in_one_piece(tokenizer_like(name), mixed_text(rng), rng)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3", "mug\n" + " " * 999 + "\nmug"),
        ("llama3", "mug." + "\n" * 999 + "  \nmug"),
        ("llama3", "e" + "\u0316" * 999 + "\u0301"),
        ("llama3", "=" + "1" * 999),
        ("gpt-oss", "窑" * 500 + "a" + "窑" * 500 + "Ab"),
        ("gpt2", "mug" + " " * 999 + "<mask>"),
        ("llama2", "<|user|>" + " " * 999 + "mug"),
        ("t5", "mug" + " " * 999),
        ("t5", " " * 999),
        *(("unigram", "=" * count) for count in range(900, 906)),
        ("bert", "mug " + "a" * 999 + " mug"),
    ],
    ids=lambda value: ascii(value[:8]),
)
def test_a_token_may_depend_on_text_that_is_many_windows_away(small_windows, name, text):
    assert_as_in_one_piece(tokenizer_like(name), text, random.Random(0))


@pytest.mark.parametrize("name", ["gpt2", "roberta", "llama3", "llama2", "mistral", "gemma", "t5", "unigram"])
def test_no_more_than_a_window_is_tokenized_at_once_and_the_work_is_linear(monkeypatch, name):
    monkeypatch.setattr(long_text, "WINDOW", 2000)
    monkeypatch.setattr(tokenize, "_AT_ONCE", 2000)
    monkeypatch.setattr(long_text, "MARGIN", 24)
    texts = [KINDS[kind](random.Random(0), 10_000) for kind in ("prose", "one line", "code", "CJK")]
    texts += [one * 10_000 for one in " \n=7窑" if TOKENIZERS[name][0] == "BPE"]
    for text in texts:
        lengths = tokenized_lengths(tokenizer_like(name), text)
        assert max(lengths) == 2000 and sum(lengths) < 1.6 * len(text), text[:20]


def test_a_word_that_cannot_be_joined_is_tokenized_whole_and_the_rest_in_windows(small_windows):
    prose = KINDS["prose"](random.Random(0), 5000)
    lengths = tokenized_lengths(tokenizer_like("t5"), prose + "=" * 1000 + prose)
    assert 1000 < max(lengths) <= 1600


@pytest.mark.parametrize("name", ["gpt2", "mistral", "t5"])
def test_many_texts_keep_their_order_whatever_an_earlier_call_has_set(small_windows, name):
    rng, tokenizer = random.Random(0), tokenizer_like(name)
    texts = ["", "mug<|end|>mug", *(mixed_text(rng, 1) for _ in range(30))]
    expected, tokenizing = tokenizer(texts, add_special_tokens=False)["input_ids"], Tokenizing(tokenizer)
    for count in (0, 2, len(texts)):
        tokenizer("mug", truncation=True, max_length=2, split_special_tokens=True)
        assert [ids.tolist() for ids in tokenizing.ids(texts[:count])] == expected[:count]
        assert [tokens.ids.tolist() for tokens in tokenizing(texts[:count])] == expected[:count]


def test_a_tokenizer_class_of_the_models_own_is_called():
    class Shouting(PreTrainedTokenizerFast):
        def __call__(self, texts, **options):
            return super().__call__([text.upper() for text in texts], **options)

    plain = tokenizer_like("gpt2")
    (ids,) = Tokenizing(Shouting(tokenizer_object=plain.backend_tokenizer)).ids(["mug"])
    assert ids.tolist() == plain("MUG")["input_ids"]


@pytest.mark.hub
@pytest.mark.slow
def test_a_real_tokenizer_agrees_at_the_real_size_of_a_window():
    rng = random.Random(0)
    text = "".join(make(rng, 70_000) for make in KINDS.values()) + " " * 70_000 + "=" * 70_000
    assert_as_in_one_piece(AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), text, rng)
