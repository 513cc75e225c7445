"""A small real tokenizer, chat files, and their documents."""

import json
from dataclasses import dataclass
from itertools import groupby

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from seqshard.data.encoder import Encoder
from seqshard.data.files.hub import Choice
from seqshard.data.files.locations import locate
from seqshard.data.files.records import Record
from seqshard.data.formats.sft import Schema
from seqshard.data.prepare import Rules, Tally, read_documents

CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def byte_tokenizer(template=CHATML):
    """A token for each byte. It adds a BOS by itself, and pads with its end-of-turn token."""
    alphabet = ["<s>", "<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(alphabet[:3])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="<|end|>",
        pad_token="<|end|>",
        chat_template=template,
    )


def turns(*contents):
    """Messages in which the user and the assistant take turns. In a list of parts, a string is a text part."""

    def parts(content):
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]

    return [
        {"role": ("user", "assistant")[index % 2], "content": parts(content) if isinstance(content, list) else content}
        for index, content in enumerate(contents)
    ]


def chat(*texts):
    """One line of a chat file."""
    return json.dumps({"messages": turns(*texts)}, ensure_ascii=False)


def parse(line, vision=False):
    """The sample on one line of a JSON Lines file."""
    return Schema().read(Record(json.loads(line), "line"), vision)[1]


def marked_paths(tokenizer, document):
    """The text of each path, with its targets in ⟦ ⟧."""

    def marked(path):
        runs = groupby(zip(path.ids.tolist(), path.trained, strict=True), key=lambda pair: pair[1])
        texts = ((tokenizer.decode([token for token, _ in run]), is_target) for is_target, run in runs)
        return "".join(f"⟦{text}⟧" if is_target else text for text, is_target in texts)

    return list(map(marked, document.paths()))


@dataclass
class Corpus:
    documents: list
    tally: Tally

    @property
    def tokens(self):
        return [(one.ids.tolist(), one.trained.tolist()) for one in self.documents]


ENCODER = Encoder(byte_tokenizer())


def load_corpus(path, encoder=ENCODER, max_length=10**7, threads=0, format="auto", columns=None, **rules):
    schema, tally = Schema(format, columns or {}), Tally()
    records = locate(path, schema, Choice()).records(None)
    documents = list(read_documents(records, encoder, Rules(max_length, schema=schema, **rules), tally, threads))
    tally.check_not_empty(str(path))
    return Corpus(documents, tally)
