"""A small trained tokenizer of each kind that models have, and two real ones."""

import json
from functools import cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.support.models import REAL_MODEL

START, END, MARKER = "<|im_start|>", "</s>", "<box>"
WORDS = ["the", "river", "rivers", "A", "user", "assistant", "It's", "12", "é", "🙂", ":", "<", "|>", "s", MARKER]
SPACES = ["", " ", " ", "  ", "\n", "\n\n", " \n", "\t"]
_CORPUS = [f"{one}{space}{other}" for one in WORDS[:-1] for space in SPACES for other in ("the", "<s", "</s", "\n")]
_CORPUS = [text for text in _CORPUS if "🙂" not in text]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_LLAMA3 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _byte_level(pre_tokenizer):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizer, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(_CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return backend


def _llama3():
    split = pre_tokenizers.Split(Regex(_LLAMA3), "isolated")
    return _byte_level(pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)]))


def _sentencepiece(prepend, is_unigram=False):
    """With `prepend` None, the normalizer puts the space, as Llama's first tokenizers do."""
    trained = Tokenizer(models.BPE())
    # As SentencePiece does, it keeps letters apart from signs.
    words = pre_tokenizers.Split(Regex(r"▁?\p{L}+|[^\p{L}]+?(?=▁?\p{L}|$)"), "isolated")
    trained.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(split=False), words])
    trained.train_from_iterator(_CORPUS, trainers.BpeTrainer(special_tokens=["<unk>", *_BYTES], show_progress=False))
    model = json.loads(trained.to_str())["model"]
    if is_unigram:
        pieces = [(piece, -10.0) for piece in model["vocab"]]
        backend = Tokenizer(models.Unigram([*pieces, (END, 0.0), (START, 0.0)], 0, byte_fallback=True))
    else:
        backend = Tokenizer(models.BPE(model["vocab"], list(map(tuple, model["merges"])), byte_fallback=True))
    if prepend:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prepend, split=is_unigram)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def _real(name):
    return Tokenizer.from_str(AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())


KINDS = {
    "byte level": (_llama3, {}),
    "prefix space": (lambda: _byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True)), {}),
    "metaspace first": (lambda: _sentencepiece("first"), {}),
    "metaspace always": (lambda: _sentencepiece("always"), {}),
    "legacy Llama": (lambda: _sentencepiece(None), {}),
    "unigram": (lambda: _sentencepiece("first", is_unigram=True), {}),
    "lstrip": (_llama3, {"lstrip": True}),
    "rstrip": (lambda: _sentencepiece(None), {"rstrip": True}),
    "both strips": (lambda: _sentencepiece("first"), {"lstrip": True, "rstrip": True}),
    "normalized": (lambda: _sentencepiece("first"), {"normalized": True}),
    "legacy normalized": (lambda: _sentencepiece(None), {"normalized": True}),
    "SmolLM2": (lambda: _real(REAL_MODEL), {}),
    "GPT-2": (lambda: _real("openai-community/gpt2"), {}),
}


@cache
def tokenizer_of(kind):
    make, options = KINDS[kind]
    backend = make()
    backend.add_special_tokens([AddedToken(one, **{"normalized": False} | options) for one in (START, END)])
    backend.add_tokens([AddedToken(MARKER, normalized=False)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.eos_token = END
    return tokenizer
