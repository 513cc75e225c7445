"""Damaged data files, read through to the documents that are cached and shown."""

import json
from importlib.util import find_spec
from pathlib import Path

from seqshard.cli.inspect_text import shown_row
from seqshard.data.dataset import write_documents
from seqshard.data.encoder import Encoder
from seqshard.data.files.readers import identify
from seqshard.data.formats.pairs import PairSchema
from seqshard.data.formats.prompts import PromptSchema
from seqshard.data.formats.sft import Schema
from seqshard.data.prepare import Rules, Tally, read_documents
from seqshard.data.vision.encoder import MultimodalEncoder
from seqshard.data.vision.media import Budget, MediaReader
from seqshard.data.vision.media_files import Sources
from seqshard.errors import DataError
from tests.fuzz import layouts, samples
from tests.fuzz.harness import READ, refusal
from tests.fuzz.mutations import mutate_bytes, mutate_value
from tests.support.chats import CHATML, byte_tokenizer
from tests.support.media import write_image
from tests.support.vision import picture, tiny_processor

SCHEMAS = {"samples": Schema(), "pairs": PairSchema(), "prompts": PromptSchema()}
PUBLISHED = ("qwen3", "llama3_1", "glm4moe", "deepseekv3")
SPECIALS = ["<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|user|>", "<|assistant|>", "<|observation|>"]


def published_encoder(name):
    """With a model's own template, of which TRL ships a copy. Those leave words out, so none is looked for."""
    tokenizer = byte_tokenizer((Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text())
    tokenizer.add_tokens(SPECIALS, special_tokens=True)
    return Encoder(tokenizer)


class Fuzzer:
    """Files are opened by their paths and media without a store, so nothing in a case can reach a network."""

    def __init__(self):
        self.tokenizer = byte_tokenizer("{% if tools %}{{ tools | tojson }}{% endif %}" + CHATML)
        self.plain, self.published = Encoder(self.tokenizer), list(map(published_encoder, PUBLISHED))
        self.vision = MultimodalEncoder(MediaReader(tiny_processor("qwen3_vl"), Budget(), 10**4), Sources(Path(), None))

    def __call__(self, rng, folder):
        kind = rng.choice(["samples"] * 3 + ["pairs", "prompts"])
        choices, encoder = samples.RECORDS[kind], self.plain
        if rng.random() < 0.2:
            encoder = rng.choice(self.published)
        elif kind == "samples" and rng.random() < 0.1:
            choices, encoder = samples.WITH_IMAGES, self.vision
            write_image(folder / "a.png", picture(1, 1))
        records = samples.numbered([rng.choice(choices)] * 3)
        damage = rng.choice([*[self._values] * 4, self._text, self._text, self._table, self._table, self._compressed])
        suffix, content, check = damage(rng, records)
        (path := folder / f"data.{suffix}").write_bytes(content)
        schema, tally = SCHEMAS[kind], Tally()
        try:
            read = list(identify(path, schema).records())
            documents = list(read_documents(read, encoder, Rules(10**6, schema=schema), tally))
            tally.check_not_empty(str(path))
        except DataError as error:
            return refusal(error, str(path))
        size = schema.row_size or 1
        rows = [documents[at : at + size] for at in range(0, len(documents), size)]
        assert len(rows) + tally.blank == len(read)
        first, remaining = rows[0], iter(rows)
        rows = [next(remaining) if schema.example(record, encoder.vision).samples else [] for record in read]
        write_documents(folder / "cached", documents)
        shown_row(kind, 1, first, self.tokenizer, 100, 3).encode()
        check([record.fields for record in read], rows if encoder is self.plain else None)
        return READ

    def _values(self, rng, originals):
        at, records = rng.randrange(len(originals)), list(originals)
        records[at] = mutate_value(rng, originals[at], samples.KEYS, samples.VALUES)
        suffix = rng.choice(["jsonl", "jsonl", "json", "csv", "parquet", "arrow"])
        if suffix in layouts.TABLE_LAYOUTS:
            content = layouts.TABLE_LAYOUTS[suffix](rng, layouts.arrow_table(rng, records))
        else:
            content = layouts.TEXT_LAYOUTS[suffix](rng, records)

        def check(fields, rows):
            if suffix == "csv" and not any(str(one).strip() for one in records[at].values() if one is not None):
                return  # a blank line
            if suffix == "csv" and all(key == value for key, value in records[at].items()):
                return  # the header again, as in files that were joined
            assert len(fields) == len(records), f"{len(fields)} records of {records!r:.300}"
            if suffix.startswith("json"):
                assert json.dumps(fields) == json.dumps(records)
            for original, record, read, row in zip(originals, records, fields, rows or (), strict=False):
                samples.check_words(original, record, row, self.tokenizer)
                if "input_ids" in original and "input_ids" in read:
                    samples.check_token_ids(read, *row)

        return suffix, content, check

    def _text(self, rng, records):
        suffix, write = rng.choice([*layouts.TEXT_LAYOUTS.items()] * 3 + [("txt", layouts.plain_text)])
        content = mutate_bytes(rng, write(rng, records))

        def check(fields, _):
            _check_none_lost(content.decode(json.detect_encoding(content), "replace"), fields)

        return suffix, content, check

    def _table(self, rng, records):
        table, how = layouts.arrow_table(rng, records), rng.choice(["checksums", "parquet", "arrow", "column"])
        if how == "column":
            suffix, write = rng.choice([*layouts.TABLE_LAYOUTS.items()])
            table = layouts.with_odd_column(rng, table, samples.KEYS)
            return (
                suffix,
                write(rng, table),
                lambda fields, _: _check_none_lost(str(table.to_string(preview_cols=9)), fields),
            )
        if how == "arrow":  # whose values have no checksum, and whose batches may end anywhere
            return "arrow", mutate_bytes(rng, layouts.arrow(rng, table)), lambda *_: None

        def check(fields, _):
            assert len(fields) == len(records), f"{len(fields)} rows of {len(records)}"
            if how == "checksums":  # they cover the values, but not the footer that names the columns
                assert set(samples.words_in(json.dumps(fields, default=str))) <= set(samples.words_in(str(records)))

        return "parquet", mutate_bytes(rng, layouts.parquet(rng, table, how == "checksums")), check

    def _compressed(self, rng, records):
        suffix, compress = rng.choice([*layouts.COMPRESSIONS.items()])
        content = compress(rng, layouts.json_lines(rng, records))

        def check(fields, _):
            assert suffix == "zst" or fields == records  # Arrow writes zstd without a checksum

        return f"jsonl.{suffix}", mutate_bytes(rng, content), check


def _check_none_lost(text, fields):
    lost = set(samples.words_in(text)) - set(samples.words_in(json.dumps(fields, default=str)))
    assert not lost, f"{min(lost)} is in the file and in no record"
